#include "daemon/plan/dedup.h"

#include "daemon/cache/hash.h"
#include "protocol/base/util.h"

#include <stdbool.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))

enum {
    /* Most parts have few enough rows for 16-bit entries, whose table stays in a core's cache. */
    NARROW_ENTRIES = 1 << 17,
    NARROW_ROWS = NARROW_ENTRIES / 2 - 1,
    HASH_AHEAD = 16,
    STREAM_AHEAD = 256,
    LINE_ENTRIES = 16,
    SCATTER_USES = 256,
};

uint64_t dedup_table_size(uint32_t key_count) {
    return UINT64_C(1) << log2_up(3 * (uint64_t)key_count + 2);
}

/* Open addressing, from a key to its row. An empty entry is all ones. */
struct row_table {
    void *entries;
    bool narrow;
    uint64_t size;
    unsigned shift;
    uint64_t seed;
};

INLINE struct row_table empty_table(void *memory, bool narrow, uint64_t size, uint64_t seed) {
    memset(memory, 0xff, size * (narrow ? sizeof(uint16_t) : sizeof(uint32_t)));
    return (struct row_table){memory, narrow, size, 64 - log2_up(size), seed};
}

INLINE uint32_t home_of(const struct row_table *table, uint64_t key) {
    uint32_t at = (uint32_t)(hash_key(key, table->seed) >> table->shift);
    __builtin_prefetch((char *)table->entries + at * (table->narrow ? (size_t)2 : 4));
    return at;
}

/* Linear probing. Gives the key's row, which is `next` if the key is new. The CPU cannot predict
 * whether it is, so that has no branch: an empty entry reads as row `next`, whose key is set to
 * this one beforehand. Only a collision branches. */
INLINE uint32_t enter(const struct row_table *table, uint64_t at, uint64_t key, uint32_t next,
                      uint64_t *restrict distinct) {
    uint16_t *narrow = table->entries;
    uint32_t *wide = table->entries;
    distinct[next] = key;
    uint32_t row = min_u64(table->narrow ? narrow[at] : wide[at], next);
    while (__builtin_expect(distinct[row] != key, 0)) {
        at = (at + 1) & (table->size - 1);
        row = min_u64(table->narrow ? narrow[at] : wide[at], next);
    }
    if (table->narrow)
        narrow[at] = row;
    else
        wide[at] = row;
    return row;
}

/* Goes on from key `done` until the table is full, and returns where it stopped. A key's entry in
 * `rows` holds its home in the table from when that is prefetched until its turn comes. */
INLINE size_t enter_keys(const struct row_table *table, const struct dedup *d, size_t done,
                         uint32_t *row_count) {
    const volatile uint64_t *source = d->source;
    uint64_t *keys = d->keys;
    uint64_t *distinct = d->distinct;
    uint32_t *rows = d->rows;
    size_t count = d->count;
    uint32_t next = *row_count;
    for (size_t i = done; i < min_u64(done + HASH_AHEAD, count); i++)
        rows[i] = home_of(table, keys[i] = source[i]);
    for (; done < count && (!table->narrow || next < NARROW_ROWS); done++) {
        size_t later = done + HASH_AHEAD;
        if (later < count) {
            __builtin_prefetch((const uint64_t *)source + done + STREAM_AHEAD);
            rows[later] = home_of(table, keys[later] = source[later]);
        }
        uint32_t row = rows[done] = enter(table, rows[done], keys[done], next, distinct);
        next += row == next;
    }
    *row_count = next;
    return done;
}

uint32_t dedup_keys(const struct dedup *d) {
    uint64_t size = dedup_table_size(d->count);
    uint32_t row_count = 0;
    struct row_table table =
        empty_table(d->table, true, min_u64(2 * size, NARROW_ENTRIES), d->seed);
    size_t done = enter_keys(&table, d, 0, &row_count);
    if (done == d->count)
        return row_count;
    table = empty_table(d->table, false, size, d->seed);
    for (uint32_t row = 0; row < row_count; row++)
        enter(&table, home_of(&table, d->distinct[row]), d->distinct[row], row, d->distinct);
    enter_keys(&table, d, done, &row_count);
    return row_count;
}

/* Places uses `begin` to `end`, which come before all that have been placed. Their lines are
 * fetched while the positions are worked out, since stores wait for theirs one after another. */
static void scatter(const struct transpose *t, size_t begin, size_t end) {
    const uint32_t *restrict rows = t->rows + begin;
    uint32_t *restrict starts = t->starts;
    const struct use_arrays in = t->in;
    const struct use_arrays out = t->out;
    size_t count = end - begin;
    uint32_t to[SCATTER_USES];
    for (size_t i = count; i-- > 0;) {
        to[i] = --starts[rows[i]];
        prefetch_to_write(&out.bags[to[i]]);
    }
    for (size_t i = 0; i < count; i++)
        out.bags[to[i]] = in.bags[begin + i];
    for (size_t i = 0; out.features && i < count; i++)
        out.features[to[i]] = in.features[begin + i];
    for (size_t i = 0; out.scales && i < count; i++)
        out.scales[to[i]] = in.scales[begin + i];
}

/* The scatter would wait for each line of its output in turn, so they are fetched meanwhile. */
static void count_uses(const struct transpose *t) {
    const uint32_t *restrict rows = t->rows;
    uint32_t *restrict starts = memset(t->starts, 0, t->row_count * sizeof *starts);
    for (size_t line = 0, count = t->count; line < count; line += LINE_ENTRIES) {
        __builtin_prefetch(rows + line + STREAM_AHEAD);
        if (t->out.bags)
            prefetch_to_write(t->out.bags + t->first_use + line);
        for (size_t i = line; i < min_u64(line + LINE_ENTRIES, count); i++)
            starts[rows[i]]++;
    }
}

uint32_t dedup_transpose(const struct transpose *t) {
    count_uses(t);

    /* With a transpose, each start is at first its row's end, and moves back as uses are placed. */
    uint32_t *starts = t->starts;
    uint32_t most = 0;
    uint32_t total = t->first_use;
    for (size_t row = 0, count = t->row_count; row < count; row++) {
        uint32_t uses = starts[row];
        most = uses > most ? uses : most;
        starts[row] = t->out.bags ? total + uses : total;
        total += uses;
    }

    uint32_t *rows = t->rows;
    uint32_t first_row = t->first_row;
    for (size_t end = t->count, begin; end > 0; end = begin) {
        begin = end - min_u64(end, SCATTER_USES);
        if (t->out.bags)
            scatter(t, begin, end);
        for (size_t i = begin; i < end; i++)
            rows[i] += first_row;
    }
    return most;
}
