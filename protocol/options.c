#include "protocol/options.h"

#include "protocol/base/util.h"
#include "protocol/validate.h"

#include <inttypes.h>
#include <stdio.h>

enum { OPTION_NAME_BYTES = 64 };

const struct option_set table_options = {
    "a table",
    {OPTION_RULE(struct table_spec, admit_after, FIELD_POSITIVE),
     OPTION_RULE(struct table_spec, max_rows, FIELD_COUNT),
     OPTION_RULE(struct table_spec, per_row_step, FIELD_FLAG)}};

const struct option_set retention_options = {
    "an alteration",
    {OPTION_RULE(struct retention, ttl_steps, FIELD_COUNT),
     OPTION_RULE(struct retention, admit_after, FIELD_POSITIVE),
     OPTION_RULE(struct retention, max_rows, FIELD_COUNT)}};

const struct option_set table_state = {
    "a table's state",
    {OPTION_RULE(struct table_info, waiting, FIELD_COUNT),
     OPTION_RULE(struct table_info, deletions, FIELD_COUNT),
     OPTION_RULE(struct table_info, expiry.rows.stamp, FIELD_COUNT),
     OPTION_RULE(struct table_info, expiry.rows.rank, FIELD_COUNT),
     OPTION_RULE(struct table_info, expiry.waiting.stamp, FIELD_COUNT),
     OPTION_RULE(struct table_info, expiry.waiting.rank, FIELD_COUNT),
     OPTION_RULE(struct table_info, expiry.deletions, FIELD_COUNT),
     OPTION_RULE(struct table_info, altered, FIELD_FLAG),
     OPTION_RULE(struct table_info, first.ttl_steps, FIELD_COUNT),
     OPTION_RULE(struct table_info, first.admit_after, FIELD_POSITIVE),
     OPTION_RULE(struct table_info, first.max_rows, FIELD_COUNT)}};

const struct option_set step_options = {
    "a step",
    {OPTION_RULE(struct hyperparameters, l1, FIELD_REAL),
     OPTION_RULE(struct hyperparameters, l2, FIELD_REAL),
     OPTION_RULE(struct hyperparameters, ftrl_beta, FIELD_REAL)}};

const struct option_set connection_options = {
    "a connection", {OPTION_RULE(struct hello_request, snapshot, FIELD_NAME)}};

static embc_option_kind kind_of(enum option_field field) {
    static const embc_option_kind kinds[] = {
        [FIELD_COUNT] = EMBC_OPTION_COUNT,    [FIELD_POSITIVE] = EMBC_OPTION_COUNT,
        [FIELD_FLAG] = EMBC_OPTION_COUNT,     [FIELD_REAL] = EMBC_OPTION_REAL,
        [FIELD_NAME] = EMBC_OPTION_TEXT,      [FIELD_TEXT] = EMBC_OPTION_TEXT,
        [FIELD_POINTER] = EMBC_OPTION_POINTER};
    return kinds[field];
}

static embc_status set_field(const struct option_rule *rule, const embc_option *option, void *field,
                             embc_error *error) {
    static const char *const kinds[] = {"a count", "a real", "a text", "a pointer"};
    if (option->kind != kind_of(rule->field))
        return FAIL(error, EMBC_INVALID, "%s must be %s", rule->name, kinds[kind_of(rule->field)]);
    switch (rule->field) {
    case FIELD_COUNT:
        *(uint64_t *)field = option->count;
        break;
    case FIELD_POSITIVE:
        if (!option->count)
            return FAIL(error, EMBC_INVALID, "%s must be 1 or more, not 0", rule->name);
        *(uint64_t *)field = option->count == 1 ? 0 : option->count;
        break;
    case FIELD_FLAG:
        if (option->count > 1)
            return FAIL(error, EMBC_INVALID, "%s must be 0 or 1, not %" PRIu64, rule->name,
                        option->count);
        *(bool *)field = option->count;
        break;
    case FIELD_REAL:
        *(double *)field = option->real;
        break;
    case FIELD_NAME:
        if (option->text)
            TRY(validate_name(rule->name, option->text, error));
        snprintf(field, EMBC_MAX_NAME + 1, "%s", option->text ? option->text : "");
        break;
    case FIELD_TEXT:
        *(const char **)field = option->text;
        break;
    case FIELD_POINTER:
        *(void **)field = option->pointer;
        break;
    }
    return EMBC_OK;
}

/* `given` has a bit for each rule that has been applied. */
static embc_status apply(const struct option_set *set, const embc_option *option, uint32_t *given,
                         void *fields, embc_error *error) {
    const char *name = option->name ? option->name : "";
    for (const struct option_rule *rule = set->rules; rule->name; rule++) {
        if (strcmp(rule->name, name) != 0)
            continue;
        uint32_t bit = 1u << (rule - set->rules);
        if (*given & bit)
            return FAIL(error, EMBC_INVALID, "%s is given twice", name);
        *given |= bit;
        return set_field(rule, option, (char *)fields + rule->offset, error);
    }
    return FAIL(error, EMBC_INVALID, "%s has no option \"%.*s\"", set->what, OPTION_NAME_BYTES,
                name);
}

embc_status options_apply(const struct option_set *set, const embc_option *options, size_t count,
                          void *fields, embc_error *error) {
    if (count && !options)
        return FAIL(error, EMBC_INVALID, "the options are NULL");
    uint32_t given = 0;
    for (size_t i = 0; i < count; i++)
        TRY(apply(set, &options[i], &given, fields, error));
    return EMBC_OK;
}

/* Returns whether the field is at its default. */
static bool get_field(const struct option_rule *rule, const void *fields, embc_option *option) {
    const void *field = (const char *)fields + rule->offset;
    *option = (embc_option){.name = rule->name, .kind = kind_of(rule->field)};
    switch (rule->field) {
    case FIELD_COUNT:
        return !(option->count = *(const uint64_t *)field);
    case FIELD_POSITIVE:
        return (option->count = max_u64(*(const uint64_t *)field, 1)) == 1;
    case FIELD_FLAG:
        return !(option->count = *(const bool *)field);
    case FIELD_REAL:
        return (option->real = *(const double *)field) == 0;
    case FIELD_NAME:
        return !*(option->text = field);
    case FIELD_TEXT:
        return !(option->text = *(const char *const *)field);
    case FIELD_POINTER:
        return !(option->pointer = *(void *const *)field);
    }
    return true;
}

size_t options_list(const struct option_set *set, const void *fields,
                    embc_option list[MOST_OPTIONS]) {
    size_t count = 0;
    for (const struct option_rule *rule = set->rules; rule->name; rule++)
        count += !get_field(rule, fields, &list[count]);
    return count;
}

size_t options_list_all(const struct option_set *set, const void *fields,
                        embc_option list[MOST_OPTIONS]) {
    size_t count = 0;
    for (; set->rules[count].name; count++)
        get_field(&set->rules[count], fields, &list[count]);
    return count;
}

bool options_are_default(const struct option_set *set, const void *fields) {
    embc_option list[MOST_OPTIONS];
    return !options_list(set, fields, list);
}

/* The text buffers are where a reading cursor puts the name and a text value. */
static void option_fields(struct cursor *c, embc_option *option, char name[OPTION_NAME_BYTES],
                          char text[EMBC_MAX_NAME + 1]) {
    cursor_text(c, "an option's name", c->out ? (char *)option->name : name, OPTION_NAME_BYTES);
    cursor_u32(c, &option->kind);
    if (option->kind == EMBC_OPTION_COUNT)
        cursor_u64(c, &option->count);
    else if (option->kind == EMBC_OPTION_REAL)
        cursor_f64(c, &option->real);
    else if (option->kind == EMBC_OPTION_TEXT)
        cursor_text(c, "an option's text", c->out ? (char *)option->text : text, EMBC_MAX_NAME + 1);
    else
        CURSOR_FAIL(c, EMBC_PROTOCOL, "unknown kind of option %u", option->kind);
}

void options_fields(struct cursor *c, const struct option_set *set, void *fields) {
    embc_option list[MOST_OPTIONS];
    uint32_t count = c->out ? (uint32_t)options_list(set, fields, list) : 0;
    uint32_t given = 0;
    cursor_u32(c, &count);
    for (uint32_t i = 0; i < count && !c->status; i++) {
        char name[OPTION_NAME_BYTES] = "", text[EMBC_MAX_NAME + 1] = "";
        embc_option option = c->out ? list[i] : (embc_option){.name = name, .text = text};
        option_fields(c, &option, name, text);
        if (!c->out && !c->status)
            c->status = apply(set, &option, &given, fields, c->error);
    }
}
