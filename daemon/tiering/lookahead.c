#include "daemon/tiering/lookahead.h"

#include "daemon/tiering/internal.h"

enum {
    BUCKET_POSITIONS = 8, /* a cache line */
    MOST_LINKS = 1 << 30,
    MOST_BUCKETS = 1 << 26,
    REHASH_BUCKETS = 1024,
    LINK_WORK = 4, /* what a row costs, in the unit of pool_spread() */
};

/* An entry of the map has 32 bits of a row's hash above its position, and 0 is an empty one. Each
 * row comes once in a pass, so threads race only to reuse an entry, and one of them then loses a
 * hint. */
typedef _Atomic uint64_t map_entry;

static uint32_t first_position(const struct lookahead *lookahead) {
    const struct forecast *first = TAILQ_FIRST(&lookahead->forecasts);
    return first ? first->first_position : lookahead->end_position;
}

static map_entry *bucket_in(const struct block *map, uint32_t bucket_count, uint32_t hash) {
    return (map_entry *)map->bytes + ((uint64_t)hash * bucket_count >> 32) * BUCKET_POSITIONS;
}

static uint16_t *link_at(const struct lookahead *lookahead, uint32_t position) {
    return (uint16_t *)lookahead->links.bytes + (position & (lookahead->link_count - 1));
}

/* Copies the links of `count` positions out of the ring. */
static void copy_links(const struct lookahead *lookahead, uint32_t position, uint32_t count,
                       uint16_t *to) {
    uint32_t head =
        (uint32_t)min_u64(count, lookahead->link_count - (position & (lookahead->link_count - 1)));
    memcpy(to, link_at(lookahead, position), head * sizeof *to);
    memcpy(to + head, lookahead->links.bytes, (count - head) * sizeof *to);
}

/* ---- Memory ---- */

static bool reserve_links(struct lookahead *lookahead, uint32_t more) {
    uint32_t first = first_position(lookahead);
    uint32_t live = lookahead->end_position - first;
    if ((uint64_t)live + more <= lookahead->link_count)
        return true;
    uint64_t count = UINT64_C(1) << log2_up(2 * ((uint64_t)live + more));
    struct block grown;
    if (count > MOST_LINKS ||
        block_take(lookahead->account, count * sizeof(uint16_t), true, &grown, NULL) != EMBC_OK)
        return false;
    if (live) {
        uint32_t at = first & (count - 1);
        uint32_t head = (uint32_t)min_u64(live, count - at);
        copy_links(lookahead, first, head, (uint16_t *)grown.bytes + at);
        copy_links(lookahead, first + head, live - head, (uint16_t *)grown.bytes);
    }
    block_give(lookahead->account, &lookahead->links);
    lookahead->links = grown;
    lookahead->link_count = (uint32_t)count;
    return true;
}

struct map_growth {
    const struct lookahead *lookahead;
    struct block map;
    uint32_t bucket_count;
};

/* Buckets are in the order of their hashes, so a block of new ones is filled from one of old ones.
 */
static void grow_block(void *context, uint32_t block, uint32_t thread) {
    (void)thread;
    const struct map_growth *growth = context;
    const struct lookahead *lookahead = growth->lookahead;
    size_t entries = (size_t)REHASH_BUCKETS * BUCKET_POSITIONS;
    memset(growth->map.bytes + block * entries * sizeof(map_entry), 0, entries * sizeof(map_entry));
    if (!lookahead->bucket_count)
        return;
    entries /= growth->bucket_count / lookahead->bucket_count;
    const uint64_t *old = (const uint64_t *)lookahead->map.bytes + block * entries;
    for (size_t i = 0; i < entries; i++) {
        if (!old[i])
            continue;
        uint64_t *to = (uint64_t *)bucket_in(&growth->map, growth->bucket_count, old[i] >> 32);
        while (*to)
            to++;
        *to = old[i];
    }
}

static void grow_map(struct pool *pool, struct lookahead *lookahead, uint32_t rows) {
    uint64_t count = lookahead->bucket_count
                         ? 2 * (uint64_t)lookahead->bucket_count
                         : UINT64_C(1) << log2_up(max_u64(rows, REHASH_BUCKETS));
    struct map_growth growth = {lookahead, .bucket_count = (uint32_t)count};
    if (count > MOST_BUCKETS ||
        block_take(lookahead->account, count * BUCKET_POSITIONS * sizeof(map_entry), true,
                   &growth.map, NULL) != EMBC_OK)
        return;
    pool_spread(pool, growth.bucket_count / REHASH_BUCKETS, count, grow_block, &growth);
    block_give(lookahead->account, &lookahead->map);
    lookahead->map = growth.map;
    lookahead->bucket_count = growth.bucket_count;
}

static void free_if_empty(struct lookahead *lookahead) {
    if (!TAILQ_EMPTY(&lookahead->forecasts))
        return;
    block_give(lookahead->account, &lookahead->links);
    block_give(lookahead->account, &lookahead->map);
    lookahead->link_count = lookahead->bucket_count = 0;
}

/* ---- A forecast's life ---- */

void forecast_begin(struct tiering *tiering, struct lookahead *lookahead, struct forecast *forecast,
                    const struct model *model, const struct plan *plan) {
    uint32_t rows = plan->batch.row_count;
    tiering->last_forecast += tiering->last_forecast == UINT16_MAX ? 2 : 1;
    if (!rows || tiering->ranking->use_ranks[tiering->last_forecast])
        return;
    bool is_first = TAILQ_EMPTY(&lookahead->forecasts);
    if (is_first) {
        *lookahead = (struct lookahead){model, plan->account, .crowded = true};
        TAILQ_INIT(&lookahead->forecasts);
    }
    if (lookahead->crowded)
        grow_map(tiering->pool, lookahead, rows);
    lookahead->crowded = false;
    if (!lookahead->bucket_count || !reserve_links(lookahead, rows)) {
        free_if_empty(lookahead);
        return;
    }
    if (is_first)
        LIST_INSERT_HEAD(&tiering->lookaheads, lookahead, link);
    *forecast = (struct forecast){tiering->last_forecast, lookahead->end_position,
                                  .row_bytes = plan->row_bytes};
    TAILQ_INSERT_TAIL(&lookahead->forecasts, forecast, link);
    lookahead->end_position += rows;
    tiering->ranking->use_ranks[forecast->number] = 1;
}

void forecast_end(struct tiering *tiering, struct lookahead *lookahead, struct forecast *forecast,
                  struct plan *plan) {
    if (!forecast->number)
        return;
    if (plan) {
        copy_links(lookahead, forecast->first_position, plan->batch.row_count,
                   plan->placement.next_uses);
        plan->placement.forecast = true;
    }
    tiering->ranking->use_ranks[forecast->number] = 0;
    forecast->number = 0;
    TAILQ_REMOVE(&lookahead->forecasts, forecast, link);
    if (TAILQ_EMPTY(&lookahead->forecasts))
        LIST_REMOVE(lookahead, link);
    free_if_empty(lookahead);
}

void rank_forecasts(struct tiering *tiering, struct table_rule *rules) {
    const struct lookahead *lookahead;
    LIST_FOREACH(lookahead, &tiering->lookaheads, link) {
        uint64_t bytes = 0;
        int32_t rank = NO_CEILING;
        const struct forecast *forecast;
        TAILQ_FOREACH(forecast, &lookahead->forecasts, link) {
            bytes += forecast->row_bytes;
            rank =
                policy_rank_of_interval(&tiering->ranking->policy,
                                        (double)bytes / (double)tiering->size_bytes[TIER_DEVICE]);
            tiering->ranking->use_ranks[forecast->number] = rank | 1;
        }
        for (uint32_t i = 0; i < lookahead->model->table_count; i++) {
            struct table_rule *rule = &rules[lookahead->model->tables[i]->number];
            rule->ceiling = rank < rule->ceiling ? rank : rule->ceiling;
        }
    }
}

/* ---- Linking ---- */

struct linking {
    struct tiering *tiering;
    const struct lookahead *lookahead;
    const struct forecast *forecast;
    const struct plan *plan;
    uint32_t first; /* the positions of earlier forecasts: `earlier` of them, from this one on */
    uint32_t earlier;
    _Atomic uint32_t lost;
};

/* Notes the row's new position, and gives its last one. False if that is in no earlier forecast. */
static bool enter_row(struct linking *linking, uint32_t hash, uint32_t position, uint32_t *last) {
    const struct lookahead *lookahead = linking->lookahead;
    map_entry *bucket = bucket_in(&lookahead->map, lookahead->bucket_count, hash);
    uint32_t live = lookahead->end_position - linking->first;
    uint32_t chosen = 0;
    uint32_t oldest = 0;
    bool found = false;
    for (uint32_t i = 0; i < BUCKET_POSITIONS && !found; i++) {
        uint64_t entry = atomic_load_explicit(&bucket[i], memory_order_relaxed);
        uint32_t age = entry ? lookahead->end_position - (uint32_t)entry : UINT32_MAX;
        found = entry >> 32 == hash && entry;
        if (found || age > oldest) {
            chosen = i;
            oldest = age;
            *last = (uint32_t)entry;
        }
    }
    if (!found && oldest <= live)
        linking->lost++;
    atomic_store_explicit(&bucket[chosen], (uint64_t)hash << 32 | position, memory_order_relaxed);
    return found && *last - linking->first < linking->earlier;
}

/* Marks those of the keys that the tier has, and leaves the others in the list. */
static uint32_t mark_cached(const struct linking *linking, enum tier tier, uint32_t table,
                            uint64_t *keys, uint32_t count) {
    const struct cache *cache = &linking->tiering->tiers[tier];
    uint32_t slots[BLOCK_ROWS];
    uint32_t left = 0;
    if (!cache->page_count)
        return count;
    cache_find_many(cache, table, keys, count, slots);
    for (uint32_t i = 0; i < count; i++) {
        if (slots[i] == NO_SLOT)
            keys[left++] = keys[i];
        else if (!cache->ranking->use_ranks[cache->slots[slots[i]].next_use])
            cache->slots[slots[i]].next_use = linking->forecast->number;
    }
    return left;
}

static void link_block(struct linking *linking, uint32_t table, uint32_t begin, uint32_t count) {
    const struct lookahead *lookahead = linking->lookahead;
    const uint64_t *keys = linking->plan->batch.row_keys + begin;
    uint32_t position = linking->forecast->first_position + begin;
    uint32_t hashes[BLOCK_ROWS];
    for (uint32_t i = 0; i < count; i++) {
        hashes[i] = index_hash(&linking->tiering->tiers[TIER_DEVICE].index, table, keys[i]) >> 32;
        prefetch_to_write(bucket_in(&lookahead->map, lookahead->bucket_count, hashes[i]));
        *link_at(lookahead, position + i) = 0;
    }
    uint64_t unlinked[BLOCK_ROWS];
    uint32_t unlinked_count = 0;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t last = 0;
        if (enter_row(linking, hashes[i], position + i, &last))
            __atomic_store_n(link_at(lookahead, last), linking->forecast->number, __ATOMIC_RELAXED);
        else
            unlinked[unlinked_count++] = keys[i];
    }
    for (enum tier tier = 0; tier < TIER_COUNT; tier++)
        unlinked_count = mark_cached(linking, tier, table, unlinked, unlinked_count);
}

static void link_range(void *context, uint32_t index, uint32_t thread) {
    (void)thread;
    struct linking *linking = context;
    const struct row_range *range = &linking->plan->ranges[index];
    for (uint32_t begin = range->begin; begin < range->end; begin += BLOCK_ROWS)
        link_block(linking, linking->plan->tables[range->table].table->number, begin,
                   (uint32_t)min_u64(BLOCK_ROWS, range->end - begin));
}

bool forecast_link(struct tiering *tiering, struct lookahead *lookahead, struct forecast *forecast,
                   const struct plan *plan) {
    if (!forecast->number)
        return true;
    uint32_t first = first_position(lookahead);
    struct linking linking = {tiering, lookahead, forecast,
                              plan,    first,     .earlier = forecast->first_position - first};
    bool done =
        pool_spread_in_turns(tiering->pool, &forecast->progress, plan->range_count,
                             (uint64_t)plan->batch.row_count * LINK_WORK, link_range, &linking);
    lookahead->crowded |= linking.lost > min_u64(plan->batch.row_count, BATCH_ROWS) / 256;
    return done;
}
