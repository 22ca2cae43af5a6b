#include "client/files/import_plan.h"

#include "client/files/import_links.h"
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

struct planned_table *import_plan_table(const struct import_plan *plan, const char *name) {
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

embc_status import_plan_add_table(struct import_plan *plan, const struct planned_table *table,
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
    struct planned_table *dropped = import_plan_table(plan, name);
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
        return import_plan_add_table(plan, &table, error);
    *dropped = table;
    return EMBC_OK;
}

embc_status import_check_fit(const struct table_info *table, const struct table_spec *own,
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
    if (!import_plan_table(plan, name) || import_plan_table(plan, name)->action == TABLE_DROP)
        TRY(plan_table(plan, name, source, file->exact, error));
    struct planned_table *table = import_plan_table(plan, name);
    file->table = (uint32_t)(table - plan->tables);
    if (file->is_planned)
        return import_check_fit(&table->info, &own->spec, file->exact, true, error);
    file->is_planned = true;
    if (!source_has(source, COLUMN_KEYS) && table->numbered)
        return FAIL(error, EMBC_INVALID,
                    "it has no keys, and would overwrite the rows of an earlier path; for a table "
                    "in several files, name their folder, and its tensors with a *");
    table->numbered |= !source_has(source, COLUMN_KEYS);
    return links_join_table(plan, file, source, table, error);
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

bool import_wants(const struct import_request *request, const char *table) {
    if (request->without && strncmp(table, request->without, strlen(request->without)) == 0)
        return false;
    return !request->options.table || strcmp(table, request->options.table) == 0;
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
        TRY(links_end_tables(plan, link, error));
    for (size_t i = 0; i < manifest->count + manifest->key_file_count; i++) {
        bool is_shard = i < manifest->count;
        const struct manifest_entry *entry =
            is_shard ? &manifest->entries[i] : &manifest->key_files[i - manifest->count];
        if (!import_wants(plan->request, entry->table))
            continue;
        if (links_supersede(plan, input, entry->table))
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
        TRY(file_blame(input->path, links_check_delta(plan, input, error), error));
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

static bool repeats_table(const struct import_plan *plan, const char *name) {
    bool named = false;
    for (size_t i = 0; i < plan->input_count; i++) {
        const struct link *link = &plan->inputs[i].manifest.link;
        named |= link_find_table(link, name) || link_drops(link, name);
    }
    return named && plan->repeats;
}

embc_status import_plan_make(const struct import_request *request, struct import_plan *plan,
                             embc_error *error) {
    *plan = (struct import_plan){.request = request};
    TRY(read_inputs(plan, error));
    if (request->client)
        TRY(tables_describe(request->client, NULL, &plan->known, &plan->known_count, error));
    if (request->client)
        TRY(chain_open(&plan->chain, request->client, request->replace, error));
    TRY(links_complete_drops(plan, error));
    for (size_t i = 0; i < plan->input_count; i++)
        TRY(plan_input(plan, &plan->inputs[i], error));
    TRY(links_settle(plan, error));
    if (request->options.table && !plan->table_count &&
        !repeats_table(plan, request->options.table))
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
