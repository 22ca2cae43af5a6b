#include "protocol/cursor.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "protocol/limits.h"

bool byte_buffer_reserve(struct byte_buffer *buffer, size_t more) {
    if (more <= buffer->capacity - buffer->size)
        return true;
    size_t capacity = max_u64(max_u64(buffer->size + more, 2 * buffer->capacity), 256);
    uint8_t *bytes = memory_resize(buffer->bytes, capacity, 1);
    if (!bytes)
        return false;
    buffer->bytes = bytes;
    buffer->capacity = capacity;
    return true;
}

bool cursor_reserve(struct cursor *cursor, size_t size) {
    if (cursor->status)
        return false;
    if (size > cursor->left && cursor->out)
        CURSOR_FAIL(cursor, EMBC_LIMIT, "the message does not fit in a frame of %s",
                    size_text(MAX_FRAME_BYTES).text);
    else if (size > cursor->left)
        CURSOR_FAIL(cursor, EMBC_PROTOCOL, "the frame ends before its last field");
    else if (cursor->out && !byte_buffer_reserve(cursor->out, size))
        CURSOR_FAIL(cursor, EMBC_NO_MEMORY, "out of memory for a frame");
    return !cursor->status;
}

void cursor_bool(struct cursor *cursor, bool *value) {
    uint8_t byte = cursor->out && *value;
    cursor_bytes(cursor, &byte, 1);
    if (byte > 1)
        CURSOR_FAIL(cursor, EMBC_PROTOCOL, "a bool must be 0 or 1, not %u", byte);
    else if (!cursor->out)
        *value = byte;
}

void cursor_text(struct cursor *cursor, const char *what, char *text, size_t capacity) {
    uint16_t length = cursor->out ? (uint16_t)strnlen(text, capacity) : 0;
    cursor_bytes(cursor, &length, sizeof length);
    if (!cursor_reserve(cursor, length))
        return;
    if (length >= capacity)
        CURSOR_FAIL(cursor, EMBC_INVALID, "%s is longer than %zu bytes", what, capacity - 1);
    else if (!cursor->out && memchr(cursor->in, 0, length))
        CURSOR_FAIL(cursor, EMBC_INVALID, "%s contains a NUL byte", what);
    cursor_bytes(cursor, text, length);
    if (!cursor->out && !cursor->status)
        text[length] = '\0';
}

void cursor_array(struct cursor *cursor, uint32_t *count, void *items, size_t item_size,
                  size_t least_wire_bytes, void (*fields)(struct cursor *, void *item)) {
    cursor_u32(cursor, count);
    if (!cursor_reserve(cursor, *count * least_wire_bytes) || *count == 0)
        return;
    char *first = NULL;
    if (cursor->out) {
        memcpy(&first, items, sizeof first);
    } else {
        first = memory_new(*count, item_size);
        memcpy(items, &first, sizeof first);
    }
    if (!first)
        CURSOR_FAIL(cursor, EMBC_NO_MEMORY, "out of memory for a message");
    for (uint32_t i = 0; i < *count && !cursor->status; i++)
        fields(cursor, first + i * item_size);
}
