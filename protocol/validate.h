/* The rules that a request must keep, as far as they need no state. The daemon enforces them; the
 * library uses the same ones where it does not wait for an answer, or must not stop half way. */
#ifndef EMBC_VALIDATE_H
#define EMBC_VALIDATE_H

#include "protocol/base/error.h"
#include "protocol/messages.h"

/* Checks all that needs only the message: names, enums, ranges, counts, limits, hyperparameters,
 * missing and misaligned extents, a ticket or a table listed twice. */
embc_status validate_request(const struct request *request, embc_error *error);

/* How many bytes at the start of a text are well-formed UTF-8. */
size_t utf8_span(const char *text);

/* `what` is "model" or "snapshot". */
embc_status validate_name(const char *what, const char *name, embc_error *error);
embc_status validate_table(const char *name, const struct table_spec *spec, embc_error *error);

embc_status validate_hyperparameters(const struct hyperparameters *, embc_error *error);

/* Refuses a declaration that differs from the table's, naming the first difference. */
embc_status validate_same_table(const char *name, const struct table_spec *has,
                                const struct table_spec *asked, embc_error *error);

/* Checks bag_count + 1 offsets, and copies them to `copy` unless that is NULL. Each is read once,
 * so the copy is sound even while the source changes. */
embc_status validate_offsets(uint32_t feature, const int64_t *offsets, uint32_t bag_count,
                             uint32_t key_count, uint32_t *copy, embc_error *error);

/* Checks the values of a write to array `name` (weight, or a state): all finite, and none below 0
 * if `squares`. `first_row` only numbers the rows in the message. */
embc_status validate_values(const char *name, const float *values, uint64_t first_row,
                            uint64_t row_count, uint32_t width, bool squares, embc_error *error);

#endif
