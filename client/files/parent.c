#include "client/files/parent.h"

#include "client/lib/history.h"

#define EXPORT_ALL "; export all, and make later deltas after that"

static embc_status link_of_lineage(const struct lineage *lineage, struct link *link,
                                   embc_error *error) {
    link->source = lineage->source;
    link->position = lineage_position(lineage);
    for (uint32_t i = 0; i < lineage->table_count; i++) {
        struct link_table *table = link_add_table(link, lineage->tables[i].name);
        if (!table)
            return FAIL_NO_MEMORY(error, "a history");
        table->serial = lineage->tables[i].serial;
        table->info.deletions = lineage->tables[i].deletions;
    }
    return EMBC_OK;
}

embc_status parent_read(embc_client *client, const char *export, const char *snapshot,
                        struct manifest *parent, embc_error *error) {
    if (export && snapshot)
        return FAIL(error, EMBC_INVALID,
                    "a delta has one parent, so it is after an export or after a snapshot");
    if (export)
        return manifest_read_either(export, parent, error);
    struct reply reply;
    TRY(history_fetch(client, 0, snapshot, &reply, error));
    embc_status status = link_of_lineage(&reply.history.lineage, &parent->link, error);
    reply_clear(&reply);
    return status;
}

embc_status parent_check(const struct link *parent, const char *name, const struct lineage *state,
                         embc_error *error) {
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

embc_status parent_table(const struct link *parent, const char *name,
                         const struct table_info *table, const struct linked_table *linked,
                         const struct link_table **earlier, embc_error *error) {
    const struct link_table *found = link_find_table(parent, table->name);
    *earlier = NULL;
    if (!found || found->serial != linked->serial)
        return EMBC_OK;
    if (found->info.deletions < table->expiry.deletions)
        return FAIL(error, EMBC_CONFLICT,
                    "%s is older than the deletions that table \"%s\" still knows, which go back "
                    "to its last compact at most" EXPORT_ALL,
                    name, table->name);
    bool needs_stamps = found->unstamped && age_before((struct age){0}, table->expiry.rows);
    if (linked->backdated <= parent->position.sequence && !needs_stamps)
        *earlier = found;
    return EMBC_OK;
}
