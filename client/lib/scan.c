/* Scans. Two chunks take turns: the daemon fills one while the caller reads the other. */
#include "client/lib/client.h"
#include "client/lib/public_structs.h"
#include "client/lib/rows.h"

#include <stdlib.h>
#include <string.h>

struct scan_chunk {
    struct call *call; /* NULL if there is none */
    struct columns columns;
    const struct absent_key *absent;
};

struct embc_scan {
    embc_client *client;
    struct call opening;         /* its reply has the tables */
    bool *visited;               /* for each of those tables, whether it has been scanned */
    embc_table_info *infos;      /* those tables, for the caller */
    embc_table_details *details; /* likewise */
    const struct table_info *table;
    struct request request; /* for each chunk of it, without the arrays */
    enum column end;        /* of the columns that are wanted */
    bool finished;
    struct scan_chunk given;
    struct scan_chunk ahead;
};

static void chunk_drop(embc_scan *scan, struct scan_chunk *chunk) {
    if (chunk->call)
        call_abandon(scan->client, chunk->call);
    *chunk = (struct scan_chunk){0};
}

static embc_status send_chunk(embc_scan *scan, struct call *call, embc_error *error) {
    const struct table_spec *spec = &scan->table->spec;
    struct request request = scan->request;
    request.rows.table = scan->table->id;
    request.rows.scan = scan_handle(scan);
    bool has_absent = request.type == MESSAGE_SCAN_ENTRIES;
    size_t count = 0, row_bytes = has_absent * sizeof(struct absent_key);
    while (count < scan->end && column_name(spec, count))
        row_bytes += column_bytes(spec, count++);
    request.rows.count = (uint32_t)buffers_chunk_rows(scan->client, row_bytes);
    struct parcel parcels[COLUMN_COUNT + 1];
    for (enum column column = 0; column < count; column++)
        parcels[column] = (struct parcel){.bytes = request.rows.count * column_bytes(spec, column),
                                          .extent = column_extent(&request.rows, column),
                                          .is_output = true};
    parcels[count] = (struct parcel){.bytes = request.rows.count * sizeof(struct absent_key),
                                     .extent = &request.entries.absent,
                                     .is_output = true};
    TRY(buffers_place(scan->client, call, parcels, count + has_absent, &call->staging, error));
    scan->ahead.absent = parcels[count].staged;
    for (enum column column = 0; column < count; column++)
        scan->ahead.columns.arrays[column] = parcels[column].staged;
    return call_send(scan->client, call, &request, error);
}

static embc_status read_ahead(embc_scan *scan, embc_error *error) {
    if (!(scan->ahead.call = calloc(1, sizeof *scan->ahead.call)))
        return FAIL_NO_MEMORY(error, "a scan");
    embc_status status = send_chunk(scan, scan->ahead.call, error);
    if (status)
        chunk_drop(scan, &scan->ahead);
    return status;
}

static embc_status list_tables(embc_scan *scan, embc_error *error) {
    size_t count;
    const struct table_info *tables = scan_tables(scan, &count);
    scan->visited = calloc(count + 1, sizeof(bool));
    scan->infos = public_infos(tables, count);
    scan->details = public_details(tables, count);
    return scan->visited && scan->infos && scan->details ? EMBC_OK
                                                         : FAIL_NO_MEMORY(error, "a scan");
}

embc_status embc_scan_open(embc_client *client, const char *snapshot, embc_scan **opened,
                           embc_error *error) {
    *opened = NULL;
    if (!client)
        return FAIL(error, EMBC_INVALID, "the client is NULL");
    struct request request = {.type = MESSAGE_OPEN_SCAN};
    if (snapshot)
        TRY(name_copy("snapshot", snapshot, request.snapshot.name, error));
    embc_scan *scan = calloc(1, sizeof *scan);
    if (!scan)
        return FAIL_NO_MEMORY(error, "a scan");
    client_retain(client);
    scan->client = client;
    embc_status status = call_run(client, &scan->opening, &request, error);
    if (!status)
        status = list_tables(scan, error);
    if (status)
        embc_scan_close(scan);
    else
        *opened = scan;
    return status;
}

uint64_t embc_scan_step_count(const embc_scan *scan) {
    return scan->opening.reply.tables.step_count;
}

uint64_t scan_handle(const embc_scan *scan) {
    return scan->opening.reply.tables.scan;
}

const struct table_info *scan_tables(const embc_scan *scan, size_t *count) {
    *count = scan->opening.reply.tables.count;
    return scan->opening.reply.tables.items;
}

const embc_table_info *embc_scan_tables(const embc_scan *scan, size_t *count) {
    scan_tables(scan, count);
    return scan->infos;
}

const embc_table_details *embc_scan_details(const embc_scan *scan, size_t *count) {
    scan_tables(scan, count);
    return scan->details;
}

embc_status embc_scan_table(embc_scan *scan, const char *name, uint64_t since_step, bool state,
                            embc_error *error) {
    size_t count, i = 0;
    const struct table_info *tables = scan_tables(scan, &count);
    while (i < count && strcmp(tables[i].name, name) != 0)
        i++;
    if (i == count)
        return FAIL(error, EMBC_NOT_FOUND, "there is no table \"%s\" to scan", name);
    if (scan->visited[i])
        return FAIL(error, EMBC_INVALID, "this scan has already been at table \"%s\"", name);
    chunk_drop(scan, &scan->given);
    chunk_drop(scan, &scan->ahead);
    scan->visited[i] = true;
    scan->table = &tables[i];
    scan->request = (struct request){.type = MESSAGE_SCAN, .rows.since_step = since_step};
    scan->end = state ? COLUMN_COUNT : COLUMN_STATES;
    scan->finished = false;
    return EMBC_OK;
}

embc_status scan_entries(embc_scan *scan, const char *name, enum column end,
                         const struct entries_request *wanted, embc_error *error) {
    TRY(embc_scan_table(scan, name, 0, false, error));
    scan->request = (struct request){
        .type = wanted->waiting || wanted->changes ? MESSAGE_SCAN_ENTRIES : MESSAGE_SCAN,
        .entries = *wanted};
    scan->end = end;
    return EMBC_OK;
}

embc_status scan_next(embc_scan *scan, struct row_set *rows, embc_error *error) {
    *rows = (struct row_set){0};
    if (!scan->table)
        return FAIL(error, EMBC_INVALID, "call embc_scan_table() first");
    while (!rows->count && !rows->absent_count) {
        chunk_drop(scan, &scan->given);
        if (scan->finished)
            break;
        TRY(channel_check_interrupt(scan->client, error));
        if (!scan->ahead.call)
            TRY(read_ahead(scan, error));
        /* A failed chunk stays, so that a later call cannot skip its rows. */
        TRY(call_wait(scan->client, scan->ahead.call, error));
        scan->given = scan->ahead;
        scan->ahead = (struct scan_chunk){0};
        scan->finished = scan->given.call->reply.scanned.finished;
        if (!scan->finished) /* if this fails, the next call tries again and says why */
            read_ahead(scan, NULL);
        *rows = rows_of(&scan->given.columns, scan->given.call->reply.scanned.count);
        rows->absent_count = scan->given.call->reply.scanned.absent_count;
        rows->absent = scan->given.absent;
    }
    return EMBC_OK;
}

embc_status embc_scan_next(embc_scan *scan, embc_rows *rows, embc_error *error) {
    struct row_set set;
    embc_status status = scan_next(scan, &set, error);
    *rows =
        (embc_rows){set.count, set.keys, set.weight, {set.states[0], set.states[1]}, set.stamps};
    return status;
}

const void *embc_scan_array(const embc_scan *scan, const char *name) {
    for (enum column column = 0; scan->table && column < COLUMN_COUNT; column++) {
        const char *own = column_name(&scan->table->spec, column);
        if (own && strcmp(own, name) == 0)
            return scan->given.columns.arrays[column];
    }
    return NULL;
}

void embc_scan_close(embc_scan *scan) {
    if (!scan)
        return;
    chunk_drop(scan, &scan->given);
    chunk_drop(scan, &scan->ahead);
    if (scan->opening.answered && !scan->opening.reply.status)
        channel_post(scan->client, MESSAGE_CLOSE_SCAN, scan->opening.reply.tables.scan);
    call_end(scan->client, &scan->opening);
    client_release(scan->client);
    free(scan->visited);
    free(scan->infos);
    free(scan->details);
    free(scan);
}
