/* Steps, and measuring them. */
#include "client/lib/batch.h"
#include "client/lib/public_structs.h"
#include "protocol/limits.h"
#include "protocol/options.h"

#include <stdlib.h>

struct step_arguments {
    const embc_backward *backwards;
    size_t backward_count;
    const embc_update *updates;
    size_t update_count;
    const embc_update_with *updates_with; /* in place of `updates`, unless it is NULL */
};

static embc_update_with update_at(const struct step_arguments *arguments, size_t index) {
    return arguments->updates_with ? arguments->updates_with[index]
                                   : (embc_update_with){.update = arguments->updates[index]};
}

/* Which of the caller's updates a table takes. */
struct choice {
    uint32_t table;
    size_t update;
};

#define NO_UPDATE SIZE_MAX

struct embc_pending {
    embc_client *client;
    struct call call;
    struct request request;
    struct parcel *parcels;
    size_t parcel_count;
    struct choice *choices; /* in the order of request.step.tables, once that is made */
    size_t choice_count;
    size_t batch_count;
    embc_batch *batches[];
};

static embc_status check_backward(const embc_client *client, const embc_backward *backward,
                                  size_t index, embc_error *error) {
    embc_batch *batch = backward->batch;
    if (!batch || (!backward->gradients && batch->feature_count))
        return FAIL(error, EMBC_INVALID, "entry %zu needs a batch and its gradients", index);
    if (batch->client != client)
        return FAIL(error, EMBC_INVALID, "batch %zu belongs to another connection", index);
    TRY(embc_lookup_wait(batch, error));
    if (!batch->train)
        return FAIL(error, EMBC_INVALID, "batch %zu has no ticket: it was not looked up with train",
                    index);
    if (batch->stepped || batch->released)
        return FAIL(error, EMBC_NOT_FOUND, "the ticket of batch %zu has ended: %s", index,
                    batch->stepped ? "a step used it" : "it was released");
    return EMBC_OK;
}

static embc_status allocate_draft(embc_pending *pending, const struct step_arguments *arguments,
                                  embc_error *error) {
    size_t features = 0;
    for (size_t i = 0; i < arguments->backward_count; i++) {
        TRY(check_backward(pending->client, &arguments->backwards[i], i, error));
        features += arguments->backwards[i].batch->feature_count;
    }
    if (features > MAX_FEATURES)
        return FAIL(error, EMBC_LIMIT, "a step has %d features at most, but this one has %zu",
                    MAX_FEATURES, features);
    struct step_request *step = &pending->request.step;
    size_t most_tables = features + arguments->update_count + 1;
    step->tickets = calloc(arguments->backward_count + 1, sizeof *step->tickets);
    step->gradients = calloc(features + 1, sizeof *step->gradients);
    step->tables = calloc(most_tables, sizeof *step->tables);
    pending->parcels = calloc(features + 1, sizeof *pending->parcels);
    pending->choices = calloc(most_tables, sizeof *pending->choices);
    if (!step->tickets || !step->gradients || !step->tables || !pending->parcels ||
        !pending->choices)
        return FAIL_NO_MEMORY(error, "a step");
    return EMBC_OK;
}

static void draft_backward(embc_pending *pending, const embc_backward *backward) {
    struct step_request *step = &pending->request.step;
    embc_batch *batch = backward->batch;
    batch->references++;
    pending->batches[pending->batch_count++] = batch;
    step->tickets[step->ticket_count++] =
        (struct ticket_request){batch->ticket, (uint32_t)batch->feature_count};
    for (size_t i = 0; i < batch->feature_count; i++) {
        struct gradient_request *gradient = &step->gradients[step->gradient_count++];
        if (!backward->gradients[i])
            continue;
        gradient->present = true;
        pending->choices[pending->choice_count++] =
            (struct choice){batch->features[i].table->id, NO_UPDATE};
        pending->parcels[pending->parcel_count++] =
            (struct parcel){.array = backward->gradients[i],
                            .bytes = batch->features[i].output_bytes,
                            .extent = &gradient->values,
                            .device_allowed = true};
    }
}

static int compare_choices(const void *left, const void *right) {
    const struct choice *a = left, *b = right;
    if (a->table != b->table)
        return a->table < b->table ? -1 : 1;
    return (a->update > b->update) - (a->update < b->update);
}

static const char *name_of(const embc_pending *pending, uint32_t table) {
    for (size_t i = 0; i < pending->batch_count; i++)
        for (size_t j = 0; j < pending->batches[i]->feature_count; j++)
            if (pending->batches[i]->features[j].table->id == table)
                return pending->batches[i]->features[j].table->name;
    return "";
}

/* Sorted, a table's own update comes just before the features that need one. */
static embc_status draft_tables(embc_pending *pending, const struct step_arguments *arguments,
                                embc_error *error) {
    size_t fallback = NO_UPDATE;
    for (size_t i = 0; i < arguments->update_count; i++) {
        const embc_table *table = update_at(arguments, i).update.table;
        if (table && table->client != pending->client)
            return table_id(pending->client, table, &(uint32_t){0}, error);
        if (!table && fallback != NO_UPDATE)
            return FAIL(error, EMBC_INVALID, "two updates have no table");
        if (!table)
            fallback = i;
        else
            pending->choices[pending->choice_count++] = (struct choice){table->id, i};
    }
    qsort(pending->choices, pending->choice_count, sizeof *pending->choices, compare_choices);
    struct step_request *step = &pending->request.step;
    for (size_t i = 0; i < pending->choice_count; i++) {
        struct choice choice = pending->choices[i];
        if (step->table_count && step->tables[step->table_count - 1].table == choice.table) {
            if (choice.update == NO_UPDATE)
                continue;
            return FAIL(error, EMBC_INVALID, "table \"%s\" has two updates",
                        update_at(arguments, choice.update).update.table->name);
        }
        if (choice.update == NO_UPDATE && (choice.update = fallback) == NO_UPDATE)
            return FAIL(error, EMBC_INVALID, "table \"%s\" has a gradient but no hyperparameters",
                        name_of(pending, choice.table));
        pending->choices[step->table_count] = choice;
        embc_update_with given = update_at(arguments, choice.update);
        struct table_request *table = &step->tables[step->table_count++];
        *table =
            (struct table_request){choice.table, hyperparameters_of(&given.update.hyperparameters)};
        TRY(options_apply(&step_options, given.options, given.option_count, &table->hyperparameters,
                          error));
    }
    return EMBC_OK;
}

static embc_status send_step(embc_pending *pending, const struct step_arguments *arguments,
                             embc_error *error) {
    TRY(allocate_draft(pending, arguments, error));
    for (size_t i = 0; i < arguments->backward_count; i++)
        draft_backward(pending, &arguments->backwards[i]);
    TRY(draft_tables(pending, arguments, error));
    TRY(buffers_place(pending->client, &pending->call, pending->parcels, pending->parcel_count,
                      &pending->call.staging, error));
    return call_send(pending->client, &pending->call, &pending->request, error);
}

static void pending_free(embc_pending *pending) {
    call_end(pending->client, &pending->call);
    for (size_t i = 0; i < pending->batch_count; i++)
        batch_unreference(pending->batches[i]);
    free(pending->request.step.tickets);
    free(pending->request.step.gradients);
    free(pending->request.step.tables);
    free(pending->parcels);
    free(pending->choices);
    free(pending);
}

static embc_status begin(embc_client *client, enum message_type type,
                         const struct step_arguments *arguments, embc_pending **begun,
                         embc_error *error) {
    *begun = NULL;
    TRY(client_lock(client, error));
    client_unlock(client);
    if (arguments->backward_count > MAX_TICKETS || arguments->update_count > MAX_TABLES + 1)
        return FAIL(error, EMBC_LIMIT, "a step has %d batches and %d tables at most", MAX_TICKETS,
                    MAX_TABLES);
    embc_pending *pending =
        calloc(1, sizeof *pending + arguments->backward_count * sizeof *pending->batches);
    if (!pending)
        return FAIL_NO_MEMORY(error, "a step");
    pending->client = client;
    pending->request.type = type;
    embc_status status = send_step(pending, arguments, error);
    if (status)
        pending_free(pending);
    else
        *begun = pending;
    return status;
}

embc_status embc_step_begin(embc_client *client, const embc_backward *backwards,
                            size_t backward_count, const embc_update *updates, size_t update_count,
                            embc_pending **pending, embc_error *error) {
    struct step_arguments arguments = {backwards, backward_count, updates, update_count, NULL};
    return begin(client, MESSAGE_STEP, &arguments, pending, error);
}

embc_status embc_step_begin_with(embc_client *client, const embc_backward *backwards,
                                 size_t backward_count, const embc_update_with *updates,
                                 size_t update_count, embc_pending **pending, embc_error *error) {
    struct step_arguments arguments = {backwards, backward_count, NULL, update_count, updates};
    return begin(client, MESSAGE_STEP, &arguments, pending, error);
}

embc_status embc_step_wait(embc_pending *pending, uint64_t *step_count, embc_error *error) {
    embc_status status = call_wait(pending->client, &pending->call, error);
    for (size_t i = 0; !status && i < pending->batch_count; i++)
        pending->batches[i]->stepped = pending->call.reply.handle;
    if (!status && step_count)
        *step_count = pending->call.reply.handle;
    pending_free(pending);
    return status;
}

static embc_status step_once(embc_client *client, const struct step_arguments *arguments,
                             embc_error *error) {
    embc_pending *pending;
    TRY(begin(client, MESSAGE_STEP, arguments, &pending, error));
    return embc_step_wait(pending, NULL, error);
}

static embc_status step(embc_client *client, struct step_arguments arguments, embc_error *error) {
    embc_status status = step_once(client, &arguments, error);
    if (status == EMBC_LIMIT && buffers_shed(client))
        status = step_once(client, &arguments, error);
    return status;
}

embc_status embc_step(embc_client *client, const embc_backward *backwards, size_t backward_count,
                      const embc_update *updates, size_t update_count, embc_error *error) {
    return step(client,
                (struct step_arguments){backwards, backward_count, updates, update_count, NULL},
                error);
}

embc_status embc_step_with(embc_client *client, const embc_backward *backwards,
                           size_t backward_count, const embc_update_with *updates,
                           size_t update_count, embc_error *error) {
    return step(client,
                (struct step_arguments){backwards, backward_count, NULL, update_count, updates},
                error);
}

static embc_status measure_once(embc_client *client, const struct step_arguments *arguments,
                                double *squared_norms, embc_error *error) {
    embc_pending *pending;
    TRY(begin(client, MESSAGE_MEASURE, arguments, &pending, error));
    embc_status status = call_wait(client, &pending->call, error);
    const struct reply *reply = &pending->call.reply;
    if (!status && reply->norms.count != pending->request.step.table_count)
        status = FAIL(error, EMBC_PROTOCOL, "the daemon gave %u norms", reply->norms.count);
    for (size_t i = 0; i < arguments->update_count; i++)
        squared_norms[i] = 0;
    for (size_t i = 0; !status && i < reply->norms.count; i++)
        squared_norms[pending->choices[i].update] += reply->norms.items[i];
    pending_free(pending);
    return status;
}

embc_status embc_measure(embc_client *client, const embc_backward *backwards, size_t backward_count,
                         const embc_update *updates, size_t update_count, double *squared_norms,
                         embc_error *error) {
    struct step_arguments arguments = {backwards, backward_count, updates, update_count, NULL};
    embc_status status = measure_once(client, &arguments, squared_norms, error);
    if (status == EMBC_LIMIT && buffers_shed(client))
        status = measure_once(client, &arguments, squared_norms, error);
    return status;
}
