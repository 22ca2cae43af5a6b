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
    uint32_t resolved; /* the sources before this one hold a reference to their table */
    uint64_t digest;

    /* The prefetch that it may be for. It holds a reference to that one's plan. */
    uint64_t prefetch_number;
    struct plan *prefetched;
    struct plan_comparison comparison;

    struct planning *planning;
    struct plan *plan;
    uint64_t plan_ns;
    struct claim claim;
    uint32_t progress;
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
        lookup->sources[lookup->resolved++].table->references++;
    }
    lookup->digest = plan_digest(lookup->sources, request->feature_count);
    return EMBC_OK;
}

/* Leaves `plan` NULL if its turn ends first. */
static embc_status make_plan(struct lookup *lookup, unsigned flags) {
    struct job *job = &lookup->job;
    uint64_t began_ns = monotonic_ns();
    TRY(job_wanted(job));
    if (!lookup->planning)
        TRY(planning_begin(&job->engine->planner, &job->served->account, lookup->sources,
                           lookup->resolved, flags, &lookup->planning, &job->error));
    TRY(planning_advance(lookup->planning, &lookup->plan, &job->error));
    if (lookup->plan) {
        planning_end(lookup->planning);
        lookup->planning = NULL;
    }
    lookup->plan_ns += monotonic_ns() - began_ns;
    return EMBC_OK;
}

static void end_lookup(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    claim_end(job->engine->tiering, &lookup->claim);
    if (lookup->launched_ns)
        tiering_observe_lookup(job->engine->tiering, lookup->plan);
    planning_end(lookup->planning);
    plan_release(job->engine, lookup->plan);
    plan_release(job->engine, lookup->prefetched);
    for (uint32_t i = 0; i < lookup->resolved; i++)
        table_release(lookup->sources[i].table);
    free(lookup->sources);
    free(lookup->outputs);
}

/* ---- LOOKUP ---- */

static embc_status await_outputs(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    if (!await_fence(job, lookup->fence))
        return EMBC_OK;
    if (lookup->fence)
        count_stage(&job->served->model, STAGE_LOOKUP, monotonic_ns() - lookup->launched_ns);
    return job_finish(job);
}

static embc_status unpin(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    if (!tiering_release_in_turns(job->engine->tiering, lookup->plan, &lookup->progress))
        return job_yield(job, unpin);
    return job_next(job, await_outputs);
}

static embc_status gather(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    struct backend *backend = job->engine->backend;
    struct plan *plan = lookup->plan;
    TRY(job_wanted(job));
    if (plan->attached) {
        if (!backend->ops->lookup(backend, &plan->batch, plan->placement.places, lookup->outputs,
                                  &lookup->progress))
            return job_go_on(job, gather);
        lookup->fence = backend->ops->fence(backend);
    }
    if (!lookup->fence)
        count_stage(&job->served->model, STAGE_LOOKUP, monotonic_ns() - lookup->launched_ns);
    claim_end(job->engine->tiering, &lookup->claim);
    if (job->request.lookup.train)
        job->reply.handle = ticket_issue(job->connection, plan);
    job->served->model.statistics.lookups++;
    job_took_effect(job);
    lookup->progress = 0;
    return job_next(job, job->request.lookup.train ? await_outputs : unpin);
}

static embc_status claim_rows(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    bool ready;
    TRY(await_claim(job, &lookup->claim, &ready));
    if (!ready)
        return EMBC_OK;
    lookup->launched_ns = monotonic_ns();
    return job_next(job, gather);
}

static embc_status use_plan(struct lookup *lookup) {
    struct job *job = &lookup->job;
    uint64_t began_ns = monotonic_ns();
    if (lookup->resolved)
        TRY(plan_attach(job->engine, lookup->plan, true, &job->error));
    count_stage(&job->served->model, STAGE_PLAN, lookup->plan_ns + monotonic_ns() - began_ns);
    tiering_age_rows(job->engine->tiering, lookup->plan);
    lookup->claim = claim_for(job, lookup->plan, CLAIM_LOOKUP);
    return job_go_on(job, claim_rows);
}

static embc_status plan_lookup(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    TRY(make_plan(lookup, job->request.lookup.train ? PLAN_TRANSPOSE : 0));
    return lookup->plan ? use_plan(lookup) : job_yield(job, plan_lookup);
}

static job_phase seek_prefetch;

/* A thin plan cannot be compared or used. It is taken on trust, and its memory goes to the lookup's
 * own. */
static embc_status compare(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    struct plan *plan = lookup->prefetched;
    uint64_t began_ns = monotonic_ns();
    TRY(job_wanted(job));
    bool compared = !plan->keys || plan_compare(job->engine->pool, &lookup->comparison);
    lookup->plan_ns += monotonic_ns() - began_ns;
    if (!compared)
        return job_yield(job, compare);
    if (lookup->comparison.differs) {
        plan_release(job->engine, plan);
        lookup->prefetched = NULL;
        return job_next(job, seek_prefetch);
    }
    if (plan->keys)
        TRY(plan_make_placement(plan, &job->error));
    prefetch_use(job->connection, lookup->prefetch_number);
    lookup->prefetched = NULL;
    if (!plan->keys) {
        plan_release(job->engine, plan);
        return job_next(job, plan_lookup);
    }
    job->served->model.statistics.plans_reused++;
    lookup->plan = plan;
    return use_plan(lookup);
}

static embc_status seek_prefetch(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    struct connection *connection = job->connection;
    const struct prefetch *prefetch =
        prefetch_find(connection, lookup->digest, lookup->prefetch_number);
    if (prefetch) {
        lookup->prefetch_number = prefetch->number;
        lookup->prefetched = prefetch->plan;
        lookup->prefetched->references++;
        lookup->comparison =
            (struct plan_comparison){prefetch->plan, lookup->sources, .count = lookup->resolved};
        return job_next(job, compare);
    }
    if (connection->hint && connection->hint_digest == lookup->digest)
        return job_wait(job, "its prefetch to be planned");
    prefetch_none_used(connection);
    return job_next(job, plan_lookup);
}

static embc_status start_lookup(struct job *job) {
    if (job->request.lookup.train)
        TRY(handles_reserve(&job->connection->tickets, MAX_TICKETS, "tickets", &job->error));
    TRY(resolve((struct lookup *)job));
    return job_next(job, seek_prefetch);
}

const struct job_kind lookup_request = {"lookup", start_lookup,
                                        JOB_READS_ROWS | JOB_USES_BUFFERS | JOB_BESIDE_HINTS,
                                        sizeof(struct lookup), end_lookup};

/* ---- PREFETCH ---- */

static embc_status make_way(struct job *job) {
    return job_wait(job, "a request of its connection that is more pressing");
}

static embc_status finish_prefetch(struct job *job) {
    job->served->model.statistics.prefetches++;
    count_stage(&job->served->model, STAGE_PLAN, ((struct lookup *)job)->plan_ns);
    return job_finish(job);
}

/* A prefetch changes speed and nothing else, so it is no error if there is no memory for it. */
static embc_status forgive(struct job *job, embc_status status) {
    return status == EMBC_LIMIT || status == EMBC_NO_MEMORY ? finish_prefetch(job) : status;
}

static embc_status link_prefetch(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    if (connection_is_pressed(job->connection))
        return make_way(job);
    uint64_t began_ns = monotonic_ns();
    bool linked = prefetch_link(job->connection, lookup->prefetch_number);
    lookup->plan_ns += monotonic_ns() - began_ns;
    return linked ? finish_prefetch(job) : job_yield(job, link_prefetch);
}

static embc_status plan_prefetch(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    if (connection_is_pressed(job->connection))
        return make_way(job);
    if (lookup->plan_ns && !lookup->planning) /* it was shed between turns */
        return finish_prefetch(job);
    job->connection->hint_planning = NULL;
    embc_status status = make_plan(lookup, PLAN_TRANSPOSE | PLAN_OPTIONAL);
    if (status != EMBC_OK)
        return forgive(job, status);
    if (!lookup->plan) {
        job->connection->hint_planning = &lookup->planning;
        return job_yield(job, plan_prefetch);
    }
    const struct prefetch *prefetch = prefetch_add(job->connection, lookup->plan, lookup->digest);
    lookup->plan = NULL;
    if (!prefetch || !prefetch->forecast.number)
        return finish_prefetch(job);
    lookup->prefetch_number = prefetch->number;
    return job_go_on(job, link_prefetch);
}

static embc_status start_prefetch(struct job *job) {
    struct lookup *lookup = (struct lookup *)job;
    embc_status status = resolve(lookup);
    if (status != EMBC_OK)
        return forgive(job, status);
    job->connection->hint_digest = lookup->digest;
    return lookup->resolved ? job_next(job, plan_prefetch) : finish_prefetch(job);
}

const struct job_kind prefetch_request = {"prefetch", start_prefetch, JOB_USES_BUFFERS | JOB_HINT,
                                          sizeof(struct lookup), end_lookup};
