/* One run of one command: its connection, its signals, its questions and its answer. */
#ifndef EMBCTL_RUN_H
#define EMBCTL_RUN_H

#include "client/embcache.h"
#include "client/embctl/arguments.h"
#include "client/embctl/meter.h"
#include "client/embctl/terminal.h"

struct run {
    struct arguments arguments;
    const char *model;
    bool json;
    bool misused; /* the failure is one of usage */
    embc_client *client;
    struct meter meter;
};

#define MISUSE(run, error, ...) ((run)->misused = true, FAIL(error, EMBC_INVALID, __VA_ARGS__))

/* From here on, SIGINT, SIGTERM and SIGHUP interrupt the work, which then cleans up. */
void catch_signals(void);
/* The signal that was caught, or 0. */
int caught_signal(void);

/* What a command connects to. */
enum reach {
    REACH_DAEMON,
    REACH_MODEL,
    REACH_SNAPSHOT,  /* the one that --snapshot names, or else the model */
    REACH_NEW_MODEL, /* creates it if it is missing */
    REACH_TO_CLEAN,  /* the model, to clean up, even after a signal */
};

/* Replaces the run's connection. */
embc_status run_connect(struct run *, enum reach, embc_error *error);

/* Whether a name that the daemon lists is this model, or a snapshot of it: MODEL@SNAPSHOT. */
bool is_of_model(const char *listed, const char *model);

/* A progress callback, whose context is the run. */
bool run_progress(const embc_progress *, void *run);

/* Asks whether to do what cannot be undone, unless --yes was given. */
embc_status run_confirm(struct run *, embc_error *error, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Each of these takes over `value`, and prints it under --json. Otherwise they print a sentence on
 * what was done, or a grid of it. Reals get `digits` digits. */
void print_json(json_t *value, int digits);
void run_report(struct run *, json_t *value, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
void run_list(struct run *, json_t *value, const struct field *fields);

/* For json_pack()'s "I". Keys and seeds from 2^63 up come out negative, as in an int64 tensor. */
static inline json_int_t integer(uint64_t value) {
    return (json_int_t)value;
}

#endif
