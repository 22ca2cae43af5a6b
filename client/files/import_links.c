#include "client/files/import_links.h"

#include "protocol/base/util.h"

#include <stdlib.h>
#include <string.h>

/* ---- Files ---- */

static bool same_retention(struct retention a, struct retention b) {
    return memcmp(&a, &b, sizeof a) == 0;
}

/* Whether the two tables are, or once were, declared with the same retention. */
static bool share_retention(const struct table_info *a, const struct table_info *b) {
    struct table_spec first_a = first_spec(a), first_b = first_spec(b);
    return same_retention(retention_of(&first_a), retention_of(&first_b)) ||
           same_retention(retention_of(&a->spec), retention_of(&first_b)) ||
           same_retention(retention_of(&first_a), retention_of(&b->spec));
}

/* Weights alone come as new rows, unless the table is to be a copy in which they expire. */
static bool takes_stamps(const struct import_plan *plan, const struct planned_file *file,
                         const struct table_info *own, const struct table_info *table) {
    const struct import_request *request = plan->request;
    const struct link *link = &file->input->manifest.link;
    const struct table_info *known = import_plan_known(plan, own->name);
    const struct import_mark *mark = chain_mark(&plan->chain, link->source, own->name);
    if (file->exact || link->is_delta)
        return true;
    if (!file->entry || request->options.weights_only)
        return false;
    if (request->replace || (link->source && mark && mark->flags & MARK_STAMPED))
        return true;
    struct table_info copy = known ? *known : *table;
    bool expires = own->spec.ttl_steps || has_own_watermarks(own);
    return link->source && expires && !(link->since_step && mark) &&
           (share_retention(&copy, own) ||
            same_retention(retention_of(&copy.spec), retention_of(&own->spec)));
}

embc_status links_join_table(struct import_plan *plan, struct planned_file *file,
                             const struct row_source *source, struct planned_table *table,
                             embc_error *error) {
    const struct link *link = &file->input->manifest.link;
    const char *name = table->info.name;
    const struct link_table *linked = link_find_table(link, name);
    const struct table_info *known =
        table->action == TABLE_REPLACE ? NULL : import_plan_known(plan, name);
    struct table_info own = source->shard.table;
    own.altered = linked && linked->info.altered;
    own.first = own.altered ? linked->info.first : own.first;
    bool has_mark = link->source && chain_mark(&plan->chain, link->source, name);
    bool continues = link->is_delta || (link->since_step && has_mark);
    TRY(import_check_fit(&table->info, &own.spec, file->exact,
                         continues || (known && share_retention(known, &own)), error));
    if (source->shard.since_step && plan->request->client)
        TRY(chain_check_since(&plan->chain, link, &source->shard, known, file->exact, error));
    file->stamped = source->is_shard && takes_stamps(plan, file, &own, &table->info);
    if (file->stamped)
        table->info.step = max_u64(table->info.step, own.step);
    else if (import_plan_known(plan, name))
        table->info.step = max_u64(table->info.step, import_plan_known(plan, name)->step);
    bool undoes_alter = known && known->altered &&
                        !same_retention(retention_of(&known->spec), retention_of(&own.spec));
    if (linked && file->stamped && (continues || !known || (!known->rows && !undoes_alter))) {
        table->followed = linked;
        table->retention = retention_of(&own.spec);
        table->takes_watermarks |= continues || plan->request->replace;
    }
    return source->is_shard
               ? chain_advance(&plan->chain, link, name, own.step, file->stamped, error)
               : EMBC_OK;
}

/* ---- Deltas ---- */

static embc_status drop_if_lacking(struct link *delta, const char *name, embc_error *error) {
    return link_find_table(delta, name) || link_drops(delta, name) || link_add_dropped(delta, name)
               ? EMBC_OK
               : FAIL_NO_MEMORY(error, "an import");
}

/* Has the delta drop each table that it lacks, of those in the last link that had all tables and
 * in the links since. Those links are earlier inputs, or the model has marks from them. */
static embc_status complete_drops(struct import_plan *plan, size_t input, embc_error *error) {
    struct link *delta = &plan->inputs[input].manifest.link;
    bool scoped = false;
    while (input-- > 0) {
        const struct link *earlier = &plan->inputs[input].manifest.link;
        if (earlier->source != delta->source)
            continue;
        for (size_t i = 0; i < earlier->table_count; i++)
            TRY(drop_if_lacking(delta, earlier->tables[i].info.name, error));
        if (earlier->all_tables || !earlier->is_delta)
            return EMBC_OK;
        scoped = true;
    }
    const struct import_mark *last = chain_mark(&plan->chain, delta->source, NULL);
    if (!last || !(scoped || last->flags & MARK_SCOPED))
        return EMBC_OK;
    for (size_t i = 0; i < plan->known_count; i++) {
        const struct import_mark *mark =
            chain_mark(&plan->chain, delta->source, plan->known[i].name);
        if (mark && mark->position.sequence >= last->key &&
            mark->position.sequence <= last->position.sequence)
            TRY(drop_if_lacking(delta, plan->known[i].name, error));
    }
    return EMBC_OK;
}

embc_status links_complete_drops(struct import_plan *plan, embc_error *error) {
    for (size_t i = 0; i < plan->input_count; i++)
        if (plan->inputs[i].manifest.link.is_delta && plan->inputs[i].manifest.link.all_tables)
            TRY(complete_drops(plan, i, error));
    return EMBC_OK;
}

bool links_supersede(const struct import_plan *plan, const struct import_input *input,
                     const char *table) {
    for (const struct import_input *later = input + 1; later < plan->inputs + plan->input_count;
         later++) {
        const struct link *link = &later->manifest.link;
        if (!link->is_delta || link->source != input->manifest.link.source ||
            link->position.sequence <= input->manifest.link.position.sequence)
            continue;
        const struct link_table *linked = link_find_table(link, table);
        if (link_drops(link, table) || (linked && linked->whole))
            return true;
    }
    return false;
}

/* Whether the model still has a table that the delta has dropped for good, and is to lose it. */
static bool awaits_drop(const struct import_plan *plan, const struct link *delta,
                        const char *name) {
    return import_wants(plan->request, name) && !link_find_table(delta, name) &&
           import_plan_known(plan, name) &&
           (chain_mark(&plan->chain, delta->source, name) ||
            (plan->request->options.table && chain_has_rows(&plan->chain, delta, name)));
}

embc_status links_check_delta(struct import_plan *plan, struct import_input *input,
                              embc_error *error) {
    const struct import_request *request = plan->request;
    const struct link *link = &input->manifest.link;
    if (request->replace && !chain_mark(&plan->chain, link->source, NULL))
        return FAIL(error, EMBC_INVALID, "it is a delta, and only a full export can replace rows");
    bool *wanted = calloc(link->table_count + link->dropped_count + 1, sizeof *wanted);
    if (!wanted)
        return FAIL_NO_MEMORY(error, "an import");
    for (size_t i = 0; i < link->table_count; i++)
        wanted[i] = import_wants(request, link->tables[i].info.name);
    for (size_t i = 0; i < link->dropped_count; i++)
        wanted[link->table_count + i] = awaits_drop(plan, link, link->dropped[i]);
    embc_status status =
        chain_check_delta(&plan->chain, &input->manifest, wanted,
                          request->options.table || !link->all_tables, &input->repeats, error);
    free(wanted);
    return status;
}

/* Where a table has several sources, the first that drops it takes the rows of all. */
static embc_status end_table(struct import_plan *plan, const struct link *delta, const char *name,
                             embc_error *error) {
    struct planned_table *table = import_plan_table(plan, name), dropped = {.action = TABLE_DROP};
    if (!import_wants(plan->request, name) || !chain_has_rows(&plan->chain, delta, name))
        return EMBC_OK;
    snprintf(dropped.info.name, sizeof dropped.info.name, "%s", name);
    if (!table)
        return import_plan_add_table(plan, &dropped, error);
    table->action = table->action == TABLE_DROP ? TABLE_DROP : TABLE_REPLACE;
    return EMBC_OK;
}

static embc_status has_other_sources(const struct import_plan *plan, const struct link *link,
                                     const char *name, bool *has, embc_error *error) {
    struct shard_expiry sources = {0};
    embc_status status = shard_expiry_list(&sources, &plan->chain, name, false, error);
    *has = sources.count > (shard_expiry_of(&sources, link->source) != NULL);
    free(sources.shards);
    return status;
}

embc_status links_end_tables(struct import_plan *plan, const struct link *delta,
                             embc_error *error) {
    for (size_t i = 0; i < delta->dropped_count; i++)
        TRY(end_table(plan, delta, delta->dropped[i], error));
    for (size_t i = 0; i < delta->table_count; i++) {
        bool shared = true;
        if (delta->tables[i].whole)
            TRY(has_other_sources(plan, delta, delta->tables[i].info.name, &shared, error));
        if (!shared)
            TRY(end_table(plan, delta, delta->tables[i].info.name, error));
    }
    return EMBC_OK;
}

/* ---- Tables that keep up with their sources ---- */

/* Notes each source's last link, and says whether the table has keys that must go because of it. */
static embc_status gather_watermarks(const struct import_plan *plan, struct planned_table *table,
                                     bool *needed, embc_error *error) {
    const char *name = table->info.name;
    for (const struct import_input *input = plan->inputs; input < plan->inputs + plan->input_count;
         input++) {
        const struct link *link = &input->manifest.link;
        const struct link_table *linked = link_find_table(link, name);
        struct shard_watermarks *shard = shard_expiry_of(&table->shards, link->source);
        if (!linked || !shard || input->repeats)
            continue;
        shard->expiry = linked->info.expiry;
        shard->renewed |= link->is_delta && linked->whole && table->action != TABLE_REPLACE &&
                          chain_has_rows(&plan->chain, link, name);
        *needed |=
            shard->renewed ||
            (!linked->whole && has_own_watermarks(&table->info) &&
             age_before((struct age){0}, age_max(shard->expiry.rows, shard->expiry.waiting)));
    }
    return *needed ? shard_expiry_number(&table->shards, name, error) : EMBC_OK;
}

/* A table that loses its rows cannot also be continued by a source that has not ended it. */
static embc_status check_ended(const struct import_plan *plan, const struct planned_table *table,
                               embc_error *error) {
    const char *name = table->info.name;
    for (size_t i = 0; i < plan->file_count && !plan->request->replace; i++) {
        const struct link *link = &plan->files[i].input->manifest.link;
        if (&plan->tables[plan->files[i].table] != table || !link->is_delta)
            continue;
        bool renewed = false;
        for (size_t j = 0; j < plan->input_count; j++) {
            const struct link *other = &plan->inputs[j].manifest.link;
            const struct link_table *linked = link_find_table(other, name);
            renewed |= other->source == link->source && linked && linked->whole;
        }
        if (!renewed)
            return FAIL(error, EMBC_CONFLICT,
                        "one source has dropped or replaced table \"%s\", and %s goes on with it; "
                        "import a full export of each with replace",
                        name, plan->files[i].input->path);
    }
    return EMBC_OK;
}

static embc_status settle_table(struct import_plan *plan, struct planned_table *table,
                                embc_error *error) {
    struct table_info *info = &table->info;
    if (table->action == TABLE_REPLACE)
        TRY(check_ended(plan, table, error));
    if (!table->followed)
        return EMBC_OK;
    TRY(shard_expiry_list(&table->shards, &plan->chain, info->name, table->action == TABLE_REPLACE,
                          error));
    table->action = table->action == TABLE_MERGE ? TABLE_FOLLOW : table->action;
    info->spec = with_retention(&info->spec, table->retention);
    info->altered = table->followed->info.altered;
    info->first = table->followed->info.first;
    bool needed = false;
    if (table->shards.count > 1)
        TRY(gather_watermarks(plan, table, &needed, error));
    else if ((table->adopts = has_own_watermarks(info)) && table->takes_watermarks)
        info->expiry = table->followed->info.expiry;
    if (!needed)
        table->shards.count = 0;
    return EMBC_OK;
}

/* Those of a table that a later link has dropped go with it. */
static void prune_marks(struct import_plan *plan) {
    struct import_marks *marks = &plan->chain.marks;
    uint32_t kept = 0;
    for (uint32_t i = 0; i < marks->count; i++) {
        const struct import_mark *mark = &marks->items[i];
        bool ended = false;
        for (size_t j = 0; mark->table && j < plan->input_count; j++) {
            const struct link *link = &plan->inputs[j].manifest.link;
            for (size_t k = 0; link->source == mark->source && k < link->dropped_count; k++)
                ended |= mark_table(link->dropped[k]) == mark->table &&
                         mark->position.sequence < link->position.sequence;
        }
        if (!ended)
            marks->items[kept++] = *mark;
    }
    marks->count = kept;
}

embc_status links_settle(struct import_plan *plan, embc_error *error) {
    for (uint32_t i = 0; plan->request->client && i < plan->table_count; i++)
        TRY(settle_table(plan, &plan->tables[i], error));
    prune_marks(plan);
    plan->repeats = true;
    for (size_t i = 0; i < plan->input_count; i++)
        plan->repeats &= plan->inputs[i].repeats;
    return EMBC_OK;
}
