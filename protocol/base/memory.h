/* Allocation. All of the daemon's own goes through here, so that tests can fail any one. */
#ifndef EMBC_MEMORY_H
#define EMBC_MEMORY_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

enum { HUGE_PAGE_BYTES = 2 << 20 };

/* Zeroed; NULL when out of memory, never for a count of 0. Release with free(). */
void *memory_new(size_t count, size_t size);

/* As reallocarray: on failure the old block stays. */
void *memory_resize(void *block, size_t count, size_t size);

/* Zeroed pages, huge where the kernel gives them, resident once touched. NULL on failure. */
void *memory_map(size_t bytes);
void memory_unmap(void *block, size_t bytes);

/* Grows or shrinks a mapping, which may move. On failure the old one stays. NULL maps afresh. */
void *memory_remap(void *block, size_t old_bytes, size_t new_bytes);

#ifdef __cplusplus
}
#endif
#endif
