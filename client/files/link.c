#include "client/files/link.h"

#include "client/files/lists.h"
#include "protocol/limits.h"

#include <inttypes.h>

struct link_table *link_add_table(struct link *link, const char *name) {
    if (!list_grow(&link->tables, link->table_count, sizeof *link->tables))
        return NULL;
    struct link_table *table = &link->tables[link->table_count++];
    *table = (struct link_table){0};
    snprintf(table->info.name, sizeof table->info.name, "%s", name);
    return table;
}

bool link_add_dropped(struct link *link, const char *name) {
    if (!list_grow(&link->dropped, link->dropped_count, sizeof *link->dropped))
        return false;
    snprintf(link->dropped[link->dropped_count++], sizeof *link->dropped, "%s", name);
    return true;
}

const struct link_table *link_find_table(const struct link *link, const char *name) {
    for (size_t i = 0; i < link->table_count; i++)
        if (strcmp(link->tables[i].info.name, name) == 0)
            return &link->tables[i];
    return NULL;
}

bool link_drops(const struct link *link, const char *name) {
    for (size_t i = 0; i < link->dropped_count; i++)
        if (strcmp(link->dropped[i], name) == 0)
            return true;
    return false;
}

void link_free(struct link *link) {
    for (size_t i = 0; i < link->table_count; i++)
        group_starts_free(&link->tables[i].groups);
    free(link->tables);
    free(link->dropped);
    lineage_free(&link->lineage);
    *link = (struct link){0};
}

/* ---- Printing. What may exceed 2^53 is in hex, which no JSON tool rounds. ---- */

static void print_position(FILE *out, struct position position) {
    fprintf(out, "{\"history\": \"%016" PRIx64 "\", \"sequence\": %" PRIu64 "}", position.history,
            position.sequence);
}

static void print_age(FILE *out, const char *before, struct age age) {
    fprintf(out, "%s[%" PRIu64 ", \"%" PRIx64 "\"]", before, age.stamp, age.rank);
}

static void print_table(FILE *out, const struct link_table *table) {
    static const char *const group_keys[] = {"row_groups", "waiting_groups"};
    const struct table_info *info = &table->info;
    fputs("{\"name\": ", out);
    print_json_string(out, info->name);
    fprintf(out, ", \"serial\": %u, \"step\": %" PRIu64 ", \"deletions\": %" PRIu64, table->serial,
            info->step, info->deletions);
    fprintf(out, ", \"whole\": %s", table->whole ? "true" : "false");
    if (table->unstamped)
        fputs(", \"unstamped\": true", out);
    if (table->has_key)
        fprintf(out, ", \"key\": \"%" PRIx64 "\"", table->key);
    print_age(out, ", \"row_watermark\": ", info->expiry.rows);
    print_age(out, ", \"waiting_watermark\": ", info->expiry.waiting);
    if (info->altered)
        fprintf(out, ", \"first\": [%" PRIu64 ", %" PRIu64 ", %" PRIu64 "]", info->first.ttl_steps,
                info->first.admit_after, info->first.max_rows);
    for (int kind = 0; kind < 2; kind++) {
        if (!table->groups.counts[kind])
            continue;
        fprintf(out, ",\n     \"%s\": ", group_keys[kind]);
        for (uint32_t i = 0; i < table->groups.counts[kind]; i++)
            print_age(out, i ? ", " : "[", table->groups.ages[kind][i]);
        fputc(']', out);
    }
    fputc('}', out);
}

void link_print(FILE *out, const struct link *link) {
    fprintf(out, "  \"source\": \"%016" PRIx64 "\",\n  \"position\": ", link->source);
    print_position(out, link->position);
    fputs(",\n  \"parent\": ", out);
    if (link->is_delta)
        print_position(out, link->parent);
    else
        fputs("null", out);
    fprintf(out, ",\n  \"since\": %" PRIu64 ",\n  \"branches\": [", link->since_step);
    for (uint32_t i = 0; i < link->lineage.branch_count; i++) {
        fputs(i ? ", " : "", out);
        print_position(out, link->lineage.branches[i]);
    }
    fprintf(out, "],\n  \"all_tables\": %s,\n  \"dropped\": [",
            link->all_tables ? "true" : "false");
    for (size_t i = 0; i < link->dropped_count; i++) {
        fputs(i ? ", " : "", out);
        print_json_string(out, link->dropped[i]);
    }
    fputs("],\n  \"tables\": [", out);
    for (size_t i = 0; i < link->table_count; i++) {
        fputs(i ? ",\n    " : "\n    ", out);
        print_table(out, &link->tables[i]);
    }
    fputs("\n  ],\n", out);
}

/* ---- Parsing. The manifest's checksum finds a value that is missing or wrong. ---- */

uint64_t parse_hex(struct parser *parser) {
    return strtoull(parser_string(parser), NULL, 16);
}

static struct position parse_position(struct parser *parser) {
    struct position position = {0};
    for (parser_enter(parser, '{'); parser_more(parser, '}');) {
        const char *key = parser_key(parser);
        if (strcmp(key, "history") == 0)
            position.history = parse_hex(parser);
        else if (strcmp(key, "sequence") == 0)
            position.sequence = parser_count(parser);
        else
            parser_skip(parser);
    }
    return position;
}

static struct age parse_age(struct parser *parser) {
    struct age age = {0};
    parser_enter(parser, '[');
    for (int i = 0; parser_more(parser, ']'); i++)
        *(i ? &age.rank : &age.stamp) = i ? parse_hex(parser) : parser_count(parser);
    return age;
}

static struct retention parse_retention(struct parser *parser) {
    uint64_t values[3] = {0};
    parser_enter(parser, '[');
    for (size_t i = 0; parser_more(parser, ']'); i++)
        values[i % 3] = parser_count(parser);
    return (struct retention){values[0], values[1], values[2]};
}

static embc_status parse_groups(struct parser *parser, struct group_starts *groups, int kind,
                                embc_error *error) {
    for (parser_enter(parser, '['); parser_more(parser, ']');) {
        if (!list_grow(&groups->ages[kind], groups->counts[kind], sizeof(struct age)))
            return FAIL_NO_MEMORY(error, "a manifest");
        groups->ages[kind][groups->counts[kind]++] = parse_age(parser);
    }
    return EMBC_OK;
}

static embc_status parse_table_member(struct parser *parser, const char *key,
                                      struct link_table *table, embc_error *error) {
    struct table_info *info = &table->info;
    table->has_key |= strcmp(key, "key") == 0;
    info->altered |= strcmp(key, "first") == 0;
    if (strcmp(key, "name") == 0)
        snprintf(info->name, sizeof info->name, "%s", parser_string(parser));
    else if (strcmp(key, "serial") == 0)
        table->serial = (uint32_t)parser_count(parser);
    else if (strcmp(key, "step") == 0)
        info->step = parser_count(parser);
    else if (strcmp(key, "deletions") == 0)
        info->deletions = parser_count(parser);
    else if (strcmp(key, "whole") == 0)
        table->whole = parser_boolean(parser);
    else if (strcmp(key, "unstamped") == 0)
        table->unstamped = parser_boolean(parser);
    else if (strcmp(key, "key") == 0)
        table->key = parse_hex(parser);
    else if (strcmp(key, "row_watermark") == 0)
        info->expiry.rows = parse_age(parser);
    else if (strcmp(key, "waiting_watermark") == 0)
        info->expiry.waiting = parse_age(parser);
    else if (strcmp(key, "first") == 0)
        info->first = parse_retention(parser);
    else if (strcmp(key, "row_groups") == 0 || strcmp(key, "waiting_groups") == 0)
        return parse_groups(parser, &table->groups, *key == 'w', error);
    else
        parser_skip(parser);
    return EMBC_OK;
}

static embc_status check_room(size_t count, const char *what, embc_error *error) {
    return count < MAX_TABLES
               ? EMBC_OK
               : FAIL(error, EMBC_CORRUPT, "it lists more than %d %s", MAX_TABLES, what);
}

static embc_status parse_tables(struct parser *parser, struct link *link, embc_error *error) {
    for (parser_enter(parser, '['); parser_more(parser, ']');) {
        TRY(check_room(link->table_count, "tables", error));
        struct link_table *table = link_add_table(link, "");
        if (!table)
            return FAIL_NO_MEMORY(error, "a manifest");
        for (parser_enter(parser, '{'); parser_more(parser, '}');)
            TRY(parse_table_member(parser, parser_key(parser), table, error));
    }
    return EMBC_OK;
}

static embc_status parse_dropped(struct parser *parser, struct link *link, embc_error *error) {
    for (parser_enter(parser, '['); parser_more(parser, ']');) {
        TRY(check_room(link->dropped_count, "dropped tables", error));
        if (!link_add_dropped(link, parser_string(parser)))
            return FAIL_NO_MEMORY(error, "a manifest");
    }
    return EMBC_OK;
}

static embc_status parse_branches(struct parser *parser, struct lineage *lineage,
                                  embc_error *error) {
    for (parser_enter(parser, '['); parser_more(parser, ']');) {
        if (!list_grow(&lineage->branches, lineage->branch_count, sizeof *lineage->branches))
            return FAIL_NO_MEMORY(error, "a manifest");
        lineage->branches[lineage->branch_count++] = parse_position(parser);
    }
    return EMBC_OK;
}

embc_status link_parse_member(struct parser *parser, const char *key, struct link *link,
                              embc_error *error) {
    if (strcmp(key, "tables") == 0)
        return parse_tables(parser, link, error);
    if (strcmp(key, "dropped") == 0)
        return parse_dropped(parser, link, error);
    if (strcmp(key, "branches") == 0)
        return parse_branches(parser, &link->lineage, error);
    if (strcmp(key, "source") == 0) {
        link->source = parse_hex(parser);
    } else if (strcmp(key, "position") == 0) {
        link->position = parse_position(parser);
    } else if (strcmp(key, "parent") == 0) {
        if ((link->is_delta = !parser_null(parser)))
            link->parent = parse_position(parser);
    } else if (strcmp(key, "since") == 0) {
        link->since_step = parser_count(parser);
    } else if (strcmp(key, "all_tables") == 0) {
        link->all_tables = parser_boolean(parser);
    } else {
        parser_skip(parser);
    }
    return EMBC_OK;
}
