/* The demo's click log. A file that passes the first reading must pass the second. The demo ends
 * at a bad line, so the linker sends its errx() here, and its fopen() too. */
#include "client/examples/demo/clicks.h"
#include "tests/fuzz/fuzz.h"

#include <setjmp.h>

static jmp_buf rejection;
static FILE *input; /* while the demo's code runs */
static bool accepted;

// NOLINTBEGIN(bugprone-reserved-identifier)
FILE *__real_fopen(const char *path, const char *mode);

FILE *__wrap_fopen(const char *path, const char *mode) {
    return input ? input : __real_fopen(path, mode);
}

_Noreturn void __wrap_errx(int status, const char *format, ...) {
    REQUIRE(status != 0 && format[0] && !accepted);
    longjmp(rejection, 1);
}
// NOLINTEND(bugprone-reserved-identifier)

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    input = fmemopen((void *)data, size, "rb");
    REQUIRE(input);
    accepted = false;
    if (setjmp(rejection) == 0) {
        struct click_log log = click_log_open("log");
        accepted = true;
        uint64_t keys[FIELDS];
        for (size_t row = 0; row < log.rows; row++) {
            click_log_next(&log, keys);
            for (uint64_t field = 0; field < FIELDS; field++)
                REQUIRE(keys[field] >> (ID_BITS + 1) == field);
        }
    }
    fclose(input);
    input = NULL;
    return 0;
}
