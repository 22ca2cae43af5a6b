#include "client/embctl/run.h"

#include "protocol/base/util.h"

#include <float.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <unistd.h>

static volatile sig_atomic_t caught;

static void note_signal(int number) {
    caught = number;
}

/* A second signal of the same kind ends the process at once. One that is ignored stays so. */
void catch_signals(void) {
    static const int numbers[] = {SIGINT, SIGTERM, SIGHUP};
    struct sigaction action = {.sa_handler = note_signal, .sa_flags = SA_RESETHAND}, old;
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        if (sigaction(numbers[i], NULL, &old) == 0 && old.sa_handler != SIG_IGN)
            sigaction(numbers[i], &action, NULL);
    signal(SIGXFSZ, SIG_IGN); /* so that a limit on file sizes is an error like a full disk */
}

int caught_signal(void) {
    return caught;
}

static bool while_waiting(void *context) {
    meter_tick(&((struct run *)context)->meter);
    return caught;
}

bool run_progress(const embc_progress *progress, void *context) {
    meter_update(&((struct run *)context)->meter, progress);
    return caught;
}

embc_status run_connect(struct run *run, enum reach reach, embc_error *error) {
    embc_options options = {.timeout = run->arguments.timeout,
                            .create = reach == REACH_NEW_MODEL,
                            .interrupted = reach == REACH_TO_CLEAN ? NULL : while_waiting,
                            .context = run};
    embc_close(run->client);
    embc_option snapshot = {"snapshot", EMBC_OPTION_TEXT,
                            .text = reach == REACH_SNAPSHOT ? run->arguments.given[OPTION_SNAPSHOT]
                                                            : NULL};
    embc_status status = embc_connect_with(run->arguments.given[OPTION_SOCKET],
                                           reach == REACH_DAEMON ? "" : run->model, &options,
                                           &snapshot, 1, &run->client, error);
    if (status == EMBC_NOT_FOUND && !snapshot.text)
        error_set(error, status, "%s; see embctl models, and choose one with --model",
                  error->message);
    return status;
}

bool is_of_model(const char *listed, const char *model) {
    size_t length = strcspn(listed, "@");
    return length == strlen(model) && strncmp(listed, model, length) == 0;
}

embc_status run_confirm(struct run *run, embc_error *error, const char *format, ...) {
    if (run->arguments.given[OPTION_YES])
        return EMBC_OK;
    char deed[sizeof error->message / 2], answer[16] = "";
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(deed, sizeof deed, format, arguments);
    va_end(arguments);
    if (!isatty(STDIN_FILENO))
        return MISUSE(run, error, "this would %s; add --yes to do it", deed);
    meter_stop(&run->meter);
    fputs("This will ", stderr);
    put_text(stderr, deed);
    fputs(". Go on? [y/N] ", stderr);
    fflush(stderr);
    if (!caught && fgets(answer, sizeof answer, stdin) &&
        (strcasecmp(answer, "y\n") == 0 || strcasecmp(answer, "yes\n") == 0))
        return EMBC_OK;
    return FAIL(error, EMBC_INTERRUPTED, "nothing was changed");
}

void print_json(json_t *value, int digits) {
    json_dumpf(value, stdout, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(digits));
    putchar('\n');
    json_decref(value);
}

void run_report(struct run *run, json_t *value, const char *format, ...) {
    meter_stop(&run->meter);
    if (run->json) {
        print_json(value, DBL_DECIMAL_DIG);
        return;
    }
    json_decref(value);
    if (run->arguments.given[OPTION_QUIET])
        return;
    char sentence[8192];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(sentence, sizeof sentence, format, arguments);
    va_end(arguments);
    put_text(stdout, sentence);
    putchar('\n');
}

void run_list(struct run *run, json_t *value, const struct field *fields) {
    if (run->json) {
        print_json(value, DBL_DECIMAL_DIG);
        return;
    }
    print_grid(value, fields);
    json_decref(value);
}
