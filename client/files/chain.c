#include "client/files/chain.h"

#include "client/files/lists.h"
#include "client/lib/history.h"
#include "protocol/base/util.h"

#include <inttypes.h>

#define IMPORT_ALL "; import a full export with replace"

embc_status chain_open(struct chain *chain, embc_client *client, bool replaces, embc_error *error) {
    chain->replaces = replaces;
    return history_fetch(client, 0, NULL, &chain->model, error);
}

void chain_close(struct chain *chain) {
    reply_clear(&chain->model);
    free(chain->expected.items);
    free(chain->marks.items);
}

static const struct import_mark *own_mark(const struct chain *chain, uint64_t source,
                                          uint64_t table) {
    return chain->replaces ? NULL : import_marks_find(&chain->model.history.marks, source, table);
}

const struct import_mark *chain_mark(const struct chain *chain, uint64_t source, const char *name) {
    uint64_t table = name ? mark_table(name) : 0;
    const struct import_mark *mark = import_marks_find(&chain->marks, source, table);
    return mark ? mark : own_mark(chain, source, table);
}

static embc_status put_mark(struct import_marks *marks, struct import_mark mark,
                            embc_error *error) {
    struct import_mark *place = import_marks_find(marks, mark.source, mark.table);
    if (!place && !list_grow(&marks->items, marks->count, sizeof mark))
        return FAIL_NO_MEMORY(error, "an import");
    *(place ? place : &marks->items[marks->count++]) = mark;
    return EMBC_OK;
}

static embc_status rely_on(struct chain *chain, uint64_t source, const char *name,
                           embc_error *error) {
    const struct import_mark *mark = own_mark(chain, source, name ? mark_table(name) : 0);
    return mark ? put_mark(&chain->expected, *mark, error) : EMBC_OK;
}

/* ---- Deltas ---- */

/* A fork, or a model that was restored, can be in a delta's parent state without having imported
 * it. Once the import has taken a link of the source, the marks alone count. */
static bool is_own_state(const struct chain *chain, uint64_t source, struct position position) {
    const struct lineage *lineage = &chain->model.history.lineage;
    return !chain->replaces && !chain->model.history.moved && lineage->source == source &&
           same_position(lineage_position(lineage), position);
}

static bool stands_at(const struct chain *chain, const struct link *link, const char *table,
                      struct position position) {
    const struct import_mark *mark = chain_mark(chain, link->source, table);
    return mark && same_position(mark->position, position);
}

bool chain_has_rows(const struct chain *chain, const struct link *delta, const char *table) {
    const struct lineage *lineage = &chain->model.history.lineage;
    return own_mark(chain, delta->source, mark_table(table)) ||
           (!chain->replaces && lineage->source == delta->source);
}

static embc_status refuse_delta(const struct chain *chain, const struct manifest *manifest,
                                const char *table, embc_error *error) {
    const struct link *link = &manifest->link;
    const struct import_mark *mark = chain_mark(chain, link->source, table);
    if (!mark && table && chain_mark(chain, link->source, NULL))
        return FAIL(error, EMBC_CONFLICT,
                    "it is a delta of table \"%s\", and the model has no earlier export of that "
                    "table from its source" IMPORT_ALL,
                    table);
    if (!mark)
        return FAIL(error, EMBC_CONFLICT,
                    "it is a delta, and the model has imported nothing of its history; import its "
                    "parent first");
    bool related = mark->position.history == link->parent.history ||
                   mark->position.history == link->position.history;
    const char *cause = !related ? "it is of another history, or there is a gap"
                        : mark->position.sequence < link->parent.sequence
                            ? "there is a gap before it"
                        : mark->position.sequence > link->position.sequence
                            ? "it is an older link"
                            : "its parent is older than that, or of another history";
    return FAIL(error, EMBC_CONFLICT,
                "this delta does not continue from what the model last imported from its source: "
                "%s. The model has link %" PRIu64 ", and this leads from link %" PRIu64
                " to %" PRIu64 "; import the links between, or a full export with replace",
                cause, mark->position.sequence, link->parent.sequence, link->position.sequence);
}

embc_status chain_check_delta(struct chain *chain, const struct manifest *manifest,
                              const bool *wanted, bool scoped, bool *repeats, embc_error *error) {
    const struct link *link = &manifest->link;
    bool continued = false;
    *repeats = scoped || stands_at(chain, link, NULL, link->position);
    for (size_t i = 0; i < link->table_count; i++) {
        *repeats &= !wanted[i] || stands_at(chain, link, link->tables[i].info.name, link->position);
        continued |= wanted[i] && !link->tables[i].whole;
    }
    const bool *drops = wanted + link->table_count;
    for (size_t i = 0; i < link->dropped_count; i++)
        *repeats &= !drops[i];
    *repeats &= chain_mark(chain, link->source, NULL) != NULL;
    if (*repeats || (is_own_state(chain, link->source, link->parent) &&
                     !import_marks_find(&chain->marks, link->source, 0)))
        return EMBC_OK;
    if (!scoped && !stands_at(chain, link, NULL, link->parent))
        return refuse_delta(chain, manifest, NULL, error);
    for (size_t i = 0; scoped && i < link->dropped_count; i++)
        if (drops[i] && !stands_at(chain, link, link->dropped[i], link->parent))
            return refuse_delta(chain, manifest, link->dropped[i], error);
    for (size_t i = 0; i < link->table_count; i++) {
        const struct link_table *table = &link->tables[i];
        const char *name = table->info.name;
        const struct import_mark *mark = chain_mark(chain, link->source, name);
        if (!wanted[i] || (table->whole && (!scoped || !mark)))
            continue;
        if (!stands_at(chain, link, name, link->parent))
            return refuse_delta(chain, manifest, name, error);
        if (!table->whole && !(mark->flags & MARK_STAMPED) &&
            age_before((struct age){0}, table->info.expiry.rows))
            return FAIL(error, EMBC_CONFLICT,
                        "rows of table \"%s\" have expired, and the model has imported them "
                        "without their stamps" IMPORT_ALL,
                        name);
        TRY(rely_on(chain, link->source, name, error));
    }
    return scoped && continued ? EMBC_OK : rely_on(chain, link->source, NULL, error);
}

/* ---- Exports with `since` ---- */

/* A row that is written after an export has that export's step as its stamp, and one that is
 * trained has the next. Both are in use for `since`. */
static embc_status check_steps(const struct shard *shard, uint64_t last, embc_error *error) {
    const struct table_info *table = &shard->table;
    if (table->step < last)
        return FAIL(error, EMBC_CONFLICT,
                    "it is an older export: it has table \"%s\" at step %" PRIu64
                    ", and the model has step %" PRIu64,
                    table->name, table->step, last);
    if (table->step > last && shard->since_step > last + 1)
        return FAIL(error, EMBC_CONFLICT,
                    "there is a gap: it has the rows of table \"%s\" since step %" PRIu64
                    ", and the model has step %" PRIu64 "; import the exports between first",
                    table->name, shard->since_step, last);
    return EMBC_OK;
}

/* Gives the newest step that any source has brought, and whether one has brought all its rows. */
static bool survey(const struct import_marks *marks, uint64_t table, uint64_t *step, bool *based) {
    bool found = false;
    for (const struct import_mark *mark = marks->items; mark != marks->items + marks->count;
         mark++) {
        if (mark->table != table)
            continue;
        found = true;
        *step = max_u64(*step, mark->step);
        *based |= mark->source && !(mark->flags & MARK_PARTIAL);
    }
    return found;
}

embc_status chain_check_since(struct chain *chain, const struct link *link,
                              const struct shard *shard, const struct table_info *known, bool exact,
                              embc_error *error) {
    const char *name = shard->table.name;
    const struct import_mark *mark = link->source ? chain_mark(chain, link->source, name) : NULL;
    const struct import_mark *plain = chain_mark(chain, 0, name);
    if (mark && !lineage_includes(&link->lineage, mark->position))
        return FAIL(error, EMBC_CONFLICT, "%s than the export that the model last imported%s",
                    mark->position.history == link->position.history
                        ? "it is older"
                        : "it is older, or of another history,",
                    mark->position.history == link->position.history ? "" : IMPORT_ALL);
    if (mark) {
        TRY(rely_on(chain, link->source, name, error));
        bool overtaken = plain && plain->step > mark->step && plain->step <= shard->table.step;
        return check_steps(shard, overtaken ? plain->step : mark->step, error);
    }
    uint64_t step = 0;
    bool based = false, brought = survey(&chain->marks, mark_table(name), &step, &based);
    if (!brought && (!known || !known->rows))
        return EMBC_OK;
    bool marked = survey(&chain->model.history.marks, mark_table(name), &step, &based) || brought;
    if (link->source && based)
        return FAIL(error, EMBC_CONFLICT,
                    "it is of another history than the rows that table \"%s\" has" IMPORT_ALL,
                    name);
    return marked || exact ? check_steps(shard, marked ? step : known->step, error) : EMBC_OK;
}

/* ---- Marks ---- */

embc_status chain_advance(struct chain *chain, const struct link *link, const char *name,
                          uint64_t step, bool stamped, embc_error *error) {
    const struct import_mark *last = chain_mark(chain, link->source, name);
    const struct link_table *table = name ? link_find_table(link, name) : NULL;
    struct import_mark mark = {
        link->source, name ? mark_table(name) : 0,           link->position,
        step,         last ? last->flags & MARK_HAS_KEY : 0, last ? last->key : 0};
    if (table && !table->whole && last && !is_own_state(chain, link->source, link->parent))
        mark.flags = last->flags & (stamped ? ~0u : ~(uint32_t)MARK_STAMPED);
    else
        mark.flags |= (stamped ? MARK_STAMPED : 0) | (link->since_step ? MARK_PARTIAL : 0);
    if (!name && link->all_tables)
        mark.key = link->position.sequence;
    else if (!name && link->is_delta)
        mark.flags |= MARK_SCOPED;
    if (table && table->has_key) {
        mark.flags |= MARK_HAS_KEY;
        mark.key = table->key;
    }
    return put_mark(&chain->marks, mark, error);
}
