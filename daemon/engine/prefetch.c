#include "daemon/engine/prefetch.h"

#include "daemon/engine/holding.h"
#include "daemon/engine/locate.h"
#include "daemon/engine/state.h"
#include "protocol/base/memory.h"
#include "protocol/limits.h"

#include <stdlib.h>

/* One is given up after 8 later prefetches have been used, or after 256 other lookups. */
enum { MOST_NEGLECT = 256, OVERTAKEN_NEGLECT = 32 };

static void stop_wanting(struct prefetch *prefetch) {
    if (prefetch->wanting)
        TAILQ_REMOVE(&prefetch->connection->engine->prefetches, prefetch, wanting_link);
    prefetch->wanting = false;
}

static struct plan *unwrap(struct prefetch *prefetch) {
    struct connection *connection = prefetch->connection;
    struct plan *plan = prefetch->plan;
    stop_wanting(prefetch);
    TAILQ_REMOVE(&connection->engine->all_prefetches, prefetch, all_link);
    TAILQ_REMOVE(&connection->prefetches, prefetch, connection_link);
    connection->prefetch_count--;
    free(prefetch);
    return plan;
}

void prefetch_drop(struct prefetch *prefetch) {
    struct engine *engine = prefetch->connection->engine;
    plan_release(engine, unwrap(prefetch));
}

bool prefetch_shed(void *context) {
    struct engine *engine = context;
    struct prefetch *newest = TAILQ_FIRST(&engine->all_prefetches);
    if (newest)
        prefetch_drop(newest);
    return newest != NULL;
}

void prefetch_add(struct connection *connection, struct plan *plan) {
    struct engine *engine = connection->engine;
    struct prefetch *prefetch = memory_new(1, sizeof *prefetch);
    if (!prefetch) {
        plan_release(engine, plan);
        return;
    }
    if (connection->prefetch_count == MAX_PREFETCHES)
        prefetch_drop(TAILQ_FIRST(&connection->prefetches));
    *prefetch = (struct prefetch){.connection = connection, .plan = plan, .wanting = true};
    plan->name = names_begin(&engine->names);
    TAILQ_INSERT_TAIL(&connection->prefetches, prefetch, connection_link);
    TAILQ_INSERT_TAIL(&engine->prefetches, prefetch, wanting_link);
    TAILQ_INSERT_HEAD(&engine->all_prefetches, prefetch, all_link);
    connection->prefetch_count++;
    engine->moved = true;
}

struct plan *prefetch_take(struct connection *connection, const struct plan_source *sources,
                           uint32_t count) {
    struct prefetch *match;
    TAILQ_FOREACH(match, &connection->prefetches, connection_link) {
        if (plan_matches(connection->engine->pool, match->plan, sources, count))
            break;
    }
    for (struct prefetch *other = TAILQ_FIRST(&connection->prefetches), *next; other != match;
         other = next) {
        next = TAILQ_NEXT(other, connection_link);
        other->neglect += match ? OVERTAKEN_NEGLECT : 1;
        if (other->neglect >= MOST_NEGLECT)
            prefetch_drop(other);
    }
    return match ? unwrap(match) : NULL;
}

/* Whether some rows are left for another try. */
static bool bring_rows(struct engine *engine, struct prefetch *prefetch) {
    struct cache *cache = &engine->tiers[TIER_DEVICE];
    struct model *model = prefetch->connection->model;
    struct plan *plan = prefetch->plan;
    if (plan_check_tables(plan, NULL) != EMBC_OK)
        return false;
    uint64_t began_ns = monotonic_ns();
    uint32_t missing = locate_rows(engine, plan, false).missing;
    began_ns = count_stage(model, STAGE_FIND, began_ns);
    if (!missing)
        return false;
    locate_want(engine, plan);
    if (!evict_fits(cache))
        return false;
    uint64_t barrier = engine->outflow.added;
    struct evictor evictor = evictor_for(engine, TIER_DEVICE, true);
    enum room room = evict_for_request(cache, &evictor);
    outflow_flush(engine);
    prefetch->backed_up = room == ROOM_LATER;
    prefetch->crowded = room == ROOM_NONE;
    prefetch->names_ended = engine->names.ended;
    embc_status status = locate_claim(engine, plan, barrier, false, NULL, NULL);
    for (uint32_t i = 0; i < plan->batch.table_count; i++)
        missing -= plan->tables[i].missing;
    model->counters.prefetched_rows += missing;
    count_stage(model, STAGE_ROOM, began_ns);
    return status == EMBC_OK && (prefetch->backed_up || prefetch->crowded);
}

static bool is_due(const struct engine *engine, struct prefetch *prefetch) {
    const struct prefetch *earlier = TAILQ_PREV(prefetch, prefetch_list, connection_link);
    return !(earlier && earlier->wanting) &&
           !(prefetch->backed_up && !outflow_has_room(&engine->outflow)) &&
           !(prefetch->crowded && prefetch->names_ended == engine->names.ended);
}

void prefetches_advance(struct engine *engine) {
    if (!TAILQ_EMPTY(&engine->claims.queue))
        return;
    for (struct prefetch *prefetch = TAILQ_FIRST(&engine->prefetches), *next; prefetch;
         prefetch = next) {
        next = TAILQ_NEXT(prefetch, wanting_link);
        if (is_due(engine, prefetch) && !bring_rows(engine, prefetch))
            stop_wanting(prefetch);
    }
}
