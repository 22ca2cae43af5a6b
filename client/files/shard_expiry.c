#include "client/files/shard_expiry.h"

#include "client/files/lists.h"

#include <inttypes.h>

struct shard_watermarks *shard_expiry_of(const struct shard_expiry *expiry, uint64_t source) {
    for (uint32_t i = 0; i < expiry->count; i++)
        if (expiry->shards[i].source == source)
            return &expiry->shards[i];
    return NULL;
}

static embc_status list_marks(struct shard_expiry *expiry, const struct import_marks *marks,
                              uint64_t table, embc_error *error) {
    for (uint32_t i = 0; i < marks->count; i++) {
        const struct import_mark *mark = &marks->items[i];
        if (mark->table != table || !mark->source || shard_expiry_of(expiry, mark->source))
            continue;
        if (!list_grow(&expiry->shards, expiry->count, sizeof *expiry->shards))
            return FAIL_NO_MEMORY(error, "an import");
        expiry->shards[expiry->count++] = (struct shard_watermarks){
            .source = mark->source, .has_key = mark->flags & MARK_HAS_KEY, .key = mark->key};
    }
    return EMBC_OK;
}

embc_status shard_expiry_list(struct shard_expiry *expiry, const struct chain *chain,
                              const char *table, bool fresh, embc_error *error) {
    TRY(list_marks(expiry, &chain->marks, mark_table(table), error));
    return fresh ? EMBC_OK
                 : list_marks(expiry, &chain->model.history.marks, mark_table(table), error);
}

static uint32_t owner_of(const struct shard_expiry *expiry, uint64_t key) {
    int64_t owner;
    embc_shard_of(&key, 1, expiry->on_one_shard ? 1 : expiry->count, &owner);
    return (uint32_t)owner;
}

static int by_number(const void *left, const void *right) {
    uint32_t a = ((const struct shard_watermarks *)left)->number;
    uint32_t b = ((const struct shard_watermarks *)right)->number;
    return (a > b) - (a < b);
}

embc_status shard_expiry_number(struct shard_expiry *expiry, const char *table, embc_error *error) {
    uint32_t with_keys = 0;
    for (uint32_t i = 0; i < expiry->count; i++)
        with_keys += expiry->shards[i].has_key;
    expiry->on_one_shard = with_keys == 1;
    for (struct shard_watermarks *shard = expiry->shards; shard < expiry->shards + expiry->count;
         shard++)
        shard->number = shard->has_key ? owner_of(expiry, shard->key) : UINT32_MAX;
    qsort(expiry->shards, expiry->count, sizeof *expiry->shards, by_number);
    for (uint32_t i = 1; i < expiry->count && expiry->shards[i].has_key; i++)
        if (expiry->shards[i].number == expiry->shards[i - 1].number)
            return FAIL(error, EMBC_CONFLICT,
                        "table \"%s\" has rows from %u sources that are not all the shards of one "
                        "job, so it is not known which of them have expired; import a full export "
                        "of each shard with replace",
                        table, expiry->count);
    return EMBC_OK;
}

static bool is_below(const struct shard_watermarks *shard, uint64_t key, uint64_t stamp,
                     bool waits) {
    return age_is_below(key, stamp, waits ? shard->expiry.waiting : shard->expiry.rows);
}

bool shard_expiry_ends(const struct shard_expiry *expiry, uint64_t key, uint64_t stamp,
                       bool waits) {
    const struct shard_watermarks *shard =
        bsearch(&(struct shard_watermarks){.number = owner_of(expiry, key)}, expiry->shards,
                expiry->count, sizeof *shard, by_number);
    return shard && (shard->renewed || is_below(shard, key, stamp, waits));
}

embc_status shard_expiry_admits(const struct shard_expiry *expiry, uint64_t source, uint64_t key,
                                uint64_t stamp, bool waits, bool *alive, embc_error *error) {
    const struct shard_watermarks *shard = shard_expiry_of(expiry, source);
    *alive = !shard || !is_below(shard, key, stamp, waits);
    if (shard && shard->has_key && shard->number != owner_of(expiry, key))
        return FAIL(error, EMBC_CONFLICT,
                    "key %" PRId64 " does not belong to its source, if the model's %u sources are "
                    "all the shards of one job; so it is not known which rows have expired",
                    (int64_t)key, expiry->count);
    return EMBC_OK;
}
