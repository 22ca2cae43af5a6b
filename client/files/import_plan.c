#include "client/files/import_plan.h"

#include "client/files/key_file.h"
#include "client/lib/client.h"
#include "client/lib/public_structs.h"
#include "protocol/base/util.h"
#include "protocol/limits.h"
#include "protocol/validate.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* ---- Tables ---- */

const struct table_info *import_plan_known(const struct import_plan *plan, const char *name) {
    for (size_t i = 0; i < plan->known_count; i++)
        if (strcmp(plan->known[i].name, name) == 0)
            return &plan->known[i];
    return NULL;
}

static struct planned_table *find_planned(const struct import_plan *plan, const char *name) {
    for (size_t i = plan->table_count; i-- > 0;)
        if (strcmp(plan->tables[i].info.name, name) == 0)
            return &plan->tables[i];
    return NULL;
}

/* Whether lookups would tell the two tables apart, if they had the same weights. */
static bool serve_alike(struct table_spec a, const struct table_spec *b) {
    a.optimizer = b->optimizer;
    a.state_dtype = b->state_dtype;
    a.initial_accumulator = b->initial_accumulator;
    a.per_row_step = b->per_row_step;
    return !validate_same_table("", &a, b, NULL);
}

/* An export that replaces a table brings its declaration, unless the table does as well. */
static bool redeclares(const struct import_request *request, const struct table_info *known,
                       const struct row_source *source, bool exact) {
    return source->is_shard && !request->options.weights_only &&
           (exact || !serve_alike(known->spec, &source->shard.table.spec));
}

static embc_status add_table(struct import_plan *plan, const struct planned_table *table,
                             embc_error *error) {
    if (plan->table_count == 2 * MAX_TABLES)
        return FAIL(error, EMBC_LIMIT, "a model has %d tables at most", MAX_TABLES);
    struct planned_table *tables = reallocarray(plan->tables, plan->table_count + 1, sizeof *table);
    if (!tables)
        return FAIL_NO_MEMORY(error, "a table");
    (plan->tables = tables)[plan->table_count++] = *table;
    return EMBC_OK;
}

/* A table that a delta has dropped may be in the plan already, and then comes back. */
static embc_status plan_table(struct import_plan *plan, const char *name,
                              const struct row_source *source, bool exact, embc_error *error) {
    const struct import_request *request = plan->request;
    const struct table_spec *own = &source->shard.table.spec;
    const struct table_info *known = import_plan_known(plan, name);
    struct planned_table *dropped = find_planned(plan, name);
    bool replaces = request->replace || dropped;
    struct planned_table table = {.action = replaces ? TABLE_REPLACE : TABLE_MERGE};
    if (dropped && known && known->spec.dim != own->dim)
        known = NULL;
    if (known && !(replaces && redeclares(request, known, source, exact))) {
        table.info.spec = known->spec;
    } else if (request->options.spec || source->is_shard || !request->client) {
        table.info.spec = request->options.spec ? table_spec_of(request->options.spec) : *own;
        table.info.spec.dim = own->dim;
    } else {
        return FAIL(error, EMBC_NOT_FOUND,
                    "the model has no table \"%s\": declare it first, or give its optimizer", name);
    }
    TRY(validate_table(name, &table.info.spec, error));
    snprintf(table.info.name, sizeof table.info.name, "%s", name);
    if (!dropped)
        return add_table(plan, &table, error);
    *dropped = table;
    return EMBC_OK;
}

/* Weights alone fit any table of their dim; state fits only a table declared as its own was. */
static embc_status check_fit(const struct table_info *table, const struct table_spec *own,
                             bool exact, bool may_be_altered, embc_error *error) {
    struct table_spec spec =
        may_be_altered ? with_retention(own, retention_of(&table->spec)) : *own;
    if (exact)
        return validate_same_table(table->name, &table->spec, &spec, error);
    if (table->spec.dim != own->dim)
        return FAIL(error, EMBC_CONFLICT, "its rows have dim %u, but table \"%s\" has dim %u",
                    own->dim, table->name, table->spec.dim);
    return EMBC_OK;
}

/* ---- Files ---- */

static embc_status check_listed(const struct planned_file *file, const struct row_source *source,
                                embc_error *error) {
    const struct manifest *manifest = &file->input->manifest;
    const struct manifest_entry *entry = file->entry;
    const struct shard *shard = &source->shard;
    if (!source->is_shard || shard->checksum != entry->checksum ||
        shard->table.rows != entry->rows || strcmp(shard->table.name, entry->table) != 0 ||
        shard->step_count != manifest->step_count || shard->delta != manifest->link.is_delta ||
        (manifest->link.source && (shard->since_step != manifest->link.since_step ||
                                   !link_find_table(&manifest->link, entry->table))) ||
        (manifest->whole && (!shard->state || shard->since_step || shard->packing)))
        return FAIL(error, EMBC_CORRUPT, "it is not the shard that " MANIFEST_NAME " describes");
    return EMBC_OK;
}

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

/* Checks the file against its table and the chain, and notes what it brings. */
static embc_status join_table(struct import_plan *plan, struct planned_file *file,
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
    TRY(check_fit(&table->info, &own.spec, file->exact,
                  continues || (known && share_retention(known, &own)), error));
    if (source->shard.since_step && plan->request->client)
        TRY(chain_check_since(&plan->chain, link, &source->shard, known, file->exact, error));
    file->stamped = source->is_shard && takes_stamps(plan, file, &own, &table->info);
    if (file->stamped)
        table->info.step = max_u64(table->info.step, own.step);
    else if (import_plan_known(plan, name))
        table->info.step = max_u64(table->info.step, import_plan_known(plan, name)->step);
    if (linked && file->stamped && (continues || !known || !known->rows)) {
        table->followed = linked;
        table->retention = retention_of(&own.spec);
        table->takes_watermarks |= continues || plan->request->replace;
    }
    return source->is_shard
               ? chain_advance(&plan->chain, link, name, own.step, file->stamped, error)
               : EMBC_OK;
}

static embc_status address(struct import_plan *plan, struct planned_file *file,
                           const struct row_source *source, embc_error *error) {
    const struct import_request *request = plan->request;
    const embc_import_options *options = &request->options;
    const struct table_info *own = &source->shard.table;
    if (source->shard.delta && !file->entry)
        return FAIL(error, EMBC_INVALID, "it is part of a delta, so name that delta's folder");
    if (file->entry)
        TRY(check_listed(file, source, error));
    if (!source->is_shard && !options->table && request->client)
        return FAIL(error, EMBC_INVALID,
                    "it is not from an export, so name the table for its rows");
    const char *name = options->table ? options->table : own->name;
    if (source->is_shard && strcmp(name, own->name) != 0)
        return FAIL(error, EMBC_NOT_FOUND, "it has rows of table \"%s\", not of \"%s\"", own->name,
                    name);
    if (request->replace && source->is_shard && (!file->entry || source->shard.since_step))
        return FAIL(error, EMBC_INVALID,
                    "it may lack rows of its table, and only a full export can replace them");
    file->exact = source->is_shard && source->shard.state && !options->weights_only;
    if (file->exact && options->spec)
        return FAIL(error, EMBC_INVALID,
                    "it has its own optimizer; to change that, import the weights alone");
    if (!find_planned(plan, name) || find_planned(plan, name)->action == TABLE_DROP)
        TRY(plan_table(plan, name, source, file->exact, error));
    struct planned_table *table = find_planned(plan, name);
    file->table = (uint32_t)(table - plan->tables);
    if (file->is_planned)
        return check_fit(&table->info, &own->spec, file->exact, true, error);
    file->is_planned = true;
    return join_table(plan, file, source, table, error);
}

embc_status import_plan_open(struct import_plan *plan, struct planned_file *file,
                             char path[PATH_MAX], struct row_source *source, embc_error *error) {
    const embc_import_options *options = &plan->request->options;
    *source = (struct row_source){0};
    if (file->entry)
        TRY(file_path(path, file->input->path, file->entry->file, error));
    const char *name = file->entry ? path : file->input->path;
    TRY(source_open(name, options->tensor, source, error));
    TRY(file_blame(name, address(plan, file, source, error), error));
    if (source->is_shard || options->weights_only)
        return EMBC_OK;
    return source_find_state(source, &plan->tables[file->table].info.spec, error);
}

static embc_status plan_file(struct import_plan *plan, const struct import_input *input,
                             const struct manifest_entry *entry, embc_error *error) {
    struct planned_file *file = &plan->files[plan->file_count++];
    *file = (struct planned_file){.input = input, .entry = entry};
    char path[PATH_MAX];
    struct row_source source;
    embc_status status = import_plan_open(plan, file, path, &source, error);
    file->rows = source.shard.table.rows;
    plan->transfer.bytes += source.bytes;
    plan->transfer.step_count = max_u64(plan->transfer.step_count, source.shard.step_count);
    if (file->exact || input->manifest.link.is_delta || (file->stamped && plan->request->replace))
        plan->step_count = max_u64(plan->step_count, source.shard.step_count);
    source_close(&source);
    return status;
}

/* ---- Inputs ---- */

static bool is_wanted(const struct import_request *request, const char *table) {
    if (request->without && strncmp(table, request->without, strlen(request->without)) == 0)
        return false;
    return !request->options.table || strcmp(table, request->options.table) == 0;
}

/* Whether a later delta of the same source ends the rows that this input has for the table. */
static bool is_superseded(const struct import_plan *plan, const struct import_input *input,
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

static embc_status check_delta(struct import_plan *plan, struct import_input *input,
                               embc_error *error) {
    const struct import_request *request = plan->request;
    const struct link *link = &input->manifest.link;
    if (request->replace && !chain_mark(&plan->chain, link->source, NULL))
        return FAIL(error, EMBC_INVALID, "it is a delta, and only a full export can replace rows");
    bool *wanted = calloc(link->table_count + 1, sizeof *wanted);
    if (!wanted)
        return FAIL_NO_MEMORY(error, "an import");
    for (size_t i = 0; i < link->table_count; i++)
        wanted[i] = is_wanted(request, link->tables[i].info.name);
    embc_status status =
        chain_check_delta(&plan->chain, &input->manifest, wanted,
                          request->options.table || !link->all_tables, &input->repeats, error);
    free(wanted);
    return status;
}

/* Where a table has several sources, the first that drops it takes the rows of all. */
static embc_status end_table(struct import_plan *plan, const struct link *delta, const char *name,
                             embc_error *error) {
    struct planned_table *table = find_planned(plan, name), dropped = {.action = TABLE_DROP};
    if (!is_wanted(plan->request, name) || !chain_has_rows(&plan->chain, delta, name))
        return EMBC_OK;
    snprintf(dropped.info.name, sizeof dropped.info.name, "%s", name);
    if (!table)
        return add_table(plan, &dropped, error);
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

static embc_status end_tables(struct import_plan *plan, const struct link *delta,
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

static embc_status plan_key_file(struct import_plan *plan, const struct import_input *input,
                                 const struct manifest_entry *entry, embc_error *error) {
    const struct planned_file *shard = plan->files + plan->file_count;
    while (shard > plan->files && shard[-1].input == input &&
           strcmp(shard[-1].entry->table, entry->table) != 0)
        shard--;
    if (shard == plan->files || (--shard)->input != input)
        return FAIL(error, EMBC_CORRUPT, "%s has keys of table \"%s\", and no shard of it",
                    input->path, entry->table);
    struct planned_file *file = &plan->files[plan->file_count++];
    *file = *shard;
    file->entry = entry;
    file->is_key_file = true;
    file->rows = 0;
    plan->transfer.bytes += key_file_bytes(entry->rows);
    return EMBC_OK;
}

static embc_status plan_files(struct import_plan *plan, const struct import_input *input,
                              embc_error *error) {
    const struct manifest *manifest = &input->manifest;
    const struct link *link = &manifest->link;
    if (link->is_delta)
        TRY(end_tables(plan, link, error));
    for (size_t i = 0; i < manifest->count + manifest->key_file_count; i++) {
        bool is_shard = i < manifest->count;
        const struct manifest_entry *entry =
            is_shard ? &manifest->entries[i] : &manifest->key_files[i - manifest->count];
        if (!is_wanted(plan->request, entry->table))
            continue;
        if (is_superseded(plan, input, entry->table))
            TRY(chain_advance(&plan->chain, link, entry->table, 0, true, error));
        else
            TRY((is_shard ? plan_file : plan_key_file)(plan, input, entry, error));
    }
    return link->source
               ? chain_advance(&plan->chain, link, NULL, manifest->step_count, false, error)
               : EMBC_OK;
}

static embc_status plan_input(struct import_plan *plan, struct import_input *input,
                              embc_error *error) {
    const struct import_request *request = plan->request;
    const struct manifest *manifest = &input->manifest;
    if (!input->is_export)
        return plan_file(plan, input, NULL, error);
    if (manifest->link.is_delta && request->client)
        TRY(file_blame(input->path, check_delta(plan, input, error), error));
    if (!input->repeats)
        TRY(plan_files(plan, input, error));
    if (manifest->link.is_delta
            ? !input->repeats
            : (manifest->whole || (request->replace && manifest->link.all_tables)) &&
                  !request->options.weights_only)
        plan->step_count = max_u64(plan->step_count, manifest->step_count);
    if (input == plan->inputs)
        manifest_summarize(manifest, &plan->transfer);
    plan->transfer.step_count = max_u64(plan->transfer.step_count, manifest->step_count);
    return EMBC_OK;
}

static embc_status read_input(struct import_input *input, embc_error *error) {
    if (!input->path)
        return FAIL(error, EMBC_INVALID, "an import needs a path");
    if ((input->is_export = source_is_export(input->path)))
        return manifest_read(input->path, &input->manifest, error);
    if (strcmp(basename(input->path), MANIFEST_NAME) == 0)
        return FAIL(error, EMBC_INVALID, "%s: name its folder instead", input->path);
    return EMBC_OK;
}

static embc_status read_inputs(struct import_plan *plan, embc_error *error) {
    const struct import_request *request = plan->request;
    size_t count = 1, most_files = 0;
    while (request->also && request->also[count - 1])
        count++;
    if (!(plan->inputs = calloc(count, sizeof *plan->inputs)))
        return FAIL_NO_MEMORY(error, "an import");
    plan->input_count = count;
    for (size_t i = 0; i < count; i++) {
        struct import_input *input = &plan->inputs[i];
        input->path = i ? request->also[i - 1] : request->path;
        TRY(read_input(input, error));
        most_files += 1 + input->manifest.count + input->manifest.key_file_count;
    }
    plan->files = calloc(most_files, sizeof *plan->files);
    return plan->files ? EMBC_OK : FAIL_NO_MEMORY(error, "an import");
}

/* A model is replaced as a whole by exports that have all the tables of theirs. */
static bool replaces_model(const struct import_plan *plan) {
    bool whole = plan->request->replace && !plan->request->options.table;
    for (size_t i = 0; i < plan->input_count; i++)
        whole &= plan->inputs[i].manifest.whole || plan->inputs[i].manifest.link.all_tables;
    return whole;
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

embc_status import_plan_make(const struct import_request *request, struct import_plan *plan,
                             embc_error *error) {
    *plan = (struct import_plan){.request = request};
    TRY(read_inputs(plan, error));
    if (request->client)
        TRY(tables_describe(request->client, NULL, &plan->known, &plan->known_count, error));
    if (request->client)
        TRY(chain_open(&plan->chain, request->client, request->replace, error));
    for (size_t i = 0; i < plan->input_count; i++)
        TRY(plan_input(plan, &plan->inputs[i], error));
    for (uint32_t i = 0; request->client && i < plan->table_count; i++)
        TRY(settle_table(plan, &plan->tables[i], error));
    prune_marks(plan);
    plan->repeats = true;
    for (size_t i = 0; i < plan->input_count; i++)
        plan->repeats &= plan->inputs[i].repeats;
    if (request->options.table && !plan->table_count && !plan->repeats)
        return FAIL(error, EMBC_NOT_FOUND, "%s has no table \"%s\"", request->path,
                    request->options.table);
    for (uint32_t i = 0; i < plan->table_count; i++)
        plan->transfer.tables += plan->tables[i].action != TABLE_DROP;
    plan->whole = replaces_model(plan);
    if (request->options.table)
        plan->step_count = 0;
    if (plan->whole && request->options.weights_only && request->client)
        TRY(embc_step_count(request->client, &plan->step_count, error));
    return EMBC_OK;
}

void import_plan_free(struct import_plan *plan) {
    for (size_t i = 0; i < plan->input_count; i++)
        manifest_free(&plan->inputs[i].manifest);
    for (uint32_t i = 0; i < plan->table_count; i++)
        free(plan->tables[i].shards.shards);
    chain_close(&plan->chain);
    free(plan->inputs);
    free(plan->known);
    free(plan->tables);
    free(plan->files);
}
