/* The keys with no row that an import stages: those that are deleted, and those that wait. */
#include "client/files/import.h"
#include "client/files/key_file.h"
#include "client/lib/client.h"
#include "protocol/base/util.h"

#include <stdlib.h>

static embc_status stage_absent(struct import *import, uint32_t table,
                                const struct absent_key *keys, size_t count, embc_error *error) {
    embc_client *client = import->request.client;
    struct request request = {
        .type = MESSAGE_STAGE_ABSENT,
        .rows = {.table = table, .count = (uint32_t)count, .scan = import->stage}};
    struct parcel parcel = {keys, count * sizeof *keys, .extent = &request.entries.absent};
    struct call call = {0};
    if (!count)
        return EMBC_OK;
    embc_status status = buffers_place(client, &call, &parcel, 1, &call.staging, error);
    if (!status)
        status = call_run(client, &call, &request, error);
    call_end(client, &call);
    return status;
}

/* A count is optimizer state. Where it is not wanted, or has expired, it may still hide a deletion.
 */
static embc_status stage_keys(struct import *import, const struct planned_file *file,
                              struct absent_key *keys, size_t count, embc_error *error) {
    const struct shard_expiry *shards = &import->plan.tables[file->table].shards;
    const struct link *link = &file->input->manifest.link;
    uint64_t *plain = import->chunk;
    for (size_t i = 0; i < count; i++)
        plain[i] = keys[i].key;
    TRY(import_choose(import, file, &(struct row_set){.count = count, .keys = plain}, error));
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        bool alive = file->exact;
        if (alive && shards->count)
            TRY(shard_expiry_admits(shards, link->source, keys[i].key, keys[i].stamp, true, &alive,
                                    error));
        if (import->kept[i] && (alive || link->is_delta))
            keys[kept++] = alive ? keys[i] : (struct absent_key){.key = keys[i].key};
    }
    return stage_absent(import, file->table, keys, kept, error);
}

embc_status import_key_file(struct import *import, const struct planned_file *file,
                            embc_error *error) {
    size_t most = import->chunk_bytes / sizeof(struct absent_key), total = file->entry->rows;
    struct absent_key *keys = malloc(MOST_FILE_KEYS * sizeof *keys);
    embc_status status = keys ? key_file_read(file->input->path, file->entry, keys, error)
                              : FAIL_NO_MEMORY(error, "keys");
    for (size_t first = 0; !status && import->stage && first < total; first += most)
        status = stage_keys(import, file, keys + first, min_u64(most, total - first), error);
    free(keys);
    return status;
}

static embc_status stage_expired_of(struct import *import, embc_scan *scan, uint32_t number,
                                    embc_error *error) {
    const struct planned_table *table = &import->plan.tables[number];
    struct absent_key *ended = import->chunk;
    size_t count = 0, most = import->chunk_bytes / sizeof *ended;
    struct row_set rows;
    TRY(scan_entries(scan, table->info.name, COLUMN_WEIGHT,
                     &(struct entries_request){.waiting = true}, error));
    do {
        TRY(scan_next(scan, &rows, error));
        for (size_t i = 0; i < rows.count + rows.absent_count; i++) {
            bool waits = i >= rows.count;
            struct absent_key key = waits ? rows.absent[i - rows.count]
                                          : (struct absent_key){rows.keys[i], rows.stamps[i], 0};
            if (shard_expiry_ends(&table->shards, key.key, key.stamp, waits))
                ended[count++] = (struct absent_key){.key = key.key};
            if (count == most) {
                TRY(stage_absent(import, number, ended, count, error));
                count = 0;
            }
        }
    } while (rows.count || rows.absent_count);
    return stage_absent(import, number, ended, count, error);
}

embc_status import_expired_keys(struct import *import, embc_error *error) {
    const struct import_plan *plan = &import->plan;
    embc_scan *scan = NULL;
    embc_status status = EMBC_OK;
    for (uint32_t i = 0; !status && i < plan->table_count; i++) {
        if (!plan->tables[i].shards.count || plan->tables[i].action == TABLE_REPLACE ||
            !import_plan_known(plan, plan->tables[i].info.name))
            continue;
        if (!scan)
            status = embc_scan_open(import->request.client, NULL, &scan, error);
        if (!status)
            status = stage_expired_of(import, scan, i, error);
    }
    embc_scan_close(scan);
    return status;
}
