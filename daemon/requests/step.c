/* STEP and MEASURE. A step's gradients are inspected last, when its rows are ready, and all of its
 * effect is had in one phase after that. */
#include "daemon/engine/buffers.h"
#include "daemon/engine/plans.h"
#include "daemon/engine/tickets.h"
#include "daemon/requests/requests.h"
#include "kernels/optimizers.h"
#include "protocol/base/memory.h"
#include "protocol/limits.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

struct step {
    struct job job;
    struct plan *plan;           /* of the features that have a gradient */
    struct plan_source *sources; /* these two: one for each of those */
    struct span *gradients;
    uint32_t feature_count;

    struct step_rule *rules; /* these four: one for each of the plan's tables */
    uint32_t *listed_at;     /* where the request lists it */
    float *largest;
    double *squared_norms;

    struct claim claim;
    uint64_t fence;
    uint64_t launched_ns;
};

/* ---- The request's parts ---- */

static embc_status add_feature(struct step *step, struct plan_source source,
                               const struct gradient_request *gradient) {
    struct job *job = &step->job;
    uint64_t bytes = (uint64_t)source.bag_count * source.table->layout.weight.width * sizeof(float);
    TRY(table_check_alive(source.table, &job->error));
    if (bytes && !gradient->values.buffer)
        return FAIL(&job->error, EMBC_INVALID, "the gradient must be given");
    TRY(buffers_span(job->connection, gradient->values, bytes, "the gradient",
                     &step->gradients[step->feature_count], &job->error));
    step->sources[step->feature_count++] = source;
    return EMBC_OK;
}

static embc_status add_ticket(struct step *step, const struct ticket_request *ticket,
                              const struct gradient_request *gradients) {
    struct job *job = &step->job;
    const struct plan *plan = handles_find(&job->connection->tickets, ticket->ticket);
    if (!plan)
        return FAIL(&job->error, EMBC_NOT_FOUND,
                    "this connection has no ticket %" PRIu64
                    ": a ticket ends with its step, on release and on restore",
                    ticket->ticket);
    if (plan->batch.feature_count != ticket->feature_count)
        return FAIL(&job->error, EMBC_INVALID,
                    "ticket %" PRIu64 " has %u features, but %u gradients were given",
                    ticket->ticket, plan->batch.feature_count, ticket->feature_count);
    for (uint32_t i = 0; i < ticket->feature_count; i++) {
        embc_status status = gradients[i].present
                                 ? add_feature(step, plan_feature(plan, i), &gradients[i])
                                 : EMBC_OK;
        if (status != EMBC_OK)
            return FAIL(&job->error, status, "feature %u: %s", i, job->error.message);
    }
    return EMBC_OK;
}

/* A step over one ticket, with a gradient for each feature, uses that ticket's plan. */
static embc_status find_plan(struct step *step) {
    struct job *job = &step->job;
    const struct step_request *request = &job->request.step;
    const struct gradient_request *gradients = request->gradients;
    struct plan *whole = NULL;
    step->sources = memory_new(request->gradient_count, sizeof *step->sources);
    step->gradients = memory_new(request->gradient_count, sizeof *step->gradients);
    if (!step->sources || !step->gradients)
        return FAIL_NO_MEMORY(&job->error, "the list of gradients");
    for (const struct ticket_request *ticket = request->tickets;
         ticket < request->tickets + request->ticket_count; gradients += ticket++->feature_count) {
        uint32_t before = step->feature_count;
        TRY(add_ticket(step, ticket, gradients));
        if (step->feature_count > before)
            whole = step->feature_count == ticket->feature_count && !before
                        ? handles_find(&job->connection->tickets, ticket->ticket)
                        : NULL;
    }
    if (whole) {
        step->plan = whole;
        whole->references++;
        return EMBC_OK;
    }
    uint64_t keys = 0;
    uint64_t bags = 0;
    for (uint32_t i = 0; i < step->feature_count; i++) {
        keys += step->sources[i].key_count;
        bags += step->sources[i].bag_count;
    }
    if (max_u64(keys, bags) > MAX_KEYS)
        return FAIL(&job->error, EMBC_LIMIT,
                    "this step has %" PRIu64 " keys or bags, and the limit is %d",
                    max_u64(keys, bags), MAX_KEYS);
    uint64_t began_ns = monotonic_ns();
    TRY(plan_make(&job->engine->planner, &job->served->account, step->sources, step->feature_count,
                  PLAN_TRANSPOSE, &step->plan, &job->error));
    count_stage(&job->served->model, STAGE_PLAN, began_ns);
    return EMBC_OK;
}

/* `listed` has, for each of the model's tables, its place among the request's from 1, or 0. */
static embc_status match_rules(struct step *step, uint32_t *listed) {
    struct job *job = &step->job;
    const struct model *model = &job->served->model;
    const struct step_request *request = &job->request.step;
    for (uint32_t i = 0; i < request->table_count; i++)
        if (model_table(model, request->tables[i].table))
            listed[model_position_of(model, request->tables[i].table)] = i + 1;
    for (uint32_t i = 0; i < step->plan->batch.table_count; i++) {
        const embc_table_info *table = &step->plan->tables[i].table->record.info;
        uint32_t place = listed[model_position_of(model, table->id)];
        if (!place)
            return FAIL(&job->error, EMBC_INVALID,
                        "table \"%s\" has a gradient, but no hyperparameters", table->name);
        step->listed_at[i] = place - 1;
        step->rules[i] =
            (struct step_rule){request->tables[place - 1].hyperparameters, table->step + 1};
    }
    return EMBC_OK;
}

static embc_status find_rules(struct step *step) {
    struct job *job = &step->job;
    uint32_t count = step->plan->batch.table_count;
    step->rules = memory_new(count, sizeof *step->rules);
    step->listed_at = memory_new(count, sizeof *step->listed_at);
    step->largest = memory_new(count, sizeof *step->largest);
    uint32_t *listed = memory_new(job->served->model.table_count, sizeof *listed);
    embc_status status = step->rules && step->listed_at && step->largest && listed
                             ? match_rules(step, listed)
                             : FAIL_NO_MEMORY(&job->error, "the list of tables");
    free(listed);
    return status;
}

static embc_status prepare(struct step *step) {
    TRY(find_plan(step));
    TRY(find_rules(step));
    return step->feature_count ? plan_attach(step->job.engine, step->plan, true, &step->job.error)
                               : EMBC_OK;
}

static void end_step(struct job *job) {
    struct step *step = (struct step *)job;
    claim_end(job->engine->tiering, &step->claim);
    plan_release(job->engine, step->plan);
    free(step->sources);
    free(step->gradients);
    free(step->rules);
    free(step->listed_at);
    free(step->largest);
    free(step->squared_norms);
    if (job->request.type == MESSAGE_MEASURE)
        free(job->reply.norms.items);
}

/* ---- Inspection ---- */

/* Judges by a bound on a row's summed gradient, so that the verdict needs no pass over the rows. */
static embc_status judge(const struct step *step, uint32_t index, embc_error *error) {
    const struct plan_table *part = &step->plan->tables[index];
    const embc_hyperparameters *h = &step->rules[index].hyperparameters;
    const char *name = part->table->record.info.name;
    if (!isfinite(step->largest[index]) || !isfinite(part->largest_weight))
        return FAIL(error, EMBC_NOT_FINITE, "table \"%s\": a %s is not finite; nothing was changed",
                    name, isfinite(step->largest[index]) ? "per-key weight" : "gradient");
    double scaled = step->largest[index] * fabs(h->grad_scale);
    double clamped = h->max_gradient > 0 ? fmin(scaled, h->max_gradient) : scaled;
    double bound = clamped * part->largest_weight * part->most_uses;
    if (bound > GRADIENT_LIMIT || bound * h->lr > 0x1p100)
        return FAIL(error, EMBC_NOT_FINITE,
                    "table \"%s\": a row's gradient may reach %g, so large that the row could "
                    "overflow; nothing was changed",
                    name, bound);
    return EMBC_OK;
}

/* ---- STEP ---- */

static embc_status await_update(struct job *job) {
    struct step *step = (struct step *)job;
    if (!await_fence(job, step->fence))
        return EMBC_OK;
    count_stage(&job->served->model, STAGE_UPDATE, step->launched_ns);
    return job_finish(job);
}

static void apply(struct step *step) {
    struct job *job = &step->job;
    struct backend *backend = job->engine->backend;
    struct served_model *served = job->served;
    struct plan *plan = step->plan;
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        step->rules[i].step = plan->tables[i].table->record.info.step + 1;
    if (plan->attached) {
        backend->ops->update(backend, &plan->batch, plan->placement.places, step->gradients,
                             step->rules, NULL);
        step->fence = backend->ops->fence(backend);
    }
    claim_note_step(job->engine->tiering, &step->claim);
    job->reply.handle = ++served->model.step_count;
    served->model.changes++;
    served->model.statistics.steps++;
    for (uint32_t i = 0; i < job->request.step.ticket_count; i++)
        ticket_end(job->connection, job->request.step.tickets[i].ticket);
}

static job_phase inspect;

static embc_status update(struct job *job) {
    struct step *step = (struct step *)job;
    if (!await_fence(job, step->fence))
        return EMBC_OK;
    for (uint32_t i = 0; i < step->plan->batch.table_count; i++)
        TRY(judge(step, i, &job->error));
    /* If the device took a while over the inspection, other jobs may have evicted rows meanwhile.
     */
    bool ready = step->fence == 0;
    if (!ready)
        TRY(await_claim(job, &step->claim, &ready));
    if (!ready)
        return job_next(job, inspect);
    apply(step);
    claim_end(job->engine->tiering, &step->claim);
    job_took_effect(job);
    return job_next(job, await_update);
}

static embc_status inspect(struct job *job) {
    struct step *step = (struct step *)job;
    struct backend *backend = job->engine->backend;
    bool ready;
    TRY(await_claim(job, &step->claim, &ready));
    if (!ready)
        return EMBC_OK;
    step->launched_ns = monotonic_ns();
    if (step->plan->attached) {
        backend->ops->inspect(backend, &step->plan->batch, step->gradients, step->largest, NULL);
        step->fence = backend->ops->fence(backend);
    }
    return job_next(job, update);
}

static embc_status start_step(struct job *job) {
    struct step *step = (struct step *)job;
    TRY(prepare(step));
    step->claim = claim_for(job, step->plan, CLAIM_CHANGE);
    return job_next(job, inspect);
}

const struct job_kind step_request = {"step", start_step, JOB_USES_BUFFERS | JOB_LETS_HINTS_BY,
                                      sizeof(struct step), end_step};

/* ---- MEASURE ---- */

static embc_status await_norms(struct job *job) {
    struct step *step = (struct step *)job;
    if (!await_fence(job, step->fence))
        return EMBC_OK;
    for (uint32_t i = 0; i < step->plan->batch.table_count; i++)
        job->reply.norms.items[step->listed_at[i]] =
            judge(step, i, NULL) == EMBC_OK ? step->squared_norms[i] : INFINITY;
    return job_finish(job);
}

static embc_status start_measure(struct job *job) {
    struct step *step = (struct step *)job;
    struct backend *backend = job->engine->backend;
    TRY(prepare(step));
    const struct batch *batch = &step->plan->batch;
    job->reply.norms.count = job->request.step.table_count;
    job->reply.norms.items = memory_new(job->reply.norms.count, sizeof(double));
    step->squared_norms = memory_new(batch->table_count, sizeof(double));
    if (!job->reply.norms.items || !step->squared_norms)
        return FAIL_NO_MEMORY(&job->error, "the list of tables");
    if (step->plan->attached) {
        backend->ops->inspect(backend, batch, step->gradients, step->largest, NULL);
        backend->ops->measure(backend, batch, step->gradients, step->rules, step->squared_norms,
                              NULL);
        step->fence = backend->ops->fence(backend);
    }
    return job_next(job, await_norms);
}

const struct job_kind measure_request = {"measure", start_measure, JOB_USES_BUFFERS,
                                         sizeof(struct step), end_step};
