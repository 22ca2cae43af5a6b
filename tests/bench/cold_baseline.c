/* The "cold" benchmark's baseline: the documented policy of FBGEMM's SSD tier, on stock RocksDB.
 *
 *     cold_baseline FOLDER ROWS ROW_BYTES MEMTABLE_BYTES
 *
 * It fills 8 shards with all rows, prints "ready", and then answers each `struct order` on its
 * input with the seconds that the storage work took. The 32-way LRU cache holds no data and is run
 * before the clock starts, so each shard's thread then has all its work and waits for no other. */
#include "protocol/base/util.h"

#include <endian.h>
#include <err.h>
#include <inttypes.h>
#include <pthread.h>
#include <rocksdb/c.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { SHARDS = 8, WAYS = 32, XXH3_CHECKSUM = 4 };

enum work {
    WORK_WRITES, /* ages the store, and waits until compaction has caught up */
    WORK_ALL,
};

/* The keys follow, as uint64_t[steps][keys_per_step]. */
struct order {
    uint64_t work;
    uint64_t cache_rows;
    uint64_t steps;
    uint64_t keys_per_step;
};

struct key_list {
    uint64_t *keys;
    size_t count;
};

struct shard_step {
    struct key_list misses;
    struct key_list victims;
};

struct baseline_shard {
    unsigned number;
    const char *folder;
    uint64_t rows; /* of the whole table */
    size_t row_bytes;
    rocksdb_options_t *options;
    rocksdb_t *db;
    rocksdb_column_family_handle_t *family;
    const struct order *order;
    struct shard_step *steps;
};

struct lru_set {
    uint64_t keys[WAYS];
    uint64_t times[WAYS]; /* 0: empty */
};

struct lru {
    struct lru_set *sets;
    uint64_t set_count;
    uint64_t time;
};

static void *checked(void *block) {
    if (!block)
        err(1, "allocating");
    return block;
}

static void check(const char *error) {
    if (error)
        errx(1, "%s", error);
}

static unsigned shard_of(uint64_t key) {
    return (key * 0x9e3779b97f4a7c15 >> 32) % SHARDS;
}

/* ---- The cache ---- */

static void append(struct key_list *list, uint64_t key) {
    if ((list->count & (list->count - 1)) == 0)
        list->keys = checked(reallocarray(list->keys, 2 * list->count + 1, sizeof key));
    list->keys[list->count++] = key;
}

static struct lru_set *set_of(const struct lru *lru, uint64_t key) {
    return &lru->sets[((key ^ key >> 15) * 0xbf58476d1ce4e5b9 >> 32) % lru->set_count];
}

static bool touch(struct lru *lru, uint64_t key) {
    struct lru_set *set = set_of(lru, key);
    for (unsigned way = 0; way < WAYS; way++)
        if (set->keys[way] == key && set->times[way]) {
            set->times[way] = lru->time;
            return true;
        }
    return false;
}

static void plan_step(struct lru *lru, const uint64_t *keys, size_t count,
                      struct baseline_shard *shards, size_t step) {
    lru->time++;
    for (size_t i = 0; i < count; i++)
        touch(lru, keys[i]);
    for (size_t i = 0; i < count; i++) {
        if (touch(lru, keys[i]))
            continue;
        struct lru_set *set = set_of(lru, keys[i]);
        unsigned oldest = 0;
        for (unsigned way = 1; way < WAYS; way++)
            if (set->times[way] < set->times[oldest])
                oldest = way;
        if (set->times[oldest])
            append(&shards[shard_of(set->keys[oldest])].steps[step].victims, set->keys[oldest]);
        append(&shards[shard_of(keys[i])].steps[step].misses, keys[i]);
        set->keys[oldest] = keys[i];
        set->times[oldest] = lru->time;
    }
}

/* ---- The store. A row begins with its key, so that every read is checked. ---- */

static rocksdb_options_t *best_options(uint64_t memtable_bytes) {
    rocksdb_block_based_table_options_t *table = rocksdb_block_based_options_create();
    rocksdb_block_based_options_set_block_size(table, 4096);
    rocksdb_block_based_options_set_no_block_cache(table, true); /* indexes stay in RAM */
    rocksdb_block_based_options_set_checksum(table, XXH3_CHECKSUM);
    rocksdb_block_based_options_set_filter_policy(table,
                                                  rocksdb_filterpolicy_create_bloom_full(10));

    rocksdb_options_t *options = rocksdb_options_create();
    rocksdb_options_set_block_based_table_factory(options, table);
    rocksdb_block_based_options_destroy(table);
    rocksdb_options_set_create_if_missing(options, true);
    rocksdb_options_set_compression(options, rocksdb_no_compression);
    rocksdb_options_set_optimize_filters_for_hits(options, true);
    rocksdb_options_set_use_direct_reads(options, true);
    rocksdb_options_set_use_direct_io_for_flush_and_compaction(options, true);
    rocksdb_options_set_compaction_style(options, rocksdb_universal_compaction);
    rocksdb_options_compaction_readahead_size(options, 2 * MIB);
    rocksdb_options_set_level0_file_num_compaction_trigger(options, 16);
    rocksdb_options_set_level0_slowdown_writes_trigger(options, 48);
    rocksdb_options_set_level0_stop_writes_trigger(options, 64);
    rocksdb_options_set_write_buffer_size(options, memtable_bytes);
    rocksdb_options_set_max_write_buffer_number(options, 3);
    rocksdb_options_set_memtable_prefix_bloom_size_ratio(options, 0.02);
    rocksdb_options_set_memtable_whole_key_filtering(options, true);
    rocksdb_options_set_allow_concurrent_memtable_write(options, false);
    rocksdb_options_set_max_background_jobs(options, SHARDS);
    return options;
}

static void *fill_shard(void *context) {
    struct baseline_shard *shard = context;
    char path[4096], *error = NULL, *row = checked(calloc(1, shard->row_bytes));
    snprintf(path, sizeof path, "%s/%u", shard->folder, shard->number);
    const char *family_name = "default";
    const rocksdb_options_t *options = shard->options;
    shard->db = rocksdb_open_column_families(options, path, 1, &family_name, &options,
                                             &shard->family, &error);
    check(error);

    snprintf(path, sizeof path, "%s/%u.sst", shard->folder, shard->number);
    rocksdb_envoptions_t *file_options = rocksdb_envoptions_create();
    rocksdb_sstfilewriter_t *writer = rocksdb_sstfilewriter_create(file_options, options);
    rocksdb_sstfilewriter_open(writer, path, &error);
    for (uint64_t key = 0; key < shard->rows && !error; key++) {
        if (shard_of(key) != shard->number)
            continue;
        uint64_t name = htobe64(key);
        memcpy(row, &name, sizeof name);
        rocksdb_sstfilewriter_put(writer, row, sizeof name, row, shard->row_bytes, &error);
    }
    check(error);
    rocksdb_sstfilewriter_finish(writer, &error);
    check(error);
    rocksdb_ingestexternalfileoptions_t *ingest = rocksdb_ingestexternalfileoptions_create();
    rocksdb_ingestexternalfileoptions_set_move_files(ingest, true);
    rocksdb_ingest_external_file(shard->db, (const char *[]){path}, 1, ingest, &error);
    check(error);
    rocksdb_ingestexternalfileoptions_destroy(ingest);
    rocksdb_sstfilewriter_destroy(writer);
    rocksdb_envoptions_destroy(file_options);
    free(row);
    return NULL;
}

static int compare_keys(const void *a, const void *b) {
    uint64_t left = *(const uint64_t *)a, right = *(const uint64_t *)b;
    return (left > right) - (left < right);
}

static void sort_into_names(struct key_list *list) {
    qsort(list->keys, list->count, sizeof *list->keys, compare_keys);
    for (size_t i = 0; i < list->count; i++)
        list->keys[i] = htobe64(list->keys[i]);
}

static void write_rows(struct baseline_shard *shard, struct key_list *list) {
    char *error = NULL, *row = checked(calloc(1, shard->row_bytes));
    rocksdb_writebatch_t *batch = rocksdb_writebatch_create();
    sort_into_names(list);
    for (size_t i = 0; i < list->count; i++) {
        memcpy(row, &list->keys[i], sizeof *list->keys);
        rocksdb_writebatch_put(batch, row, sizeof *list->keys, row, shard->row_bytes);
    }
    rocksdb_writeoptions_t *options = rocksdb_writeoptions_create();
    rocksdb_writeoptions_disable_WAL(options, true);
    rocksdb_writeoptions_set_memtable_insert_hint_per_batch(options, true);
    rocksdb_write(shard->db, options, batch, &error);
    check(error);
    rocksdb_writeoptions_destroy(options);
    rocksdb_writebatch_destroy(batch);
    free(row);
}

static void read_rows(struct baseline_shard *shard, struct key_list *list) {
    enum { GROUP = 128 }; /* few enough that their blocks stay in the CPU's cache */
    rocksdb_readoptions_t *options = rocksdb_readoptions_create();
    sort_into_names(list);
    for (size_t first = 0; first < list->count; first += GROUP) {
        size_t count = min_u64(GROUP, list->count - first), sizes[GROUP], size;
        const char *names[GROUP];
        char *errors[GROUP] = {0};
        rocksdb_pinnableslice_t *rows[GROUP];
        for (size_t i = 0; i < count; i++) {
            names[i] = (const char *)&list->keys[first + i];
            sizes[i] = sizeof *list->keys;
        }
        rocksdb_batched_multi_get_cf(shard->db, options, shard->family, count, names, sizes, rows,
                                     errors, true);
        for (size_t i = 0; i < count; i++) {
            check(errors[i]);
            const char *row = rocksdb_pinnableslice_value(rows[i], &size);
            if (size != shard->row_bytes || memcmp(row, names[i], sizes[i]) != 0)
                errx(1, "row %" PRIu64 " is wrong or missing", be64toh(list->keys[first + i]));
            rocksdb_pinnableslice_destroy(rows[i]);
        }
    }
    rocksdb_readoptions_destroy(options);
}

static bool is_compacting(const struct baseline_shard *shard) {
    uint64_t compactions = 0, flushes = 0;
    rocksdb_property_int(shard->db, "rocksdb.num-running-compactions", &compactions);
    rocksdb_property_int(shard->db, "rocksdb.num-running-flushes", &flushes);
    return compactions + flushes > 0;
}

static void *run_shard(void *context) {
    struct baseline_shard *shard = context;
    for (size_t i = 0; i < shard->order->steps; i++) {
        struct shard_step *step = &shard->steps[i];
        if (step->victims.count)
            write_rows(shard, &step->victims);
        if (shard->order->work == WORK_ALL && step->misses.count)
            read_rows(shard, &step->misses);
        free(step->victims.keys);
        free(step->misses.keys);
    }
    while (shard->order->work == WORK_WRITES && is_compacting(shard))
        usleep(10000);
    free(shard->steps);
    return NULL;
}

/* ---- Orders ---- */

static void on_every_shard(struct baseline_shard *shards, void *(*job)(void *)) {
    pthread_t threads[SHARDS];
    for (unsigned i = 0; i < SHARDS; i++)
        if (pthread_create(&threads[i], NULL, job, &shards[i]) != 0)
            errx(1, "cannot start a thread");
    for (unsigned i = 0; i < SHARDS; i++)
        pthread_join(threads[i], NULL);
}

static double carry_out(const struct order *order, struct lru *lru, struct baseline_shard *shards) {
    if (!lru->sets || lru->set_count != order->cache_rows / WAYS) {
        free(lru->sets);
        lru->set_count = order->cache_rows / WAYS;
        lru->sets = checked(calloc(lru->set_count, sizeof *lru->sets));
    }
    for (unsigned i = 0; i < SHARDS; i++) {
        shards[i].order = order;
        shards[i].steps = checked(calloc(order->steps, sizeof *shards[i].steps));
    }
    uint64_t *keys = checked(calloc(order->keys_per_step, sizeof *keys));
    for (size_t step = 0; step < order->steps; step++) {
        if (fread(keys, sizeof *keys, order->keys_per_step, stdin) != order->keys_per_step)
            errx(1, "the keys end early");
        plan_step(lru, keys, order->keys_per_step, shards, step);
    }
    free(keys);
    uint64_t start = monotonic_ns();
    on_every_shard(shards, run_shard);
    return (double)(monotonic_ns() - start) / 1e9;
}

int main(int argc, char **argv) {
    if (argc != 5)
        errx(2, "arguments: FOLDER ROWS ROW_BYTES MEMTABLE_BYTES");
    struct baseline_shard shards[SHARDS];
    rocksdb_options_t *options = best_options(strtoull(argv[4], NULL, 10));
    for (unsigned i = 0; i < SHARDS; i++)
        shards[i] = (struct baseline_shard){.number = i,
                                            .folder = argv[1],
                                            .rows = strtoull(argv[2], NULL, 10),
                                            .row_bytes = strtoull(argv[3], NULL, 10),
                                            .options = options};
    on_every_shard(shards, fill_shard);
    setlinebuf(stdout);
    puts("ready");

    struct lru lru = {0};
    struct order order;
    while (fread(&order, sizeof order, 1, stdin) == 1)
        printf("%.6f\n", carry_out(&order, &lru, shards));
    _exit(0); /* the store is scratch, and closing it would wait for a flush */
}
