/* The kinds of value that a key can have: how each is read into its field, and printed. */
#ifndef EMBC_VALUES_H
#define EMBC_VALUES_H

#include "daemon/config/toml.h"

#include <stdio.h>

struct value_type {
    const char *example;
    /* Gets a string, a number or a boolean, and a zeroed field. An error states the rule alone. */
    embc_status (*read)(const struct toml_entry *, void *field, embc_error *);
    void (*print)(const void *field, FILE *);
};

extern const struct value_type path_value, mode_value, group_value, threads_value, budget_value,
    cache_size_value, tier_size_value, write_buffer_value, device_value, interval_value,
    level_value, address_value;

#endif
