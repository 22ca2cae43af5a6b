#include "daemon/engine/stages.h"

#include "daemon/engine/state.h"

#include <inttypes.h>

/* A batch is a 32nd of server.request_memory within these bounds, and the filter a 16th of that. */
#define SMALLEST_BATCH_BYTES (256 * KIB)
#define LARGEST_BATCH_BYTES (32 * MIB)

static embc_status close_rows(struct job *job) {
    struct import_stage *stage = (struct import_stage *)job;
    stage_close(stage->rows);
    staged_tables_free(&stage->tables);
    return EMBC_OK;
}

static embc_status start_closing(struct job *job) {
    job->served->store_users--;
    budget_give(&job->served->account, ((struct import_stage *)job)->charged_bytes);
    return job_offload(job, close_rows, job_conclude);
}

embc_status import_stage_charge(struct import_stage *stage, uint64_t bytes, embc_error *error) {
    TRY(budget_take(&stage->served->account, bytes, false, "this import", error));
    stage->charged_bytes += bytes;
    return EMBC_OK;
}

embc_status import_stage_create(struct served_model *served, struct import_stage **created,
                                embc_error *error) {
    static const struct job_kind closer = {
        .name = "end of an import", .start = start_closing, .size = sizeof(struct import_stage)};
    struct import_stage *stage = *created =
        (struct import_stage *)job_create(served->engine, &closer);
    if (!stage)
        return FAIL_NO_MEMORY(error, "an import");
    stage->served = served;
    stage->references = 1;
    served->store_users++;
    uint64_t batch_bytes =
        round_up(min_u64(max_u64(served->engine->budget.limit / 32, SMALLEST_BATCH_BYTES),
                         LARGEST_BATCH_BYTES),
                 KIB);
    TRY(import_stage_charge(stage, stage_memory_bound(batch_bytes) + batch_bytes / 16, error));
    TRY(staged_tables_init(&stage->tables, &served->model, (uint32_t)(batch_bytes / 16), error));
    return stage_open(served->model.store, batch_bytes, stage->tables.sequence, &stage->rows,
                      error);
}

embc_status import_stage_find(struct job *job, uint64_t handle, struct import_stage **found) {
    struct import_stage *stage = handles_find(&job->connection->stages, handle);
    if (!stage)
        return FAIL(&job->error, EMBC_NOT_FOUND,
                    "this connection has no stage %" PRIu64
                    ": it was switched in, closed, or ended by a restore",
                    handle);
    if (stage->failed)
        return FAIL(&job->error, EMBC_INVALID, "this import has failed, and cannot go on");
    stage->references++;
    *found = stage;
    return EMBC_OK;
}

void import_stage_release(struct import_stage *stage) {
    if (stage && --stage->references == 0)
        job_begin(&stage->closer, stage->served);
}
