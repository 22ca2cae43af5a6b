#include "daemon/engine/prefetch.h"

#include "daemon/engine/plans.h"
#include "daemon/engine/state.h"
#include "protocol/base/memory.h"
#include "protocol/limits.h"

#include <stdlib.h>

/* A prefetch is dropped after 8 later prefetches have been used, or after 256 other lookups. */
enum { MOST_NEGLECT = 256, OVERTAKEN_NEGLECT = 32 };

static void stop_wanting(struct prefetch *prefetch) {
    if (prefetch->wanting)
        TAILQ_REMOVE(&prefetch->connection->engine->prefetches.wanting, prefetch, wanting_link);
    prefetch->wanting = false;
}

static struct plan *unwrap(struct prefetch *prefetch) {
    struct connection *connection = prefetch->connection;
    struct plan *plan = prefetch->plan;
    stop_wanting(prefetch);
    TAILQ_REMOVE(&connection->engine->prefetches.all, prefetch, all_link);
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
    struct prefetch *newest = TAILQ_FIRST(&engine->prefetches.all);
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
    tiering_reserve(engine->tiering, plan);
    TAILQ_INSERT_TAIL(&connection->prefetches, prefetch, connection_link);
    TAILQ_INSERT_TAIL(&engine->prefetches.wanting, prefetch, wanting_link);
    TAILQ_INSERT_HEAD(&engine->prefetches.all, prefetch, all_link);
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

void prefetches_advance(struct engine *engine) {
    for (struct prefetch *prefetch = TAILQ_FIRST(&engine->prefetches.wanting), *next; prefetch;
         prefetch = next) {
        next = TAILQ_NEXT(prefetch, wanting_link);
        const struct prefetch *earlier = TAILQ_PREV(prefetch, prefetch_list, connection_link);
        if (!(earlier && earlier->wanting) &&
            preload_advance(engine->tiering, &prefetch->preload,
                            &prefetch->connection->served->model, prefetch->plan))
            stop_wanting(prefetch);
    }
}
