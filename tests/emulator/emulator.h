/* The CUDA emulator: the part of the runtime and of the driver that embcache calls, on the host.
 * It proves logic. It says nothing of speed, or of what a real driver does beyond its manual.
 *
 * A call that NVIDIA says fails returns that error. What NVIDIA leaves undefined ends the process
 * with a line that starts "emulator:". The environment describes the machine:
 *
 *   EMBCACHE_EMULATE_GPU             how many GPUs; without it there is no driver
 *   EMBCACHE_EMULATE_GPU_BYTES       the memory of each (16 GiB)
 *   EMBCACHE_EMULATE_GPU_MOST        the bytes of it that the process has promised to stay within
 *   EMBCACHE_EMULATE_GPU_DRIVER      the driver's CUDA version (the toolkit's)
 *   EMBCACHE_EMULATE_GPU_CAPABILITY  the compute capability (90)
 *   EMBCACHE_EMULATE_GPU_FAULT       the kernel, counted from 1, at which the GPU fails for good
 *   EMBCACHE_EMULATE_GPU_REGISTERS   the largest host memory that cudaHostRegister() takes
 *   EMBCACHE_EMULATE_GPU_PINS        the largest that cudaHostAlloc() gives
 *   EMBCACHE_EMULATE_GPU_MPS         1 if the driver is to say that MPS is on
 *   CUDA_VISIBLE_DEVICES             a list of numbers, as for the real driver */
#ifndef EMBC_EMULATOR_H
#define EMBC_EMULATOR_H

#include <stdbool.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

struct emulator_counters {
    uint64_t launches;
    uint64_t allocations;     /* of device or pinned memory */
    uint64_t device_syncs;    /* with the calls that may hide one */
    uint64_t pageable_copies; /* which make the host wait */
    uint64_t device_bytes;    /* in use now, as are those below */
    uint64_t regions;         /* allocations, registrations, mappings, reservations and handles */
    uint64_t streams_and_events;
};

struct emulator_counters emulator_count(void);

/* A held GPU starts no work, so whoever waits for it, or frees memory, waits until it is let go. */
void emulator_hold(bool held);

#ifdef __cplusplus
}
#endif
#endif
