/* Reads and writes through io_uring. Every call also takes a NULL ring, and then does the transfers
 * one at a time with pread and pwrite. Only one thread at a time may use a ring. */
#ifndef EMBC_STORAGE_IO_RING_H
#define EMBC_STORAGE_IO_RING_H

#include <stdbool.h>
#include <stdint.h>

enum { RING_DEPTH = 128 };

struct io_ring;

/* One read or write. The struct and its buffer must stay until ring_wait() has returned for it. */
struct io_transfer {
    int descriptor;
    bool write;
    void *buffer;
    uint32_t size;
    uint64_t offset;
    int result;   /* out: bytes moved, or minus an errno value */
    bool pending; /* the kernel has not completed it yet */
};

/* Returns NULL, with errno set, where the kernel refuses. Unless `changes_threads` is set, only the
 * calling thread may ever use the ring, which lets the kernel batch its completions. */
struct io_ring *ring_create(bool changes_threads);
void ring_destroy(struct io_ring *);

/* The calling thread's own ring, which is destroyed when the thread ends. NULL where the kernel
 * refuses. */
struct io_ring *ring_of_thread(void);

/* Submits the transfers. With a NULL ring, they are complete when this returns. */
void ring_start(struct io_ring *, struct io_transfer *, unsigned count);
void ring_wait(struct io_ring *, struct io_transfer *, unsigned count);
/* Submits and waits, in one system call where it can. */
void ring_run(struct io_ring *, struct io_transfer *, unsigned count);

#endif
