/* A row is sampled by a hash of its key, always or never, so a miniature sees every reuse of the
 * rows that it sees at all. The chance is in proportion to the row's size: each sampled row then
 * stands for the same number of bytes, and the miniatures are bounded whatever the mix of sizes. */
#include "daemon/cache/advisor.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <math.h>
#include <stdatomic.h>
#include <stdlib.h>

enum {
    MINIATURES = ADVISOR_POINTS + 5,
    LOOKUP_ROWS = 8192, /* twice the sample that a lookup which fits is expected to bring */
    BUCKET_BITS = 15,
    THRESHOLD_SAMPLE = 64,
    THRESHOLD_PLACE = THRESHOLD_SAMPLE / 16, /* victims come from the coldest sixteenth */
    THRESHOLD_LIFE = 256,                    /* places that the hand passes */
};

/* The points of the curve, then the trials. A miniature costs by the share of rows that it sees,
 * and errs by the root of how many it holds. The trials see the same rows, so they err alike. */
static const struct {
    uint32_t eighths; /* of the real size */
    uint32_t rows;    /* that it holds, at most */
    double half_life; /* 0: that of the real policy */
} designs[MINIATURES] = {
    {1, 512, 0},   {2, 1024, 0},        {4, 1024, 0}, {8, 2048, 0}, {16, 2048, 0}, {32, 4096, 0},
    {64, 4096, 0}, {8, 1024, 1.0 / 16}, {8, 1024, 1}, {8, 1024, 4}, {8, 1024, 16}, {8, 1024, 64},
};

/* How long misses are remembered: half-lives, in the policy's unit. */
static const double advice_memory = 8, trial_memory = 4;

/* A sampled row that some miniature holds. Entry 0 is not used, so that 0 can mean none. */
struct entry {
    uint64_t hash;
    uint32_t next;   /* in its bucket, or among the free */
    uint32_t lookup; /* the last that used it */
    uint32_t slot_bytes;
    uint32_t holders;
    uint16_t places[MINIATURES]; /* from 1 */
};

struct miniature {
    struct policy policy;
    uint64_t capacity_bytes;
    uint64_t used_bytes;
    uint64_t unit_bytes; /* what a sampled row stands for, unless it is larger itself */
    uint32_t *heats;     /* by place */
    uint32_t *entries;   /* likewise */
    uint32_t count;
    uint32_t hand;
    uint32_t sweep_left; /* places until the threshold is sampled again */
    uint32_t threshold;  /* a heat, so that it fades as the rows do */
    bool overfull;       /* the lookup alone is more than it holds, so pins do not count */
    double misses;       /* scaled up to all rows */
};

/* A row of the current lookup that is to be replayed. */
struct sampled_row {
    uint64_t hash;
    uint32_t slot_bytes;
    uint32_t uses;
};

struct advisor {
    uint64_t cache_bytes;
    uint32_t lookup;
    _Atomic uint32_t lookup_samples; /* it can end above LOOKUP_ROWS */
    _Atomic uint64_t lookup_rows;
    _Atomic uint64_t lookup_bytes;
    struct sampled_row samples[LOOKUP_ROWS];
    double rows; /* all that were looked up, fading as the advice's misses do */
    bool sampled;
    struct miniature miniatures[MINIATURES]; /* the first sees every row that any does */
    uint32_t *place_memory;
    struct entry *entries;
    uint32_t entry_count; /* that have ever been used */
    uint32_t free_entry;
    uint32_t buckets[1 << BUCKET_BITS];
};

/* ---- The sampled rows ---- */

static uint32_t *bucket_of(struct advisor *advisor, uint64_t hash) {
    /* Sampling has left the hash's high bits all alike. */
    return &advisor->buckets[(hash ^ hash >> 29) * 0xbf58476d1ce4e5b9 >> (64 - BUCKET_BITS)];
}

static uint32_t find_or_add_entry(struct advisor *advisor, uint64_t hash, uint32_t slot_bytes) {
    uint32_t *bucket = bucket_of(advisor, hash);
    for (uint32_t id = *bucket; id; id = advisor->entries[id].next)
        if (advisor->entries[id].hash == hash)
            return id;
    uint32_t id = advisor->free_entry;
    if (id)
        advisor->free_entry = advisor->entries[id].next;
    else
        id = ++advisor->entry_count;
    advisor->entries[id] = (struct entry){.hash = hash, .next = *bucket, .slot_bytes = slot_bytes};
    *bucket = id;
    return id;
}

static void remove_entry(struct advisor *advisor, uint32_t id) {
    struct entry *entry = &advisor->entries[id];
    uint32_t *link = bucket_of(advisor, entry->hash);
    while (*link != id)
        link = &advisor->entries[*link].next;
    *link = entry->next;
    entry->next = advisor->free_entry;
    advisor->free_entry = id;
}

/* ---- The miniatures, which evict as the real cache does ---- */

static uint64_t bytes_stood_for(const struct miniature *miniature, uint32_t slot_bytes) {
    return max_u64(slot_bytes, miniature->unit_bytes);
}

static bool is_sampled(const struct miniature *miniature, uint64_t hash, uint32_t slot_bytes) {
    return (unsigned __int128)hash * miniature->unit_bytes >> 64 < slot_bytes;
}

static void admit(struct miniature *miniature, uint32_t id, uint32_t slot_bytes) {
    uint64_t bytes = bytes_stood_for(miniature, slot_bytes);
    miniature->count++;
    miniature->entries[miniature->count] = id;
    miniature->heats[miniature->count] = policy_fresh(&miniature->policy);
    miniature->used_bytes += bytes;
    miniature->misses += (double)bytes / slot_bytes;
}

static void replay_row(struct advisor *advisor, uint64_t hash, uint32_t slot_bytes, uint32_t uses) {
    uint32_t id = find_or_add_entry(advisor, hash, slot_bytes);
    struct entry *entry = &advisor->entries[id];
    for (unsigned m = 0; m < MINIATURES; m++) {
        struct miniature *miniature = &advisor->miniatures[m];
        if (m > 0 && !is_sampled(miniature, hash, entry->slot_bytes))
            continue;
        if (!entry->places[m]) {
            admit(miniature, id, entry->slot_bytes);
            entry->places[m] = (uint16_t)miniature->count;
            entry->holders++;
        }
        uint32_t *heat = &miniature->heats[entry->places[m]];
        *heat = policy_touch(&miniature->policy, *heat, uses);
    }
    entry->lookup = advisor->lookup;
    advisor->sampled = true;
}

/* The newest row takes the victim's place, behind the hand, as it would take its slot. */
static void evict(struct advisor *advisor, unsigned m, uint32_t place) {
    struct miniature *miniature = &advisor->miniatures[m];
    uint32_t id = miniature->entries[place], last = miniature->count--;
    miniature->entries[place] = miniature->entries[last];
    miniature->heats[place] = miniature->heats[last];
    advisor->entries[miniature->entries[place]].places[m] = (uint16_t)place;

    struct entry *entry = &advisor->entries[id];
    entry->places[m] = 0;
    miniature->used_bytes -= bytes_stood_for(miniature, entry->slot_bytes);
    if (--entry->holders == 0)
        remove_entry(advisor, id);
}

static bool is_pinned(const struct advisor *advisor, const struct miniature *miniature,
                      uint32_t place) {
    return advisor->entries[miniature->entries[place]].lookup == advisor->lookup;
}

static void sample_threshold(const struct advisor *advisor, struct miniature *miniature) {
    int32_t coldest[THRESHOLD_PLACE]; /* in rising order */
    for (unsigned i = 0; i < THRESHOLD_PLACE; i++)
        coldest[i] = POLICY_HOTTEST;
    miniature->overfull = true;
    uint32_t spread = (advisor->lookup + miniature->hand) * 0x85ebca6b;
    for (uint32_t i = 0; i < THRESHOLD_SAMPLE; i++, spread += 0x9e3779b9) {
        uint32_t place = 1 + (uint32_t)((uint64_t)spread * miniature->count >> 32);
        int32_t rank = policy_rank(&miniature->policy, miniature->heats[place]);
        if (rank > coldest[THRESHOLD_PLACE - 1] || is_pinned(advisor, miniature, place))
            continue;
        unsigned at = THRESHOLD_PLACE - 1;
        for (; at > 0 && coldest[at - 1] > rank; at--)
            coldest[at] = coldest[at - 1];
        coldest[at] = rank;
        miniature->overfull = false;
    }
    miniature->threshold = miniature->policy.clock + (uint32_t)coldest[THRESHOLD_PLACE - 1];
    miniature->sweep_left = (uint32_t)min_u64(miniature->count, THRESHOLD_LIFE);
}

/* Moves the hand some way on, and says whether it stopped at a row as cold as the threshold. */
static bool sweep(struct miniature *miniature) {
    const struct policy policy = miniature->policy;
    int32_t threshold = policy_rank(&policy, miniature->threshold);
    uint32_t start = miniature->hand < miniature->count ? miniature->hand : 0;
    uint32_t end = (uint32_t)min_u64(miniature->count, start + miniature->sweep_left);
    uint32_t place = start + 1;
    while (place < end && policy_rank(&policy, miniature->heats[place]) > threshold)
        place++;
    miniature->sweep_left -= place - start;
    miniature->hand = place;
    return policy_rank(&policy, miniature->heats[place]) <= threshold;
}

static void shrink_to_capacity(struct advisor *advisor, unsigned m) {
    struct miniature *miniature = &advisor->miniatures[m];
    while (miniature->used_bytes > miniature->capacity_bytes) {
        if (miniature->sweep_left == 0)
            sample_threshold(advisor, miniature);
        if (sweep(miniature) &&
            (miniature->overfull || !is_pinned(advisor, miniature, miniature->hand)))
            evict(advisor, m, miniature->hand);
    }
}

/* ---- The interface ---- */

struct advisor *advisor_create(uint64_t cache_bytes) {
    struct advisor *advisor = memory_new(1, sizeof *advisor);
    if (!advisor)
        return NULL;
    size_t rows = 0, extra = 1 + LOOKUP_ROWS;
    for (unsigned m = 0; m < MINIATURES; m++)
        rows += designs[m].rows;
    advisor->entries = memory_new(rows + extra, sizeof *advisor->entries);
    advisor->place_memory = memory_new(2 * (rows + MINIATURES * extra), sizeof(uint32_t));
    if (!advisor->entries || !advisor->place_memory) {
        advisor_destroy(advisor);
        return NULL;
    }
    advisor->cache_bytes = max_u64(cache_bytes, 8);
    uint32_t *memory = advisor->place_memory;
    for (unsigned m = 0; m < MINIATURES; m++) {
        struct miniature *miniature = &advisor->miniatures[m];
        policy_init(&miniature->policy);
        if (designs[m].half_life > 0)
            miniature->policy.half_life = designs[m].half_life;
        miniature->capacity_bytes = advisor->cache_bytes * designs[m].eighths / 8;
        miniature->unit_bytes = divide_up(miniature->capacity_bytes, designs[m].rows);
        size_t places = designs[m].rows + extra;
        miniature->heats = memory;
        miniature->entries = memory + places;
        memory += 2 * places;
    }
    return advisor;
}

void advisor_destroy(struct advisor *advisor) {
    if (!advisor)
        return;
    free(advisor->entries);
    free(advisor->place_memory);
    free(advisor);
}

void advisor_observe(struct advisor *advisor, uint32_t table, uint32_t slot_bytes,
                     const uint64_t *keys, const uint32_t *uses, uint32_t count) {
    uint64_t limit = UINT64_MAX / bytes_stood_for(&advisor->miniatures[0], slot_bytes) * slot_bytes;
    uint64_t salt = (table + UINT64_C(1)) * 0xd6e8feb86659fd93;
    for (uint32_t i = 0; i < count; i++) {
        /* One multiplication spreads runs of keys more evenly than chance would. */
        uint64_t hash = keys[i] * 0x9e3779b97f4a7c15 + salt;
        if (__builtin_expect(hash <= limit, 0) && advisor->lookup_samples < LOOKUP_ROWS) {
            uint32_t at = advisor->lookup_samples++;
            if (at < LOOKUP_ROWS)
                advisor->samples[at] =
                    (struct sampled_row){hash, slot_bytes, uses[i + 1] - uses[i]};
        }
    }
    advisor->lookup_rows += count;
    advisor->lookup_bytes += (uint64_t)count * slot_bytes;
}

/* The present half-life stays unless another is clearly better, as none is while all rows fit. */
static double best_half_life(const struct advisor *advisor, double present) {
    double best = present, fewest = INFINITY;
    for (unsigned m = ADVISOR_POINTS; m < MINIATURES; m++) {
        const struct miniature *trial = &advisor->miniatures[m];
        double misses = trial->misses * (trial->policy.half_life == present ? 0.998 : 1);
        if (misses < fewest) {
            fewest = misses;
            best = trial->policy.half_life;
        }
    }
    return fewest < 1 ? present : best;
}

void advisor_end_lookup(struct advisor *advisor, struct policy *policy) {
    for (uint64_t i = 0, count = min_u64(advisor->lookup_samples, LOOKUP_ROWS); i < count; i++)
        replay_row(advisor, advisor->samples[i].hash, advisor->samples[i].slot_bytes,
                   advisor->samples[i].uses);
    advisor->rows += (double)advisor->lookup_rows;
    policy->half_life = best_half_life(advisor, policy->half_life);
    double turns = (double)advisor->lookup_bytes / (double)advisor->cache_bytes;
    double advice_kept = exp2(-turns / advice_memory), trial_kept = exp2(-turns / trial_memory);
    advisor->rows *= advice_kept;
    for (unsigned m = 0; m < MINIATURES; m++) {
        struct miniature *miniature = &advisor->miniatures[m];
        shrink_to_capacity(advisor, m);
        if (m < ADVISOR_POINTS)
            miniature->policy.half_life = policy->half_life;
        miniature->misses *= m < ADVISOR_POINTS ? advice_kept : trial_kept;
        policy_advance(&miniature->policy, advisor->lookup_bytes, miniature->capacity_bytes);
    }
    advisor->lookup++;
    advisor->lookup_samples = 0;
    advisor->lookup_rows = 0;
    advisor->lookup_bytes = 0;
}

uint32_t advisor_curve(const struct advisor *advisor, embc_advice *points, uint32_t capacity) {
    uint32_t count = advisor->sampled ? (uint32_t)min_u64(capacity, ADVISOR_POINTS) : 0;
    for (uint32_t m = 0; m < count; m++) {
        /* Misses are spread over many rows and sample well. Hits are not: it matters whether the
         * few hottest rows were sampled. So hits are taken to be all the rest. */
        const struct miniature *miniature = &advisor->miniatures[m];
        points[m].cache_bytes = miniature->capacity_bytes;
        points[m].hit_rate = fmax(0, 1 - miniature->misses / advisor->rows);
    }
    return count;
}
