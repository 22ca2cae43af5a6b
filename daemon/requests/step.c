/* STEP and MEASURE. A step's gradients are inspected last, when its rows are ready. After that it
 * cannot fail, and it has its model's gate to itself until all of its effect is had. */
#include "daemon/engine/buffers.h"
#include "daemon/engine/plans.h"
#include "daemon/engine/tickets.h"
#include "daemon/model/row_count.h"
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
    struct plan **tickets; /* the plans that those are from; it holds a reference to each */
    uint32_t ticket_count;
    bool whole; /* all features of those plans have a gradient */
    struct planning *planning;
    uint64_t plan_ns;

    struct step_rule *rules; /* these four: one for each of the plan's tables */
    uint32_t *listed_at;     /* where the request lists it */
    float *largest;
    double *squared_norms;

    struct claim claim;
    struct table *to_count; /* whose recount it waits for, or makes */
    uint32_t recounts;
    uint32_t progress;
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
    struct plan *plan = handles_find(&job->connection->tickets, ticket->ticket);
    if (!plan)
        return FAIL(&job->error, EMBC_NOT_FOUND,
                    "this connection has no ticket %" PRIu64
                    ": a ticket ends with its step, on release and on restore",
                    ticket->ticket);
    if (plan->batch.feature_count != ticket->feature_count)
        return FAIL(&job->error, EMBC_INVALID,
                    "ticket %" PRIu64 " has %u features, but %u gradients were given",
                    ticket->ticket, plan->batch.feature_count, ticket->feature_count);
    uint32_t before = step->feature_count;
    for (uint32_t i = 0; i < ticket->feature_count; i++) {
        embc_status status = gradients[i].present
                                 ? add_feature(step, plan_feature(plan, i), &gradients[i])
                                 : EMBC_OK;
        if (status != EMBC_OK)
            return FAIL(&job->error, status, "feature %u: %s", i, job->error.message);
    }
    if (step->feature_count > before) {
        step->whole &= step->feature_count - before == ticket->feature_count;
        step->tickets[step->ticket_count++] = plan;
        plan->references++;
    }
    return EMBC_OK;
}

static embc_status find_features(struct step *step) {
    struct job *job = &step->job;
    const struct step_request *request = &job->request.step;
    const struct gradient_request *gradients = request->gradients;
    step->sources = memory_new(request->gradient_count, sizeof *step->sources);
    step->gradients = memory_new(request->gradient_count, sizeof *step->gradients);
    step->tickets = memory_new(request->ticket_count, sizeof(struct plan *));
    if (!step->sources || !step->gradients || !step->tickets)
        return FAIL_NO_MEMORY(&job->error, "the list of gradients");
    step->whole = true;
    for (const struct ticket_request *ticket = request->tickets;
         ticket < request->tickets + request->ticket_count; gradients += ticket++->feature_count)
        TRY(add_ticket(step, ticket, gradients));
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
    return EMBC_OK;
}

/* Finds whether no two of its tickets have a table in common. */
static embc_status compare_tables(struct step *step, bool *disjoint) {
    const struct model *model = &step->job.served->model;
    bool *seen = memory_new(model->table_count, sizeof *seen);
    if (!seen)
        return FAIL_NO_MEMORY(&step->job.error, "the list of tables");
    *disjoint = true;
    for (struct plan **plan = step->tickets; plan < step->tickets + step->ticket_count; plan++) {
        for (uint32_t i = 0; i < (*plan)->batch.table_count; i++) {
            uint32_t at = model_position_of(model, (*plan)->tables[i].table->record.info.id);
            *disjoint &= !seen[at];
            seen[at] = true;
        }
    }
    free(seen);
    return EMBC_OK;
}

/* Tickets that have a gradient for each feature, and no table in common, need no new plan. */
static embc_status reuse_plans(struct step *step) {
    struct job *job = &step->job;
    if (!step->whole || !step->ticket_count)
        return EMBC_OK;
    if (step->ticket_count == 1) {
        step->plan = step->tickets[0];
        step->plan->references++;
        return EMBC_OK;
    }
    uint64_t began_ns = monotonic_ns();
    bool disjoint = false;
    TRY(compare_tables(step, &disjoint));
    if (!disjoint)
        return EMBC_OK;
    TRY(plan_join(job->engine->pool, step->tickets, step->ticket_count, &step->plan, &job->error));
    if (job->request.type == MESSAGE_STEP)
        TRY(tiering_pass_pins(job->engine->tiering, step->tickets, step->ticket_count, step->plan,
                              &job->error));
    count_stage(&job->served->model, STAGE_PLAN, monotonic_ns() - began_ns);
    return EMBC_OK;
}

/* It leaves `plan` NULL if its turn ends first. */
static embc_status make_plan(struct step *step) {
    struct job *job = &step->job;
    uint64_t began_ns = monotonic_ns();
    if (!step->planning)
        TRY(planning_begin(&job->engine->planner, &job->served->account, step->sources,
                           step->feature_count, PLAN_TRANSPOSE, &step->planning, &job->error));
    TRY(planning_advance(step->planning, &step->plan, &job->error));
    step->plan_ns += monotonic_ns() - began_ns;
    if (step->plan) {
        planning_end(step->planning);
        step->planning = NULL;
        count_stage(&job->served->model, STAGE_PLAN, step->plan_ns);
    }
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
        const struct table_info *table = &step->plan->tables[i].table->record.info;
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
    step->squared_norms = memory_new(count, sizeof *step->squared_norms);
    uint32_t *listed = memory_new(job->served->model.table_count, sizeof *listed);
    embc_status status =
        step->rules && step->listed_at && step->largest && step->squared_norms && listed
            ? match_rules(step, listed)
            : FAIL_NO_MEMORY(&job->error, "the list of tables");
    free(listed);
    return status;
}

static job_phase claim_rows, inspect_for_norms;

static embc_status plan_step(struct job *job) {
    struct step *step = (struct step *)job;
    TRY(job_wanted(job));
    if (!step->plan)
        TRY(make_plan(step));
    if (!step->plan)
        return job_yield(job, plan_step);
    TRY(plan_check_tables(step->plan, &job->error));
    TRY(find_rules(step));
    if (step->feature_count)
        TRY(plan_attach(job->engine, step->plan, true, &job->error));
    if (job->request.type == MESSAGE_MEASURE)
        return job_next(job, inspect_for_norms);
    step->claim = claim_for(job, step->plan, CLAIM_CHANGE);
    return job_next(job, claim_rows);
}

static embc_status start_step(struct job *job) {
    TRY(find_features((struct step *)job));
    TRY(reuse_plans((struct step *)job));
    return job_next(job, plan_step);
}

static void end_step(struct job *job) {
    struct step *step = (struct step *)job;
    claim_end(job->engine->tiering, &step->claim);
    planning_end(step->planning);
    plan_release(job->engine, step->plan);
    for (uint32_t i = 0; i < step->ticket_count; i++)
        plan_release(job->engine, step->tickets[i]);
    free(step->tickets);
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
    const struct hyperparameters *h = &step->rules[index].hyperparameters;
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

/* Says whether it has inspected the last slice. */
static bool inspect_slice(struct step *step) {
    struct backend *backend = step->job.engine->backend;
    if (step->plan->attached && !backend->ops->inspect(backend, &step->plan->batch, step->gradients,
                                                       step->largest, &step->progress))
        return false;
    step->progress = 0;
    return true;
}

static void set_fence(struct step *step) {
    struct backend *backend = step->job.engine->backend;
    step->fence = step->plan->attached ? backend->ops->fence(backend) : 0;
}

/* ---- STEP ---- */

static embc_status await_update(struct job *job) {
    struct step *step = (struct step *)job;
    if (!await_fence(job, step->fence))
        return EMBC_OK;
    count_stage(&job->served->model, STAGE_UPDATE, monotonic_ns() - step->launched_ns);
    return job_finish(job);
}

static embc_status stamp(struct job *job) {
    struct step *step = (struct step *)job;
    struct model *model = &job->served->model;
    if (!claim_note_step(job->engine->tiering, &step->claim))
        return job_yield(job, stamp);
    job->reply.handle = ++model->step_count;
    model->changes++;
    model->statistics.steps++;
    for (uint32_t i = 0; i < job->request.step.ticket_count; i++)
        ticket_end(job->connection, job->request.step.tickets[i].ticket);
    claim_end(job->engine->tiering, &step->claim);
    job_took_effect(job);
    return job_next(job, await_update);
}

static embc_status update(struct job *job) {
    struct step *step = (struct step *)job;
    struct backend *backend = job->engine->backend;
    struct plan *plan = step->plan;
    if (plan->attached && !backend->ops->update(backend, &plan->batch, plan->placement.places,
                                                step->gradients, step->rules, &step->progress))
        return job_go_on(job, update);
    set_fence(step);
    return job_go_on(job, stamp);
}

static embc_status await_verdict(struct job *job) {
    struct step *step = (struct step *)job;
    job->pressed = true;
    if (!await_fence(job, step->fence))
        return EMBC_OK;
    TRY(job_wanted(job));
    TRY(plan_check_tables(step->plan, &job->error));
    for (uint32_t i = 0; i < step->plan->batch.table_count; i++) {
        TRY(judge(step, i, &job->error));
        step->rules[i].step = step->plan->tables[i].table->record.info.step + 1;
    }
    return job_next(job, update);
}

static embc_status inspect(struct job *job) {
    struct step *step = (struct step *)job;
    if (!inspect_slice(step))
        return job_go_on(job, inspect);
    set_fence(step);
    return job_next(job, await_verdict);
}

static bool needs_recount(struct step *step, uint32_t index) {
    const struct table_record *record = &step->plan->tables[index].table->record;
    uint32_t keys = step->plan->batch.tables[index].row_count;
    uint32_t own[COUNTED_KINDS] = {0};
    /* Keys that were chosen to escape a recount's sample must not keep it going for ever. */
    if (step->recounts >= 2 * step->plan->batch.table_count ||
        !row_count_is_too_coarse(record, keys, own))
        return false;
    own[COUNTED_WAITING] = claim_count_waiting(step->job.engine->tiering, &step->claim, index);
    own[COUNTED_ROWS] = keys - own[COUNTED_WAITING];
    return row_count_is_too_coarse(record, keys, own);
}

static embc_status claim_again(struct job *job) {
    struct step *step = (struct step *)job;
    if (job->served->turn == job)
        served_end_turn(job->served);
    job->wants_turn = false;
    if (recount_holds(job, step->to_count))
        return recount_await(job);
    step->claim = claim_for(job, step->plan, CLAIM_CHANGE);
    return job_next(job, claim_rows);
}

/* Another job may be recounting the table already. */
static embc_status recount(struct job *job) {
    struct step *step = (struct step *)job;
    TRY(job_wanted(job));
    TRY(table_check_alive(step->to_count, &job->error));
    if (recount_holds(job, step->to_count))
        return job_next(job, claim_again);
    job->is_long = true;
    if (!served_take_turn(job))
        return served_await_turn(job);
    step->recounts++;
    return recount_table(job, step->to_count, retention_of(&step->to_count->record.info.spec),
                         claim_again);
}

static embc_status claim_rows(struct job *job) {
    struct step *step = (struct step *)job;
    bool ready;
    TRY(await_claim(job, &step->claim, &ready));
    if (!ready)
        return EMBC_OK;
    for (uint32_t i = 0; i < step->plan->batch.table_count; i++) {
        step->to_count = step->plan->tables[i].table;
        if (recount_holds(job, step->to_count) || needs_recount(step, i)) {
            claim_end(job->engine->tiering, &step->claim);
            return job_next(job, recount);
        }
    }
    step->launched_ns = monotonic_ns();
    return job_next(job, inspect);
}

const struct job_kind step_request = {"step", start_step,
                                      JOB_CHANGES | JOB_USES_BUFFERS | JOB_BESIDE_HINTS,
                                      sizeof(struct step), end_step};

/* ---- MEASURE ---- */

static embc_status await_norms(struct job *job) {
    struct step *step = (struct step *)job;
    job->pressed = true;
    if (!await_fence(job, step->fence))
        return EMBC_OK;
    job->reply.norms.count = job->request.step.table_count;
    job->reply.norms.items = memory_new(job->reply.norms.count, sizeof(double));
    if (!job->reply.norms.items)
        return FAIL_NO_MEMORY(&job->error, "the list of tables");
    for (uint32_t i = 0; i < step->plan->batch.table_count; i++)
        job->reply.norms.items[step->listed_at[i]] =
            judge(step, i, NULL) == EMBC_OK ? step->squared_norms[i] : INFINITY;
    return job_finish(job);
}

static embc_status measure(struct job *job) {
    struct step *step = (struct step *)job;
    struct backend *backend = job->engine->backend;
    if (step->plan->attached &&
        !backend->ops->measure(backend, &step->plan->batch, step->gradients, step->rules,
                               step->squared_norms, &step->progress))
        return job_go_on(job, measure);
    set_fence(step);
    return job_next(job, await_norms);
}

static embc_status inspect_for_norms(struct job *job) {
    return inspect_slice((struct step *)job) ? job_next(job, measure)
                                             : job_go_on(job, inspect_for_norms);
}

const struct job_kind measure_request = {"measure", start_step, JOB_USES_BUFFERS | JOB_BESIDE_HINTS,
                                         sizeof(struct step), end_step};
