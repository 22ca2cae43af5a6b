/* The buffers in host memory, BUFFER_STAGING and BUFFER_HOST, as every back end makes them. */
#ifndef EMBC_HOST_BUFFER_H
#define EMBC_HOST_BUFFER_H

#include "kernels/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The buffer is whole pages, zeroed. Its `device` and `handle` are 0. */
embc_status host_buffer_create(enum buffer_kind kind, size_t bytes, struct buffer *buffer,
                               embc_error *error);

/* Closes the descriptor too, unless it was taken. */
void host_buffer_destroy(struct buffer *buffer);

#ifdef __cplusplus
}
#endif
#endif
