/* Reading a safetensors file: a length of 8 bytes, that much JSON, and the tensors' bytes. */
#ifndef EMBC_SAFETENSORS_H
#define EMBC_SAFETENSORS_H

#include "protocol/base/error.h"

#include <stddef.h>

struct tensor {
    const char *name;
    const char *dtype;
    uint32_t rank;
    uint64_t rows;  /* the first dimension of its shape */
    uint64_t width; /* the product of the other dimensions */
    uint64_t begin; /* in the file */
    uint64_t end;
};

struct metadatum {
    const char *key;
    const char *value;
};

/* Start it zeroed, and close it whether or not it opened. */
struct safetensors {
    int file; /* stays the caller's */
    char *header;
    struct tensor *tensors;
    size_t tensor_count;
    struct metadatum *metadata;
    size_t metadata_count;
};

/* Reads the header, and checks that its tensors fill a file of `size` bytes exactly. */
embc_status safetensors_open(int file, uint64_t size, struct safetensors *, embc_error *error);
void safetensors_close(struct safetensors *);

/* NULL if there is none. */
const struct tensor *safetensors_find(const struct safetensors *, const char *name);
const char *safetensors_metadata(const struct safetensors *, const char *key);

/* Of 16 bits or more. */
bool tensor_has_floats(const struct tensor *);
bool tensor_has_fp8(const struct tensor *);
/* Floats, or powers of two in a byte each: F8_E8M0, which older programs save as U8. */
bool tensor_has_scales(const struct tensor *);
bool tensor_has_integers(const struct tensor *);

/* Reads rows of floats and scales as fp32, and rows of integers as 64 bits. */
embc_status tensor_read(const struct safetensors *, const struct tensor *, uint64_t first_row,
                        size_t row_count, void *values, embc_error *error);

#endif
