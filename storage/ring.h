/* Reads and writes through io_uring, or one at a time through pread and pwrite where there is no
 * ring. One thread at a time uses a ring. */
#ifndef EMBC_STORAGE_RING_H
#define EMBC_STORAGE_RING_H

#include <stdbool.h>
#include <stdint.h>

enum { RING_DEPTH = 128 };

struct ring;

/* It and its buffer must stay until ring_wait() has returned for it. */
struct transfer {
    int descriptor;
    bool write;
    void *buffer;
    uint32_t size;
    uint64_t offset;
    int result; /* out: bytes moved, or minus an errno value */
    bool pending;
};

/* NULL, with errno set, where the kernel refuses. A `roaming` ring may change threads. */
struct ring *ring_create(bool roaming);
void ring_destroy(struct ring *);

/* The calling thread's own ring, which ends with it. NULL where the kernel refuses. */
struct ring *ring_of_thread(void);

/* Begins transfers. With a NULL ring, it does them. */
void ring_start(struct ring *, struct transfer *, unsigned count);
void ring_wait(struct ring *, struct transfer *, unsigned count);
/* Both, in one system call where it can. */
void ring_run(struct ring *, struct transfer *, unsigned count);

#endif
