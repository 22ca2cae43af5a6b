#include "daemon/engine/prefetch.h"

#include "daemon/engine/plans.h"
#include "daemon/engine/state.h"
#include "protocol/base/memory.h"
#include "protocol/limits.h"

#include <stdlib.h>

enum {
    MOST_OVERTAKEN = 8,   /* a prefetch is dropped once this many later ones have been used */
    MOST_STRANGERS = 256, /* after this many other lookups, prefetches stop holding rows */
    NEAR_BATCHES = 3,
    MOST_NEAR = 64,
    /* A forecast costs as much as finding the rows again, and so short a view gains nothing. */
    FIRST_FORECAST = 8,
};

void prefetches_init(struct prefetches *prefetches) {
    TAILQ_INIT(&prefetches->all);
    TAILQ_INIT(&prefetches->thinnable);
    TAILQ_INIT(&prefetches->connections);
}

/* ---- Which are near ---- */

/* The prefetches before some one, but for those that were overtaken. */
struct near_window {
    uint64_t cache_bytes;
    uint32_t count;
    uint64_t row_bytes;
    uint64_t admitted_bytes;
};

static struct near_window empty_window(const struct engine *engine) {
    return (struct near_window){.cache_bytes =
                                    tiering_usage(engine->tiering, TIER_DEVICE).size_bytes};
}

static void widen(struct near_window *window, const struct prefetch *prefetch) {
    const struct plan *plan = prefetch->plan;
    window->count++;
    window->row_bytes += plan->row_bytes;
    if (prefetch->preload.admitted)
        window->admitted_bytes +=
            prefetch->preload.admitted * (plan->row_bytes / plan->batch.row_count);
}

/* A few batches keep the disk busy, and small ones may be more. Rows that come early push others
 * out early, so they take little of the cache. */
static bool has_room(const struct near_window *window) {
    bool few = window->count < NEAR_BATCHES ||
               (window->count < MOST_NEAR && window->row_bytes < window->cache_bytes / 16);
    return few && window->admitted_bytes <= window->cache_bytes / 16;
}

static bool is_far(const struct prefetch *newest) {
    struct near_window window = empty_window(newest->connection->engine);
    for (const struct prefetch *prefetch = TAILQ_FIRST(&newest->connection->prefetches.list);
         prefetch != newest && window.count < MOST_NEAR;
         prefetch = TAILQ_NEXT(prefetch, connection_link))
        if (!prefetch->overtaken)
            widen(&window, prefetch);
    return window.count >= FIRST_FORECAST && !has_room(&window);
}

/* ---- A prefetch's life ---- */

static void keep_whole(struct prefetch *prefetch) {
    if (prefetch->thinnable)
        TAILQ_REMOVE(&prefetch->connection->engine->prefetches.thinnable, prefetch, thinnable_link);
    prefetch->thinnable = false;
}

static void end_forecast(struct prefetch *prefetch, bool to_be_found) {
    struct connection *connection = prefetch->connection;
    struct plan *plan = prefetch->plan;
    forecast_end(connection->engine->tiering, &connection->prefetches.lookahead,
                 &prefetch->forecast, to_be_found && plan->placement.places ? plan : NULL);
}

void prefetch_drop(struct prefetch *prefetch) {
    struct connection *connection = prefetch->connection;
    struct engine *engine = connection->engine;
    struct prefetch_queue *queue = &connection->prefetches;
    keep_whole(prefetch);
    end_forecast(prefetch, false);
    claim_end(engine->tiering, &prefetch->preload);
    TAILQ_REMOVE(&engine->prefetches.all, prefetch, all_link);
    TAILQ_REMOVE(&queue->list, prefetch, connection_link);
    if (--queue->count == 0) {
        TAILQ_REMOVE(&engine->prefetches.connections, connection, prefetches.link);
        engine->prefetches.connection_count--;
    }
    plan_release(engine, prefetch->plan);
    free(prefetch);
    engine->moved = true;
}

struct prefetch *prefetch_add(struct connection *connection, struct plan *plan, uint64_t digest) {
    struct engine *engine = connection->engine;
    struct prefetch_queue *queue = &connection->prefetches;
    struct prefetch *prefetch =
        queue->count < MAX_PREFETCHES ? memory_new(1, sizeof *prefetch) : NULL;
    if (!prefetch) {
        plan_release(engine, plan);
        return NULL;
    }
    *prefetch = (struct prefetch){connection, plan, ++queue->last_number, .digest = digest};
    if (queue->count++ == 0) {
        TAILQ_INSERT_TAIL(&engine->prefetches.connections, connection, prefetches.link);
        engine->prefetches.connection_count++;
        queue->resting = false;
    }
    queue->strangers = 0;
    TAILQ_INSERT_TAIL(&queue->list, prefetch, connection_link);
    TAILQ_INSERT_HEAD(&engine->prefetches.all, prefetch, all_link);
    if (queue->count > NEAR_BATCHES) {
        TAILQ_INSERT_HEAD(&engine->prefetches.thinnable, prefetch, thinnable_link);
        prefetch->thinnable = true;
    }
    if (is_far(prefetch) && plan_check_tables(plan, NULL) == EMBC_OK)
        forecast_begin(engine->tiering, &queue->lookahead, &prefetch->forecast,
                       &connection->served->model, plan);
    engine->moved = true;
    return prefetch;
}

bool prefetch_link(struct connection *connection, uint64_t number) {
    struct prefetch *newest = TAILQ_LAST(&connection->prefetches.list, prefetch_list);
    return !newest || newest->number != number ||
           forecast_link(connection->engine->tiering, &connection->prefetches.lookahead,
                         &newest->forecast, newest->plan);
}

/* Any reference but the prefetch's own is from work in hand on its plan. */
static bool is_idle(const struct prefetch *prefetch) {
    return prefetch->plan->references == 1;
}

static bool abandon_planning(struct engine *engine) {
    struct connection *connection;
    TAILQ_FOREACH(connection, &engine->connections, engine_link) {
        if (connection->hint_planning) {
            planning_end(*connection->hint_planning);
            *connection->hint_planning = NULL;
            connection->hint_planning = NULL;
            return true;
        }
    }
    return false;
}

bool prefetch_shed(void *context, bool optional) {
    struct prefetches *prefetches = &((struct engine *)context)->prefetches;
    struct prefetch *prefetch;
    TAILQ_FOREACH(prefetch, &prefetches->thinnable, thinnable_link) {
        if (is_idle(prefetch)) {
            keep_whole(prefetch);
            plan_thin(prefetch->plan);
            return true;
        }
    }
    if (optional)
        return false;
    if (abandon_planning(context))
        return true;
    TAILQ_FOREACH(prefetch, &prefetches->all, all_link) {
        if (is_idle(prefetch)) {
            prefetch_drop(prefetch);
            return true;
        }
    }
    return false;
}

/* ---- Lookups ---- */

struct prefetch *prefetch_find(struct connection *connection, uint64_t digest, uint64_t after) {
    struct prefetch *prefetch;
    TAILQ_FOREACH(prefetch, &connection->prefetches.list, connection_link) {
        if (prefetch->digest == digest && prefetch->number > after)
            break;
    }
    return prefetch;
}

void prefetch_use(struct connection *connection, uint64_t number) {
    connection->prefetches.strangers = 0;
    for (struct prefetch *prefetch = TAILQ_FIRST(&connection->prefetches.list), *next;
         prefetch && prefetch->number <= number; prefetch = next) {
        next = TAILQ_NEXT(prefetch, connection_link);
        end_forecast(prefetch, prefetch->number == number);
        if (prefetch->number == number || ++prefetch->overtaken == MOST_OVERTAKEN)
            prefetch_drop(prefetch);
    }
}

/* Those that are not near stay, since training may go on after an evaluation. */
void prefetch_none_used(struct connection *connection) {
    if (!connection->prefetches.count || ++connection->prefetches.strangers != MOST_STRANGERS)
        return;
    for (struct prefetch *prefetch = TAILQ_FIRST(&connection->prefetches.list), *next; prefetch;
         prefetch = next) {
        next = TAILQ_NEXT(prefetch, connection_link);
        end_forecast(prefetch, false);
        if (prefetch->near || prefetch->overtaken)
            prefetch_drop(prefetch);
    }
}

/* ---- Preloading ---- */

static void bring_near(struct prefetch *prefetch) {
    struct connection *connection = prefetch->connection;
    struct engine *engine = connection->engine;
    struct plan *plan = prefetch->plan;
    keep_whole(prefetch);
    prefetch->near = true;
    plan->references++;
    prefetch->loaded = plan_make_placement(plan, NULL) != EMBC_OK;
    plan->references--;
    end_forecast(prefetch, true);
    prefetch->preload = (struct claim){&connection->served->model, plan, CLAIM_PRELOAD,
                                       .what = "prefetch", .error = &engine->prefetches.ignored};
}

static enum outcome preload(struct prefetch *prefetch) {
    struct engine *engine = prefetch->connection->engine;
    enum outcome outcome = OUTCOME_DONE;
    if (!prefetch->near)
        bring_near(prefetch);
    if (!prefetch->loaded &&
        claim_advance(engine->tiering, &prefetch->preload, &outcome) != EMBC_OK) {
        tiering_release(engine->tiering, prefetch->plan);
        outcome = OUTCOME_DONE;
    }
    prefetch->loaded = outcome == OUTCOME_DONE;
    return outcome;
}

/* Returns whether it has more to do at once. */
static bool preload_next(struct connection *connection) {
    struct engine *engine = connection->engine;
    struct near_window window = empty_window(engine);
    for (struct prefetch *prefetch = TAILQ_FIRST(&connection->prefetches.list);
         prefetch && has_room(&window); prefetch = TAILQ_NEXT(prefetch, connection_link)) {
        if (prefetch->overtaken)
            continue;
        if (!prefetch->loaded && pool_turn_is_over(engine->pool) && window.count &&
            !prefetch->near) {
            bring_near(prefetch);
            return true;
        }
        enum outcome outcome = prefetch->loaded ? OUTCOME_DONE : preload(prefetch);
        if (outcome != OUTCOME_DONE)
            return outcome == OUTCOME_PAUSED;
        if (window.count < NEAR_BATCHES && prefetch->plan->keys && !prefetch->attach_tried) {
            prefetch->attach_tried = true;
            plan_attach(engine, prefetch->plan, false, &engine->prefetches.ignored);
        }
        widen(&window, prefetch);
    }
    return false;
}

/* A preload can have other prefetches shed, so the list of connections is walked by turning it. */
void prefetches_advance(struct engine *engine) {
    struct prefetches *prefetches = &engine->prefetches;
    for (uint32_t left = prefetches->connection_count; left && prefetches->connection_count;
         left--) {
        struct connection *connection = TAILQ_FIRST(&prefetches->connections);
        TAILQ_REMOVE(&prefetches->connections, connection, prefetches.link);
        TAILQ_INSERT_TAIL(&prefetches->connections, connection, prefetches.link);
        if (connection_is_pressed(connection) || connection->prefetches.resting ||
            connection->prefetches.strangers >= MOST_STRANGERS)
            continue;
        pool_begin_turn(engine->pool);
        if (preload_next(connection)) {
            connection->prefetches.resting = true;
            engine_pump_soon(engine);
        }
    }
}

void prefetches_wake(struct engine *engine) {
    struct connection *connection;
    TAILQ_FOREACH(connection, &engine->prefetches.connections, prefetches.link) {
        connection->prefetches.resting = false;
    }
}
