/* The one error convention: a function that can fail returns a status and, when that is not
 * EMBC_OK, has filled the embc_error that it was given. */
#ifndef EMBC_ERROR_H
#define EMBC_ERROR_H

#include "protocol/base/types.h"

#ifdef __cplusplus
extern "C" {
#endif

/* `error` may be NULL. The arguments may point into its old message. */
void error_set(embc_error *error, embc_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Fills the error and gives its status: `return FAIL(error, EMBC_INVALID, "...")`. A macro, so
 * that the compiler and the linter see which status comes back. */
#define FAIL(error, status, ...) (error_set((error), (status), __VA_ARGS__), (status))

#define FAIL_NO_MEMORY(error, what) FAIL(error, EMBC_NO_MEMORY, "out of memory for %s", (what))

/* Returns from the caller when `call` fails. */
#define TRY(call)                                                                                  \
    do {                                                                                           \
        embc_status try_status = (call);                                                           \
        if (try_status != EMBC_OK)                                                                 \
            return try_status;                                                                     \
    } while (0)

/* A size as people read it: "412 MiB", "1.5 GiB". Rounds up, so that it is enough as a setting. */
struct size_words {
    char text[24];
};
struct size_words size_text(uint64_t bytes);

#ifdef __cplusplus
}
#endif
#endif
