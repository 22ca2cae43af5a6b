#include "storage/reclaimer.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/io/recycler.h"
#include "storage/store.h"

#include <stdlib.h>

/* With nothing to do, it looks again after a change, but for expiry only this much later. While
 * space is short it also looks by the clock, since other programs may have made room for a step. */
#define EXPIRY_PAUSE_NS UINT64_C(200000000)
#define SHORT_PAUSE_NS UINT64_C(1000000000)

/* ---- When ---- */

/* A captured checkpoint holds files that the reclaimer cannot see or shrink. */
static bool is_barred(const struct store *store) {
    return store->salvage || store->is_private || store->checkpoint.captured || store->finishing;
}

bool reclaimer_delays_capture(const struct store *store) {
    return batch_writer_may_capture(store) && !is_barred(store) &&
           store->reclaim.idle_checkpoint != store->checkpoint.number &&
           space_wants_level0_empty(store);
}

static bool wants_level0_empty(const struct store *store) {
    return reclaimer_delays_capture(store) || compactor_lacks_room(store);
}

static bool may_have_expired(const struct store *store) {
    uint64_t bytes = level_bytes(&store->levels, 0, LEVEL_COUNT);
    return store->space.holders.mostly_expired ||
           (store->watermarks.count && dwarfs_live_rows(bytes, store->space.live_bytes));
}

bool reclaimer_is_due(const struct store *store, uint64_t *until_ns) {
    const struct reclaim_state *state = &store->reclaim;
    if (is_barred(store))
        return false;
    if (state->busy || state->passes_wanted > state->passes_done || reclaimer_delays_capture(store))
        return true;
    enum space_pressure pressure = space_pressure(store);
    bool changed = state->idle_changes != store->space.changes;
    uint64_t due_ns = state->idle_ns;
    if (pressure != SPACE_AMPLE || compactor_lacks_room(store))
        due_ns += changed || pressure > state->idle_pressure ? 0 : SHORT_PAUSE_NS;
    else if (changed && may_have_expired(store))
        due_ns += EXPIRY_PAUSE_NS;
    else
        return false;
    due_ns = max_u64(due_ns, state->retry.retry_ns);
    if (due_ns > monotonic_ns())
        *until_ns = min_u64(*until_ns, due_ns);
    return due_ns <= monotonic_ns();
}

bool reclaimer_is_spent(const struct store *store) {
    const struct reclaim_state *state = &store->reclaim;
    if (is_barred(store) || (state->retry.error.status != EMBC_OK && !state->running))
        return true;
    return !state->busy && !state->claimed_bytes && state->idle_changes == store->space.changes &&
           state->idle_pressure == SPACE_EXHAUSTED;
}

uint64_t reclaimer_start_pass(struct store *store) {
    storage_announce(store->storage);
    return ++store->reclaim.passes_wanted;
}

bool reclaimer_await_pass(struct store *store, uint64_t pass, uint64_t until_ns) {
    while (store->reclaim.passes_done < pass && !store->salvage && monotonic_ns() < until_ns)
        storage_wait(store->storage, until_ns);
    return store->reclaim.passes_done >= pass;
}

void reclaimer_await_step(struct store *store) {
    for (uint64_t steps = store->reclaim.steps;
         store->reclaim.running && store->reclaim.steps == steps;)
        storage_wait(store->storage, UINT64_MAX);
}

/* ---- Subjects ---- */

struct opened_holder {
    struct commit_manifest manifest;
    struct database *database;
};

static void close_holder(struct opened_holder *opened) {
    database_close(opened->database);
    commit_manifest_free(&opened->manifest);
}

/* Close it even after a failure. */
static embc_status open_holder(struct store *store, const struct holder *holder,
                               struct opened_holder *opened, embc_error *error) {
    *opened = (struct opened_holder){0};
    TRY(holder->is_view
            ? views_read_holder(store, holder->serial, &opened->manifest, error)
            : commits_read_holder(store->commits, holder->serial, &opened->manifest, error));
    return database_open(store->registry, &opened->manifest.files, NULL, &opened->database, error);
}

static void forget_survey(struct reclaim_subject *subject) {
    free(subject->survey.ranges);
    free(subject->survey.files);
    subject->survey = (struct survey){0};
}

void reclaimer_free(struct reclaim_state *state) {
    for (size_t i = 0; i < state->subject_count; i++)
        forget_survey(&state->subjects[i]);
    free(state->subjects);
}

/* A holder that does not open, as when it is damaged, has an empty survey and is left alone. */
static void survey_holder(struct store *store, struct reclaim_subject *subject) {
    struct opened_holder opened;
    embc_error error;
    if (open_holder(store, &subject->holder, &opened, &error) == EMBC_OK &&
        database_survey(opened.database, &opened.manifest.watermarks, &subject->survey, &error) ==
            EMBC_OK)
        holders_set_debt(&store->holders, subject->holder.serial,
                         debt_of(&subject->survey.levels, 0, subject->holder.live_bytes));
    else
        forget_survey(subject);
    close_holder(&opened);
}

/* A holder that has been shrunk has a new serial, but the same `origin`, and its pass goes on. */
static void carry_over(struct reclaim_state *state, struct reclaim_subject *subject) {
    for (size_t i = 0; i < state->subject_count; i++) {
        struct reclaim_subject *old = &state->subjects[i];
        if (old->holder.origin == subject->holder.origin)
            subject->pass = old->pass;
        /* A survey that goes round a file is good only until that is to be tried again. */
        if (i && old->holder.serial == subject->holder.serial &&
            !old->survey.levels.unreadable_file) {
            subject->survey = old->survey;
            old->survey = (struct survey){0};
        }
    }
}

static embc_status survey_all(struct store *store, const struct holder *working,
                              const struct watermarks *watermarks, bool is_short,
                              embc_error *error) {
    struct reclaim_state *state = &store->reclaim;
    size_t count;
    struct holder *holders = holders_list(&store->holders, &count);
    struct reclaim_subject *subjects = holders ? memory_new(1 + count, sizeof *subjects) : NULL;
    for (size_t i = 0; subjects && i <= count; i++) {
        struct reclaim_subject *subject = &subjects[i];
        subject->holder = i ? holders[i - 1] : *working;
        carry_over(state, subject);
        bool matters = is_short || subject->pass.active || may_be_mostly_expired(&subject->holder);
        if (i && matters && !subject->survey.files)
            survey_holder(store, subject);
    }
    free(holders);
    if (!subjects)
        return FAIL_NO_MEMORY(error, "a compaction");
    reclaimer_free(state);
    state->subjects = subjects;
    state->subject_count = 1 + count;
    return database_survey(store->database, watermarks, &subjects->survey, error);
}

/* ---- A step ---- */

static embc_status shrink_opened(struct store *store, const struct reclaim_step *step,
                                 struct opened_holder *opened, embc_error *error) {
    struct commit_manifest *manifest = &opened->manifest;
    const struct holder *holder = &step->subject->holder;
    TRY(database_compact(opened->database, &step->compaction, &manifest->watermarks,
                         store_progress(store), error));
    live_files_free(&manifest->files);
    TRY(database_capture(opened->database, &manifest->files, error));
    struct level_sizes levels;
    database_level_sizes(opened->database, &levels);
    manifest->debt_bytes = debt_of(&levels, 0, manifest->live_bytes);
    manifest->origin = holder->origin;
    fault_point("reclaim.compacted");
    return holder->is_view ? views_replace_holder(store, holder->serial, manifest, error)
                           : commits_replace_holder(store->commits, holder->serial, manifest,
                                                    store_progress(store), error);
}

static void take_step(struct store *store, const struct reclaim_step *step,
                      const struct watermarks *watermarks, embc_error *error) {
    if (step->subject == store->reclaim.subjects) {
        database_compact(store->database, &step->compaction, watermarks, store_progress(store),
                         error);
        store_update_levels(store);
        return;
    }
    struct opened_holder opened;
    if (open_holder(store, &step->subject->holder, &opened, error) == EMBC_OK)
        shrink_opened(store, step, &opened, error);
    close_holder(&opened);
    if (error->status == EMBC_NOT_FOUND) /* it has gone, which frees even more */
        error->status = EMBC_OK;
    else if (error->status != EMBC_OK)
        forget_survey(step->subject);
    fault_point("reclaim.replaced");
}

static void delete_recycled_files(struct store *store) {
    recycler_delete_all(sst_registry_recycler(store->registry), store_progress(store));
}

/* What a step is chosen by, as it was when the reclaimer began to look. */
struct reclaim_look {
    enum space_pressure pressure;
    uint64_t changes, passes_wanted;
    uint64_t delayed_checkpoint;
    struct watermarks watermarks;
};

static embc_status choose_step(struct store *store, struct reclaim_look *look,
                               struct reclaim_step *step, embc_error *error) {
    struct storage *storage = store->storage;
    struct reclaim_state *state = &store->reclaim;
    struct holder working = {.bytes = level_bytes(&store->levels, 0, LEVEL_COUNT),
                             .live_bytes = store->space.live_bytes};
    if (!store_copy_watermarks(store, &look->watermarks))
        return FAIL_NO_MEMORY(error, "a compaction");
    working.watermark_version = look->watermarks.count ? look->watermarks.version : 0;
    bool is_short = look->pressure != SPACE_AMPLE;
    pthread_mutex_unlock(&storage->lock);
    if (is_short)
        delete_recycled_files(store);
    embc_status status = survey_all(store, &working, &look->watermarks, is_short, error);
    space_sample(store);
    pthread_mutex_lock(&storage->lock);
    TRY(status);
    look->pressure = (enum space_pressure)min_u64(look->pressure, space_pressure(store));
    if (state->passes_begun < look->passes_wanted)
        state->subjects->pass = (struct reclaim_pass){
            true, .level0_files = state->subjects->survey.levels.level0_files};
    state->passes_begun = look->passes_wanted;
    struct reclaim_goal goal = {.is_short = look->pressure != SPACE_AMPLE,
                                .is_exhausted = look->pressure == SPACE_EXHAUSTED,
                                .empty_level0 = wants_level0_empty(store),
                                .spare_bytes = space_spare_bytes(store),
                                .room_bytes = space_room_bytes(store)};
    return pick_reclaim_step(state->subjects, state->subject_count, &goal, step, error);
}

/* Call it with the outcome of the step at which a pass over the working copy has stopped. */
static void note_pass_end(struct store *store, const embc_error *outcome) {
    embc_error *error = &store->reclaim.pass_error;
    *error = *outcome;
    if (error->status != EMBC_OK)
        return;
    if (store->levels.first_avoided < LEVEL_COUNT)
        error_set(error, EMBC_IO, "a file could not be read: %s", store->compaction_error.message);
    else if (store->reclaim.subjects->pass.skipped)
        error_set(error, EMBC_LIMIT,
                  "there is too little room on the disk, or under storage.model_limit");
}

void reclaimer_step(struct store *store) {
    struct storage *storage = store->storage;
    struct reclaim_state *state = &store->reclaim;
    struct reclaim_look look = {.pressure = space_pressure(store),
                                .changes = store->space.changes,
                                .passes_wanted = state->passes_wanted,
                                .delayed_checkpoint =
                                    reclaimer_delays_capture(store) ? store->checkpoint.number : 0};
    struct reclaim_step step = {0};
    embc_error error = {0};
    uint64_t began_ns = monotonic_ns();
    state->running = true;
    if (choose_step(store, &look, &step, &error) == EMBC_OK && step.subject) {
        state->claimed_bytes = step.compaction.most_bytes;
        pthread_mutex_unlock(&storage->lock);
        take_step(store, &step, &look.watermarks, &error);
        if (look.pressure != SPACE_AMPLE)
            delete_recycled_files(store);
        if (error.status == EMBC_OK)
            space_update(store);
        pthread_mutex_lock(&storage->lock);
    }
    watermarks_free(&look.watermarks);
    state->running = false;
    state->steps++;
    state->claimed_bytes = 0;
    state->busy = step.subject && error.status == EMBC_OK;
    store_note_compaction(store, &state->retry, &error, began_ns);
    if (state->passes_done < look.passes_wanted &&
        (!state->busy || !state->subjects->pass.active)) {
        note_pass_end(store, &error);
        state->passes_done = look.passes_wanted;
    }
    if (!state->busy) {
        state->idle_changes = look.changes;
        state->idle_pressure = look.pressure;
        state->idle_ns = monotonic_ns();
        state->idle_checkpoint = max_u64(state->idle_checkpoint, look.delayed_checkpoint);
        store->space.debts_waived |= look.pressure == SPACE_EXHAUSTED;
    }
    pthread_mutex_unlock(&storage->lock);
    storage_wake_refused(storage);
    pthread_mutex_lock(&storage->lock);
}
