/* A bounded cursor that either writes little-endian fields or reads them, so that one list of a
 * message's fields serves both directions. After a failure every call does nothing. */
#ifndef EMBC_CURSOR_H
#define EMBC_CURSOR_H

#include "protocol/codec.h"

#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "fields are copied as they lie");

struct cursor {
    struct byte_buffer *out; /* NULL when reading */
    const uint8_t *in;
    size_t left; /* bytes that may still be read or written */
    embc_status status;
    embc_error *error;
};

/* Keeps the first failure. */
#define CURSOR_FAIL(cursor, code, ...)                                                             \
    ((cursor)->status ? (void)0                                                                    \
                      : (void)((cursor)->status = FAIL((cursor)->error, code, __VA_ARGS__)))

/* Whether `size` more bytes can be read or written. */
bool cursor_reserve(struct cursor *, size_t size);

/* A writing cursor never stores through `value`, here or below. */
static inline void cursor_bytes(struct cursor *cursor, void *value, size_t size) {
    struct byte_buffer *out = cursor->out;
    bool ready =
        !cursor->status && size <= cursor->left && (!out || size <= out->capacity - out->size);
    if (!ready && !cursor_reserve(cursor, size))
        return;
    cursor->left -= size;
    if (out) {
        memcpy(out->bytes + out->size, value, size);
        out->size += size;
    } else {
        memcpy(value, cursor->in, size);
        cursor->in += size;
    }
}

static inline void cursor_u32(struct cursor *cursor, uint32_t *value) {
    cursor_bytes(cursor, value, sizeof *value);
}

static inline void cursor_u64(struct cursor *cursor, uint64_t *value) {
    cursor_bytes(cursor, value, sizeof *value);
}

static inline void cursor_f64(struct cursor *cursor, double *value) {
    cursor_bytes(cursor, value, sizeof *value);
}

void cursor_bool(struct cursor *, bool *value);

/* A u16 length, and that many bytes without a NUL. `what` names the text in an error. */
void cursor_text(struct cursor *, const char *what, char *text, size_t capacity);

/* A u32 count, and its items. Reading allocates them, but only if the rest of the frame could hold
 * that many of `least_wire_bytes` each. `items` is the address of the pointer to them. */
void cursor_array(struct cursor *, uint32_t *count, void *items, size_t item_size,
                  size_t least_wire_bytes, void (*fields)(struct cursor *, void *item));

#endif
