/* The dispatch table. A new request needs its message in protocol/, a job_kind in a file of this
 * folder, and a line here. */
#include "daemon/requests/dispatch.h"

#include "daemon/engine/commit.h"
#include "daemon/engine/connection.h"
#include "daemon/requests/requests.h"

static const struct job_kind *const request_kinds[] = {
    [MESSAGE_HELLO] = &hello_request,
    [MESSAGE_CREATE_BUFFER] = &create_buffer_request,
    [MESSAGE_DESTROY_BUFFER] = &destroy_buffer_request,
    [MESSAGE_DECLARE_TABLE] = &declare_table_request,
    [MESSAGE_DESCRIBE] = &describe_request,
    [MESSAGE_DROP_TABLE] = &drop_table_request,
    [MESSAGE_LOOKUP] = &lookup_request,
    [MESSAGE_PREFETCH] = &prefetch_request,
    [MESSAGE_STEP] = &step_request,
    [MESSAGE_MEASURE] = &measure_request,
    [MESSAGE_RELEASE] = &release_request,
    [MESSAGE_READ] = &read_request,
    [MESSAGE_WRITE] = &write_request,
    [MESSAGE_OPEN_SCAN] = &open_scan_request,
    [MESSAGE_SCAN] = &scan_request,
    [MESSAGE_CLOSE_SCAN] = &close_scan_request,
    [MESSAGE_STATS] = &stats_request,
    [MESSAGE_COMMIT] = &commit_job,
    [MESSAGE_SNAPSHOT] = &commit_job,
    [MESSAGE_RESTORE] = &restore_request,
    [MESSAGE_LIST_SNAPSHOTS] = &list_snapshots_request,
    [MESSAGE_DELETE_SNAPSHOT] = &delete_snapshot_request,
    [MESSAGE_LIST_MODELS] = &list_models_request,
    [MESSAGE_DROP_MODEL] = &drop_model_request,
    [MESSAGE_VERIFY] = &verify_request,
    [MESSAGE_ADVISE] = &advise_request,
    [MESSAGE_ADVANCE] = &advance_request,
    [MESSAGE_LIST_CLIENTS] = &list_clients_request,
    [MESSAGE_END_CLIENT] = &end_client_request,
    [MESSAGE_CREATE_MODEL] = &create_model_request,
    [MESSAGE_USAGE] = &usage_request,
    [MESSAGE_FORK] = &fork_request,
    [MESSAGE_DELETE] = &delete_request,
    [MESSAGE_ALTER] = &alter_request,
    [MESSAGE_COMPACT] = &compact_request,
    [MESSAGE_HISTORY] = &history_request,
    [MESSAGE_SCAN_ENTRIES] = &scan_request,
    [MESSAGE_GROUPS] = &groups_request,
    [MESSAGE_STAGE_ABSENT] = &stage_rows_request,
    [MESSAGE_OPEN_STAGE] = &open_stage_request,
    [MESSAGE_STAGE_TABLE] = &stage_table_request,
    [MESSAGE_STAGE_ROWS] = &stage_rows_request,
    [MESSAGE_SWITCH] = &switch_request,
    [MESSAGE_CLOSE_STAGE] = &close_stage_request,
    [MESSAGE_HOLD] = &hold_request,
};

void request_dispatch(struct connection *connection, struct request *request) {
    connection_submit(connection, request_kinds[request->type], request);
}
