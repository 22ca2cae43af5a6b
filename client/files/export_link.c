#include "client/files/export_link.h"

#include "client/lib/client.h"
#include "client/lib/history.h"
#include "client/lib/rows.h"

#include <string.h>

#define EXPORT_ALL "; export all, and make later deltas after that"

bool export_takes_table(const embc_export_options *options, const char *name) {
    for (size_t i = 0; options->tables && i < options->table_count; i++)
        if (strcmp(options->tables[i], name) == 0)
            return true;
    return !options->tables;
}

/* ---- The parent ---- */

static const char *parent_name(const struct export_link *export) {
    return export->after ? export->after : export->after_snapshot;
}

static embc_status link_of_lineage(const struct lineage *lineage, struct link *link,
                                   embc_error *error) {
    link->source = lineage->source;
    link->position = lineage_position(lineage);
    for (uint32_t i = 0; i < lineage->table_count; i++) {
        struct link_table *table = link_add_table(link, lineage->tables[i].name);
        if (!table)
            return FAIL_NO_MEMORY(error, "a history");
        table->serial = lineage->tables[i].serial;
        table->info.step = lineage->tables[i].step;
        table->info.deletions = lineage->tables[i].deletions;
    }
    return EMBC_OK;
}

/* A connection to a snapshot has only that one, so the others are asked of its model. */
static embc_status fetch_snapshot(embc_client *client, const char *snapshot, struct reply *reply,
                                  embc_error *error) {
    embc_status status = history_fetch(client, 0, snapshot, reply, error);
    if (status != EMBC_NOT_FOUND || !client->snapshot_of[0])
        return status;
    embc_options options = client->options;
    embc_client *model;
    options.create = false;
    TRY(embc_connect(client->socket_path, client->snapshot_of, &options, &model, error));
    status = history_fetch(model, 0, snapshot, reply, error);
    embc_close(model);
    return status;
}

embc_status export_link_read_parent(struct export_link *export, embc_error *error) {
    if (!!export->after + !!export->after_snapshot + !!export->options->since_step > 1)
        return FAIL(error, EMBC_INVALID, "give only one of after, after_snapshot and since");
    if (export->after)
        return manifest_read_either(export->after, &export->parent, error);
    if (!export->after_snapshot)
        return EMBC_OK;
    struct reply reply;
    TRY(fetch_snapshot(export->client, export->after_snapshot, &reply, error));
    embc_status status = link_of_lineage(&reply.history.lineage, &export->parent.link, error);
    reply_clear(&reply);
    return status;
}

static embc_status parent_check(const struct link *parent, const char *name,
                                const struct lineage *state, embc_error *error) {
    if (!parent->source)
        return FAIL(error, EMBC_CONFLICT,
                    "%s was exported by a release that kept no history" EXPORT_ALL, name);
    if (parent->source == state->source && lineage_includes(state, parent->position))
        return EMBC_OK;
    if (parent->source == state->source &&
        parent->position.history == lineage_position(state).history)
        return FAIL(error, EMBC_CONFLICT,
                    "%s is later in the model's history than what is exported" EXPORT_ALL, name);
    return FAIL(error, EMBC_CONFLICT, "%s is of another history: %s" EXPORT_ALL, name,
                parent->source == state->source
                    ? "the model was restored to before it, or lost it in a crash"
                    : "it is from another model, or from before this one had a history");
}

/* A row that has expired leaves no trace. That is enough for a copy, whose older entry for the key
 * has then expired as well, except in these cases. */
static bool expiry_could_mislead(const struct export_link *export, const struct link_table *earlier,
                                 const struct table_info *table,
                                 const struct linked_table *linked) {
    const struct expiry *expiry = &table->expiry;
    /* The row may have been written with a lower stamp than it had. */
    if (linked->backdated > export->parent.link.position.sequence)
        return true;
    /* The copy may not know its stamp. */
    if (earlier->unstamped && age_before((struct age){0}, expiry->rows))
        return true;
    /* The key may have been waiting then, and counts have a watermark of their own. */
    return !export->options->weights_only && (table->spec.admit_after || table->altered) &&
           age_before((struct age){earlier->info.step, 0}, expiry->rows) &&
           age_before(expiry->waiting, expiry->rows) && expiry->waiting.stamp <= earlier->info.step;
}

/* Gives the table as the parent had it, or NULL if the delta must have all of its rows. */
static embc_status parent_table(const struct export_link *export, const struct table_info *table,
                                const struct linked_table *linked,
                                const struct link_table **earlier, embc_error *error) {
    const struct link_table *found = link_find_table(&export->parent.link, table->name);
    *earlier = NULL;
    if (!found || found->serial != linked->serial)
        return EMBC_OK;
    if (found->info.deletions < table->expiry.deletions)
        return FAIL(error, EMBC_CONFLICT,
                    "%s is older than the deletions that table \"%s\" still knows, which go back "
                    "to its last compact at most" EXPORT_ALL,
                    parent_name(export), table->name);
    *earlier = expiry_could_mislead(export, found, table, linked) ? NULL : found;
    return EMBC_OK;
}

/* ---- The link ---- */

static const struct linked_table *find_linked(const struct lineage *lineage, const char *name) {
    for (uint32_t i = 0; i < lineage->table_count; i++)
        if (strcmp(lineage->tables[i].name, name) == 0)
            return &lineage->tables[i];
    return NULL;
}

static embc_status fetch_groups(struct export_link *export, struct link_table *table,
                                embc_error *error) {
    struct request request = {.type = MESSAGE_GROUPS,
                              .rows = {.scan = scan_handle(export->scan), .table = table->info.id}};
    struct reply reply;
    TRY(request_reply(export->client, &request, &reply, error));
    table->groups = reply.groups;
    return EMBC_OK;
}

/* An import of weights alone takes their stamps only where rows expire. */
static embc_status link_table(struct export_link *export, const struct table_info *info,
                              embc_error *error) {
    struct link *link = export->link;
    const struct linked_table *linked = find_linked(&export->state.history.lineage, info->name);
    const struct link_table *earlier = NULL;
    if (!linked && link->source)
        return FAIL(error, EMBC_PROTOCOL, "the scan's history lacks table \"%s\"", info->name);
    if (link->is_delta && linked)
        TRY(parent_table(export, info, linked, &earlier, error));
    struct link_table *table = link_add_table(link, info->name);
    if (!table)
        return FAIL_NO_MEMORY(error, "a manifest");
    table->info = *info;
    table->serial = linked ? linked->serial : 0;
    table->whole = !earlier && !link->since_step;
    table->unstamped = link->is_delta ? earlier && earlier->unstamped
                                      : export->options->weights_only && !info->spec.ttl_steps &&
                                            !has_own_watermarks(info);
    return has_own_watermarks(info) ? fetch_groups(export, table, error) : EMBC_OK;
}

static embc_status link_drops_of(struct export_link *export, embc_error *error) {
    const struct link *parent = &export->parent.link;
    for (size_t i = 0; i < parent->table_count; i++) {
        const char *name = parent->tables[i].info.name;
        const struct linked_table *now = find_linked(&export->state.history.lineage, name);
        if ((!now || now->serial != parent->tables[i].serial) &&
            export_takes_table(export->options, name) && !link_add_dropped(export->link, name))
            return FAIL_NO_MEMORY(error, "a manifest");
    }
    return EMBC_OK;
}

static embc_status fill_link(struct export_link *export, embc_error *error) {
    size_t count;
    const struct table_info *tables = scan_tables(export->scan, &count);
    struct link *link = export->link;
    struct lineage *lineage = &export->state.history.lineage;
    *link = (struct link){.source = lineage->source,
                          .position = lineage_position(lineage),
                          .since_step = export->options->since_step,
                          .is_delta = parent_name(export) != NULL,
                          .parent = export->parent.link.position};
    if (link->is_delta)
        TRY(parent_check(&export->parent.link, parent_name(export), lineage, error));
    for (size_t i = 0; i < count; i++)
        if (export_takes_table(export->options, tables[i].name))
            TRY(link_table(export, &tables[i], error));
    link->all_tables = link->table_count == count;
    if (link->since_step) {
        link->lineage =
            (struct lineage){.branch_count = lineage->branch_count, .branches = lineage->branches};
        lineage->branches = NULL;
    }
    return link_drops_of(export, error);
}

embc_status export_link_make(struct export_link *export, embc_scan *scan, struct link *link,
                             embc_error *error) {
    export->scan = scan;
    export->link = link;
    if (export->client->version > 1 || parent_name(export))
        TRY(history_fetch(export->client, scan_handle(scan), NULL, &export->state, error));
    embc_status status = fill_link(export, error);
    if (status != EMBC_CONFLICT || !export->or_all)
        return status;
    link_free(link);
    link_free(&export->parent.link);
    export->after = export->after_snapshot = NULL;
    return fill_link(export, error);
}

struct entries_request export_link_entries(const struct export_link *export,
                                           const struct link_table *table) {
    const struct link *parent = &export->parent.link;
    struct entries_request wanted = {.rows.since_step = export->options->since_step,
                                     .waiting =
                                         export->link->source && !export->options->weights_only,
                                     .changes = export->link->is_delta && !table->whole};
    if (wanted.changes) {
        wanted.after_sequence = parent->position.sequence;
        wanted.after_deletions = link_find_table(parent, table->info.name)->info.deletions;
    }
    return wanted;
}

void export_link_free(struct export_link *export) {
    manifest_free(&export->parent);
    reply_clear(&export->state);
}
