#include "tests/faults/faults.h"

#include "protocol/base/util.h"

#include <inttypes.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { NO_KIND = -1 };

static const char *const kind_names[] = {"alloc", "read", "write", "sync"};

static struct {
    _Atomic int kind;
    _Atomic uint64_t first, count, seen, struck;
} failing = {.kind = NO_KIND};

struct file_switch {
    int kind;
    const char *path;
};
static struct file_switch switched = {.kind = NO_KIND}, stalling = {.kind = NO_KIND};

static struct {
    const char *setting;
    uint64_t visit;
    _Atomic uint64_t seen;
} killing;

static const char *_Atomic sabotaged;

static bool starts_with_word(const char *text, const char *word, char separator) {
    size_t length = strlen(word);
    return strncmp(text, word, length) == 0 && (text[length] == separator || !text[length]);
}

/* A setting that is misspelt must not let a test pass with no fault. */
static const char *after_colon(const char *setting) {
    const char *colon = strchr(setting, ':');
    if (!colon) {
        fprintf(stderr, "fault setting \"%s\" lacks a colon\n", setting);
        abort();
    }
    return colon + 1;
}

static enum fault_kind kind_in(const char *setting) {
    for (size_t kind = 0; kind < COUNT_OF(kind_names); kind++)
        if (starts_with_word(setting, kind_names[kind], ':'))
            return (enum fault_kind)kind;
    fprintf(stderr, "fault setting \"%s\" names no kind of operation\n", setting);
    abort();
}

static void arm_switch(struct file_switch *file_switch, const char *setting) {
    if (setting)
        *file_switch = (struct file_switch){(int)kind_in(setting), after_colon(setting)};
}

static bool is_on(const struct file_switch *file_switch, enum fault_kind kind) {
    return file_switch->kind == (int)kind && access(file_switch->path, F_OK) == 0;
}

__attribute__((constructor)) static void arm_from_environment(void) {
    const char *setting = getenv("EMBC_FAULT_FAIL");
    if (setting) {
        char *rest;
        uint64_t nth = strtoull(after_colon(setting), &rest, 10);
        faults_fail(kind_in(setting), nth, *rest == ':' ? strtoull(rest + 1, NULL, 10) : 1);
    }
    arm_switch(&switched, getenv("EMBC_FAULT_WHILE"));
    arm_switch(&stalling, getenv("EMBC_FAULT_STALL"));
    killing.setting = getenv("EMBC_FAULT_KILL");
    if (killing.setting)
        killing.visit = strtoull(after_colon(killing.setting), NULL, 10);
    sabotaged = getenv("EMBC_FAULT_SABOTAGE");
}

void faults_fail(enum fault_kind kind, uint64_t nth, uint64_t count) {
    faults_clear();
    failing.first = nth;
    failing.count = count;
    failing.seen = 0;
    failing.kind = (int)kind;
}

uint64_t faults_clear(void) {
    failing.kind = NO_KIND;
    return atomic_exchange(&failing.struck, 0);
}

void faults_sabotage(const char *names) {
    sabotaged = names;
}

bool fault_strikes(enum fault_kind kind) {
    if (is_on(&stalling, kind)) {
        char thread[16] = "";
        pthread_getname_np(pthread_self(), thread, sizeof thread);
        dprintf(STDERR_FILENO, "fault: stalled %s in %s\n", kind_names[kind], thread);
    }
    while (is_on(&stalling, kind))
        usleep(2000);
    if (is_on(&switched, kind))
        return true;
    if (failing.kind != (int)kind)
        return false;
    uint64_t number = ++failing.seen;
    if (number < failing.first || (failing.count && number - failing.first >= failing.count))
        return false;
    if (failing.struck++ == 0 && getenv("EMBC_FAULT_FAIL"))
        dprintf(STDERR_FILENO, "fault: %s %" PRIu64 "\n", kind_names[kind], number);
    return true;
}

void fault_point(const char *name) {
    if (!killing.setting || !starts_with_word(killing.setting, name, ':') ||
        ++killing.seen != killing.visit)
        return;
    dprintf(STDERR_FILENO, "fault: %s %" PRIu64 "\n", name, killing.visit);
    kill(getpid(), SIGKILL);
}

bool fault_sabotaged(const char *name) {
    const char *word = sabotaged;
    while (word && !starts_with_word(word, name, ',')) {
        word = strchr(word, ',');
        word = word ? word + 1 : NULL;
    }
    return word != NULL;
}
