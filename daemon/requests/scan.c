/* Scans: the rows of one checkpoint or snapshot, streamed from the store on other threads. The
 * cache has no part in one once its checkpoint is taken. */
#include "daemon/engine/buffers.h"
#include "daemon/engine/scans.h"
#include "daemon/model/row_count.h"
#include "daemon/requests/old_clients.h"
#include "daemon/requests/requests.h"
#include "daemon/requests/row_arrays.h"
#include "protocol/base/memory.h"
#include "protocol/limits.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* A request comes back after skipping this many rows, even with none to give. */
enum { MOST_SKIPPED = 1 << 18 };

static embc_status charge(struct job *job, struct scan *scan, uint64_t bytes) {
    TRY(budget_take(&job->served->account, bytes, false, "this scan", &job->error));
    scan->charged_bytes += bytes;
    return EMBC_OK;
}

struct scanning {
    struct job job;
    struct scan *scan;
    const struct table_record *table;
    struct row_arrays arrays;
    struct absent_key *absent;
};

/* ---- OPEN_SCAN ---- */

static embc_status open_view(struct job *job) {
    struct scan *scan = ((struct scanning *)job)->scan;
    struct served_model *served = job->served;
    const char *snapshot = job->request.snapshot.name;
    struct catalog catalog = {0};
    struct store_view *view;
    if (snapshot[0])
        TRY(store_view_snapshot(served->model.store, snapshot, &catalog, &view, &job->error));
    else
        TRY(store_view_checkpoint(served->model.store, &view, &job->error));
    scan->view = view;
    const struct catalog *tables = snapshot[0] ? &catalog : &served->checkpoint.catalog;
    embc_status status = catalog_decode(tables->bytes, tables->size, &scan->record, &job->error);
    /* Groups are most of a catalog with expiry, and those of a plain table follow from its ttl. */
    for (uint32_t i = 0; i < scan->record.table_count; i++)
        if (is_plain(&scan->record.tables[i].info))
            row_count_free(&scan->record.tables[i]);
    if (status == EMBC_OK)
        status = lineage_of_catalog(tables, &scan->record, &scan->lineage, &job->error);
    free(catalog.bytes);
    return status;
}

static int compare_ages(const void *left, const void *right) {
    uint32_t a = ((const struct table_record *)left)->store_id;
    uint32_t b = ((const struct table_record *)right)->store_id;
    return (a > b) - (a < b);
}

static uint64_t scan_bytes(const struct scan *scan) {
    uint64_t bytes =
        view_memory_bound(scan->view) + scan->lineage.branch_count * sizeof(struct position);
    for (uint32_t i = 0; i < scan->record.table_count; i++) {
        struct age_groups *const *groups = scan->record.tables[i].groups;
        bytes += sizeof(struct table_record) + sizeof(struct linked_table);
        for (enum counted kind = 0; kind < COUNTED_KINDS; kind++)
            bytes += groups[kind] ? groups[kind]->capacity * sizeof(struct age_group) : 0;
    }
    return bytes;
}

static embc_status opened(struct job *job) {
    struct scan *scan = ((struct scanning *)job)->scan;
    const struct model_record *record = &scan->record;
    TRY(job->status);
    TRY(job_wanted(job));
    TRY(charge(job, scan, scan_bytes(scan)));
    struct table_info *items = job->reply.tables.items =
        memory_new(record->table_count, sizeof *items);
    if (!items)
        return FAIL_NO_MEMORY(&job->error, "the list of tables");
    if (record->table_count)
        qsort(record->tables, record->table_count, sizeof *record->tables, compare_ages);
    for (uint32_t i = 0; i < record->table_count; i++) {
        /* A backup without this table would pass for whole. */
        if (!client_can_describe(job, &record->tables[i].info))
            return check_client_can_copy(job, &record->tables[i].info);
        items[i] = described_for_client(job, &record->tables[i].info);
    }
    job->reply.tables.count = record->table_count;
    job->reply.tables.step_count = record->step_count;
    job->reply.tables.scan = ++job->engine->last_handle;
    handles_add(&job->connection->scans, job->reply.tables.scan, scan);
    scan->references++;
    return job_finish(job);
}

static embc_status start_view(struct job *job) {
    return job_offload(job, open_view, opened);
}

/* The scan of a snapshot takes a turn too, since each holds a whole catalog while it opens. */
static embc_status take_turn(struct job *job) {
    TRY(job_wanted(job));
    if (!served_take_turn(job))
        return served_await_turn(job);
    return job->request.snapshot.name[0] ? start_view(job) : checkpoint_take(job, start_view);
}

static embc_status start_opening(struct job *job) {
    TRY(handles_reserve(&job->connection->scans, MAX_SCANS, "scans", &job->error));
    struct scan *scan = scan_create(job->served);
    if (!scan)
        return FAIL_NO_MEMORY(&job->error, "a scan");
    ((struct scanning *)job)->scan = scan;
    if (!job->request.snapshot.name[0])
        memcpy(job->request.snapshot.name, job->served->snapshot, sizeof job->served->snapshot);
    return job_next(job, take_turn);
}

static void end_opening(struct job *job) {
    scan_release(((struct scanning *)job)->scan);
    free(job->reply.tables.items);
}

const struct job_kind open_scan_request = {"open scan", start_opening, JOB_AFTER_ALL | JOB_LONG,
                                           sizeof(struct scanning), end_opening};

/* ---- SCAN_ENTRIES, and SCAN, which is one with the further fields all zeros ---- */

/* The count is kept apart from the rows, so it shows any that the store has lost. With a long
 * ttl_steps it still has some that have expired; see row_count.h. */
static embc_status check_count(const struct table_info *table, uint64_t rows, embc_error *error) {
    if (rows == table->rows || (rows < table->rows && table->spec.ttl_steps > STAMP_GROUPS))
        return EMBC_OK;
    return FAIL(error, EMBC_CORRUPT,
                "table \"%s\" has %" PRIu64 " rows, but its files hold %" PRIu64
                "; embctl verify names any that is damaged",
                table->name, table->rows, rows);
}

static embc_status turn_to_table(struct scanning *scanning, const struct row_layout *layout) {
    struct scan *scan = scanning->scan;
    const struct entries_request *request = &scanning->job.request.entries;
    uint32_t store_id = scanning->table->store_id;
    embc_error *error = &scanning->job.error;
    TRY(request->changes ? view_seek_changes(scan->view, store_id, layout->row_bytes,
                                             request->after_sequence, error)
                         : view_seek(scan->view, store_id, error));
    scan->table = scanning->table;
    scan->finished = false;
    scan->has_all = !request->changes;
    scan->rows_seen = 0;
    return EMBC_OK;
}

/* Returns whether the request wants this entry with no row. */
static bool copy_absence(struct scanning *scanning, const struct stored_row *entry) {
    const struct entries_request *request = &scanning->job.request.entries;
    uint32_t count = request->waiting && entry->stamp >= request->rows.since_step
                         ? entry_waiting_count(&scanning->table->info.expiry, entry)
                         : 0;
    if (!count && !(request->changes && entry->absence.deletion > request->after_deletions))
        return false;
    scanning->absent[scanning->job.reply.scanned.absent_count++] =
        (struct absent_key){entry->key, count ? entry->stamp : 0, count};
    return true;
}

static embc_status copy_rows(struct job *job) {
    struct scanning *scanning = (struct scanning *)job;
    struct scan *scan = scanning->scan;
    const struct row_arrays *arrays = &scanning->arrays;
    const struct table_info *table = &scanning->table->info;
    struct row_layout layout = row_layout_of(table->name, &table->spec);
    if (scan->table != scanning->table)
        TRY(turn_to_table(scanning, &layout));
    uint32_t count = 0, most = job->request.rows.count;
    for (uint32_t skipped = 0; !scan->finished && count < most &&
                               job->reply.scanned.absent_count < most && skipped < MOST_SKIPPED;) {
        struct stored_row row;
        TRY(view_next(scan->view, &row, &job->error));
        scan->finished = !row.table;
        if (scan->finished && scan->has_all)
            TRY(check_count(table, scan->rows_seen, &job->error));
        if (row.table && !row.size && copy_absence(scanning, &row))
            continue;
        bool live = row.size && !has_expired(table, row.key, row.stamp);
        scan->rows_seen += live;
        if (!live || row.stamp < job->request.rows.since_step) {
            skipped++;
            continue;
        }
        if (row.size != layout.row_bytes)
            return FAIL(&job->error, EMBC_CORRUPT,
                        "table \"%s\": the stored row %" PRIu64 " has %u bytes, not %u",
                        table->name, row.key, row.size, layout.row_bytes);
        if (arrays->keys)
            arrays->keys[count] = row.key;
        if (arrays->stamps)
            arrays->stamps[count] = row.stamp;
        row_arrays_fill(arrays, count++, &layout, row.bytes);
    }
    job->reply.scanned.count = count;
    job->reply.scanned.finished = scan->finished;
    return EMBC_OK;
}

static embc_status read_view(struct job *job) {
    struct store_view *view = ((struct scanning *)job)->scan->view;
    view_lock(view);
    embc_status status = copy_rows(job);
    view_unlock(view);
    return status;
}

static embc_status scanned(struct job *job) {
    ((struct scanning *)job)->scan->failed = job->status != EMBC_OK;
    return job_conclude(job);
}

static embc_status find_table(struct job *job, const struct scan *scan,
                              const struct table_record **table) {
    for (uint32_t i = 0; i < scan->record.table_count; i++)
        if ((*table = &scan->record.tables[i])->info.id == job->request.rows.table)
            return EMBC_OK;
    return FAIL(&job->error, EMBC_NOT_FOUND, "this scan has no table %u", job->request.rows.table);
}

static embc_status start_scanning(struct job *job) {
    struct scanning *scanning = (struct scanning *)job;
    const struct rows_request *request = &job->request.rows;
    struct scan *scan;
    TRY(scan_find(job, request->scan, &scan));
    if (scan->failed)
        return FAIL(&job->error, EMBC_INVALID, "this scan has failed, and cannot go on");
    TRY(find_table(job, scan, &scanning->table));
    TRY(check_client_can_copy(job, &scanning->table->info));
    TRY(row_arrays_resolve(job, &scanning->table->info, &scanning->arrays));
    TRY(buffers_array(job->connection, job->request.entries.absent,
                      request->count * sizeof *scanning->absent, "absent keys", &scanning->absent,
                      &job->error));
    scanning->scan = scan;
    scan->references++;
    return job_offload(job, read_view, scanned);
}

static void end_scanning(struct job *job) {
    scan_release(((struct scanning *)job)->scan);
}

const struct job_kind scan_request = {"scan", start_scanning, JOB_USES_BUFFERS | JOB_LONG,
                                      sizeof(struct scanning), end_scanning};

/* ---- GROUPS ---- */

static embc_status list_groups(struct job *job) {
    struct scan *scan;
    const struct table_record *table;
    struct group_starts *starts = &job->reply.groups;
    TRY(scan_find(job, job->request.rows.scan, &scan));
    TRY(find_table(job, scan, &table));
    for (enum counted kind = 0; kind < COUNTED_KINDS && table->groups[kind]; kind++) {
        const struct age_groups *groups = table->groups[kind];
        if (!(starts->ages[kind] = memory_new(groups->count, sizeof(struct age))))
            return FAIL_NO_MEMORY(&job->error, "a table's groups");
        for (; starts->counts[kind] < groups->count; starts->counts[kind]++)
            starts->ages[kind][starts->counts[kind]] = groups->items[starts->counts[kind]].start;
    }
    return job_finish(job);
}

static void end_listing(struct job *job) {
    group_starts_free(&job->reply.groups);
}

const struct job_kind groups_request = {.name = "groups", .start = list_groups, .end = end_listing};

/* ---- CLOSE_SCAN ---- */

/* As with a ticket, one that has ended already is no error. */
static embc_status close_scan(struct job *job) {
    scan_release(handles_remove(&job->connection->scans, job->request.handle));
    return job_finish(job);
}

const struct job_kind close_scan_request = {
    .name = "close scan", .start = close_scan, .flags = JOB_GIVES_BACK};
