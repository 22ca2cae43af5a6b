/* LOOKUP and PREFETCH. */
#include "daemon/engine/buffers.h"
#include "daemon/engine/plans.h"
#include "daemon/engine/tickets.h"
#include "daemon/requests/requests.h"
#include "protocol/base/memory.h"
#include "protocol/limits.h"

#include <stdlib.h>

struct lookup {
    struct job job;
    struct plan_source *sources; /* these two: [feature_count] */
    struct span *outputs;
    struct plan *plan;
    struct claim claim;
    uint64_t fence;
    uint64_t launched_ns;
};

static embc_status resolve_feature(struct job *job, const struct feature_request *feature,
                                   struct plan_source *source, struct span *output) {
    const struct connection *connection = job->connection;
    embc_error *error = &job->error;
    uint64_t keys = feature->key_count;
    uint64_t bags = feature->bag_count;
    *source = (struct plan_source){.pooling = feature->pooling,
                                   .key_count = feature->key_count,
                                   .bag_count = feature->bag_count};
    TRY(model_need_table(&job->served->model, feature->table, &source->table, error));
    TRY(buffers_array(connection, feature->keys, keys * sizeof(uint64_t), "keys", &source->keys,
                      error));
    TRY(buffers_array(connection, feature->offsets, (bags + 1) * sizeof(int64_t), "offsets",
                      &source->offsets, error));
    TRY(buffers_array(connection, feature->weights, keys * sizeof(float), "weights",
                      &source->weights, error));
    if (job->request.type == MESSAGE_PREFETCH)
        return EMBC_OK;
    return buffers_span(connection, feature->output,
                        bags * source->table->layout.weight.width * sizeof(float), "the output",
                        output, error);
}

static embc_status resolve(struct lookup *lookup) {
    struct job *job = &lookup->job;
    const struct lookup_request *request = &job->request.lookup;
    lookup->sources = memory_new(request->feature_count, sizeof *lookup->sources);
    lookup->outputs = memory_new(request->feature_count, sizeof *lookup->outputs);
    if (!lookup->sources || !lookup->outputs)
        return FAIL_NO_MEMORY(&job->error, "the list of features");
    for (uint32_t i = 0; i < request->feature_count; i++) {
        embc_status status =
            resolve_feature(job, &request->features[i], &lookup->sources[i], &lookup->outputs[i]);
        if (status != EMBC_OK)
            return FAIL(&job->error, status, "feature %u: %s", i, job->error.message);
    }
    return EMBC_OK;
}

static embc_status make_plan(struct lookup *lookup, unsigned flags) {
    struct job *job = &lookup->job;
    return plan_make(&job->engine->planner, &job->served->account, lookup->sources,
                     job->request.lookup.feature_count, flags, &lookup->plan, &job->error);
}

/* ---- LOOKUP ---- */

static embc_status await_outputs(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    if (!await_fence(job, lookup->fence))
        return EMBC_OK;
    count_stage(&job->served->model, STAGE_LOOKUP, lookup->launched_ns);
    return job_finish(job);
}

static embc_status launch(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    struct backend *backend = job->engine->backend;
    struct plan *plan = lookup->plan;
    bool ready;
    TRY(await_claim(job, &lookup->claim, &ready));
    if (!ready)
        return EMBC_OK;
    lookup->launched_ns = monotonic_ns();
    if (plan->attached) {
        backend->ops->lookup(backend, &plan->batch, plan->placement.places, lookup->outputs, NULL);
        lookup->fence = backend->ops->fence(backend);
    }
    claim_end(job->engine->tiering, &lookup->claim);
    if (job->request.lookup.train)
        job->reply.handle = ticket_issue(job->connection, plan);
    job->served->model.statistics.lookups++;
    job_took_effect(job);
    return job_next(job, await_outputs);
}

static embc_status start_lookup(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    struct engine *engine = job->engine;
    const struct lookup_request *request = &job->request.lookup;
    uint64_t began_ns = monotonic_ns();
    if (request->train)
        TRY(handles_reserve(&job->connection->tickets, MAX_TICKETS, "tickets", &job->error));
    TRY(resolve(lookup));
    lookup->plan = prefetch_take(job->connection, lookup->sources, request->feature_count);
    job->served->model.statistics.plans_reused += lookup->plan != NULL;
    if (!lookup->plan)
        TRY(make_plan(lookup, request->train ? PLAN_TRANSPOSE : 0));
    if (request->feature_count)
        TRY(plan_attach(engine, lookup->plan, true, &job->error));
    if (request->train)
        tiering_reserve(engine->tiering, lookup->plan);
    count_stage(&job->served->model, STAGE_PLAN, began_ns);
    tiering_age_rows(engine->tiering, lookup->plan);
    lookup->claim = claim_for(job, lookup->plan, CLAIM_LOOKUP);
    return job_next(job, launch);
}

static void end_lookup(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    claim_end(job->engine->tiering, &lookup->claim);
    if (lookup->launched_ns)
        tiering_observe_lookup(job->engine->tiering, lookup->plan);
    plan_release(job->engine, lookup->plan);
    free(lookup->sources);
    free(lookup->outputs);
}

const struct job_kind lookup_request = {"lookup", start_lookup,
                                        JOB_USES_BUFFERS | JOB_LETS_HINTS_BY, sizeof(struct lookup),
                                        end_lookup};

/* ---- PREFETCH ---- */

/* It changes speed and nothing else, so it is no error if there is no memory for it. */
static embc_status start_prefetch(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    uint64_t began_ns = monotonic_ns();
    embc_status status = resolve(lookup);
    if (status == EMBC_OK)
        status = make_plan(lookup, PLAN_TRANSPOSE | PLAN_OPTIONAL);
    if (status != EMBC_OK && status != EMBC_LIMIT && status != EMBC_NO_MEMORY)
        return status;
    job->served->model.statistics.prefetches++;
    if (lookup->plan && job->request.lookup.feature_count) {
        plan_attach(job->engine, lookup->plan, false, &job->error);
        prefetch_add(job->connection, lookup->plan);
        lookup->plan = NULL;
    }
    count_stage(&job->served->model, STAGE_PLAN, began_ns);
    return job_finish(job);
}

const struct job_kind prefetch_request = {"prefetch", start_prefetch, JOB_USES_BUFFERS | JOB_HINT,
                                          sizeof(struct lookup), end_lookup};
