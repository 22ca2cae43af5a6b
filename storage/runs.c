#include "storage/runs.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

enum { BUCKETS = 1024, TRIM_BYTES = 16 << 20 };

struct run {
    struct runs *runs;
    struct run_facts facts;
    uint64_t holders; /* under the lock */
    bool durable, leftover;
    LIST_ENTRY(run) bucket; /* or among the spares */
};

struct runs {
    struct io *io;
    pthread_mutex_t lock;
    uint64_t last_id;
    bool deleting;
    LIST_HEAD(, run) buckets[BUCKETS], spares;
    uint64_t held_bytes, most_held_bytes, spare_bytes, leftovers;
    void (*on_spare)(void *context);
    void *context;
    char directory[];
};

struct runs *runs_create(struct io *io, const char *directory, void (*on_spare)(void *),
                         void *context) {
    size_t size = strlen(directory) + 1;
    struct runs *runs = memory_new(1, sizeof *runs + size);
    if (!runs)
        return NULL;
    runs->io = io;
    runs->on_spare = on_spare;
    runs->context = context;
    pthread_mutex_init(&runs->lock, NULL);
    memcpy(runs->directory, directory, size);
    return runs;
}

static struct run *held(struct runs *runs, uint64_t id) {
    struct run *run;
    LIST_FOREACH(run, &runs->buckets[id % BUCKETS], bucket) {
        if (run->facts.id == id)
            break;
    }
    return run;
}

/* ---- Spares ---- */

static void add_spare(struct runs *runs, struct run *spare) {
    pthread_mutex_lock(&runs->lock);
    LIST_INSERT_HEAD(&runs->spares, spare, bucket);
    runs->spare_bytes += spare->facts.size;
    runs->leftovers += spare->leftover;
    pthread_mutex_unlock(&runs->lock);
}

/* One that has another name, as in a backup made with hard links, must not be changed. */
static bool may_change(const struct run *spare) {
    struct stat about;
    return lstat(run_path(spare).text, &about) == 0 && S_ISREG(about.st_mode) &&
           about.st_uid == geteuid() && (about.st_mode & S_IWUSR) &&
           (about.st_nlink == 1 || fault_sabotaged("link-check"));
}

/* The newest that suits, or NULL. If that may not be changed, it is deleted. */
static struct run *take_spare(struct runs *runs, bool leftover, uint64_t most_bytes) {
    pthread_mutex_lock(&runs->lock);
    struct run *spare;
    LIST_FOREACH(spare, &runs->spares, bucket) {
        if (spare->leftover == leftover && spare->facts.size <= most_bytes)
            break;
    }
    if (spare) {
        LIST_REMOVE(spare, bucket);
        runs->spare_bytes -= spare->facts.size;
        runs->leftovers -= leftover;
    }
    pthread_mutex_unlock(&runs->lock);
    if (spare && !may_change(spare)) {
        unlink(run_path(spare).text);
        free(spare);
        return NULL;
    }
    return spare;
}

void runs_trim(struct runs *runs) {
    struct run *spare = take_spare(runs, runs_usage(runs).has_leftovers, UINT64_MAX);
    if (!spare)
        return;
    struct path path = run_path(spare);
    spare->facts.size -= min_u64(spare->facts.size, TRIM_BYTES);
    if (spare->facts.size && truncate(path.text, (off_t)spare->facts.size) == 0) {
        add_spare(runs, spare);
        return;
    }
    unlink(path.text);
    free(spare);
    fault_point("spare.deleted");
}

static void reuse_spare(struct run *run, uint64_t likely_bytes) {
    struct run *spare = take_spare(run->runs, false, likely_bytes + TRIM_BYTES);
    if (!spare)
        return;
    if (rename(run_path(spare).text, run_path(run).text) != 0)
        unlink(run_path(spare).text);
    free(spare);
    fault_point("spare.reused");
}

struct runs_usage runs_usage(struct runs *runs) {
    pthread_mutex_lock(&runs->lock);
    struct runs_usage usage = {runs->held_bytes, runs->most_held_bytes, runs->spare_bytes,
                               !LIST_EMPTY(&runs->spares), runs->leftovers > 0};
    pthread_mutex_unlock(&runs->lock);
    return usage;
}

static void sweep_file(struct runs *runs, uint64_t id, const char *path) {
    struct run *spare = memory_new(1, sizeof *spare);
    struct stat about;
    if (spare && stat(path, &about) == 0) {
        *spare = (struct run){
            .runs = runs, .facts = {.id = id, .size = (uint64_t)about.st_size}, .leftover = true};
        add_spare(runs, spare);
    } else {
        free(spare);
        unlink(path);
    }
    fault_point("open.sweeping");
}

/* ---- All runs ---- */

void runs_sweep(struct runs *runs, const struct listing *listing, bool keep) {
    for (int i = 0; i < listing->count; i++) {
        const char *name = listing->entries[i]->d_name;
        uint64_t id = strtoull(name, NULL, 10);
        struct path path = path_of("%s/%s", runs->directory, name);
        if (strcmp(path.text, run_path(&(struct run){.runs = runs, .facts.id = id}).text) != 0)
            continue;
        runs->last_id = max_u64(runs->last_id, id);
        if (!keep && !held(runs, id))
            sweep_file(runs, id, path.text);
    }
    runs->deleting = true;
}

void runs_keep_files(struct runs *runs) {
    runs->deleting = false;
}

void runs_destroy(struct runs *runs) {
    if (!runs)
        return;
    for (size_t i = 0; i < BUCKETS; i++)
        assert(LIST_EMPTY(&runs->buckets[i]));
    while (!LIST_EMPTY(&runs->spares))
        runs_trim(runs);
    pthread_mutex_destroy(&runs->lock);
    free(runs);
}

struct io *runs_io(const struct runs *runs) {
    return runs->io;
}

/* ---- One run ---- */

static void count_held(struct runs *runs, uint64_t bytes) {
    runs->held_bytes += bytes;
    runs->most_held_bytes = max_u64(runs->most_held_bytes, runs->held_bytes);
}

static struct run *add(struct runs *runs, struct run_facts facts, bool durable) {
    struct run *run = memory_new(1, sizeof *run);
    if (!run)
        return NULL;
    *run = (struct run){.runs = runs, .facts = facts, .holders = 1, .durable = durable};
    LIST_INSERT_HEAD(&runs->buckets[facts.id % BUCKETS], run, bucket);
    runs->last_id = max_u64(runs->last_id, facts.id);
    count_held(runs, facts.size);
    return run;
}

struct run *run_new(struct runs *runs, uint64_t likely_bytes) {
    pthread_mutex_lock(&runs->lock);
    struct run *run = add(runs, (struct run_facts){.id = runs->last_id + 1}, false);
    pthread_mutex_unlock(&runs->lock);
    if (run)
        reuse_spare(run, likely_bytes);
    return run;
}

struct run *run_find(struct runs *runs, struct run_facts facts) {
    pthread_mutex_lock(&runs->lock);
    struct run *run = held(runs, facts.id);
    if (run)
        run->holders++;
    else
        run = add(runs, facts, true);
    pthread_mutex_unlock(&runs->lock);
    return run;
}

struct run *run_hold(struct run *run) {
    pthread_mutex_lock(&run->runs->lock);
    run->holders++;
    pthread_mutex_unlock(&run->runs->lock);
    return run;
}

void run_release(struct run *run) {
    if (!run)
        return;
    struct runs *runs = run->runs;
    pthread_mutex_lock(&runs->lock);
    bool last = --run->holders == 0;
    if (last) {
        LIST_REMOVE(run, bucket);
        runs->held_bytes -= run->facts.size;
    }
    pthread_mutex_unlock(&runs->lock);
    if (!last)
        return;
    if (runs->deleting && run->facts.size) {
        add_spare(runs, run);
        runs->on_spare(runs->context);
        return;
    }
    if (runs->deleting) /* it was never finished, and may be what filled the disk */
        unlink(run_path(run).text);
    free(run);
}

struct path run_path(const struct run *run) {
    return path_of("%s/%06" PRIu64 ".sst", run->runs->directory, run->facts.id);
}

struct run_facts run_facts(const struct run *run) {
    return run->facts;
}

void run_set_facts(struct run *run, struct run_facts facts) {
    pthread_mutex_lock(&run->runs->lock);
    run->facts.size = facts.size;
    run->facts.checksum = facts.checksum;
    run->facts.table_bytes = facts.table_bytes;
    run->facts.tail_checksum = facts.tail_checksum;
    count_held(run->runs, facts.size);
    bool has_spares = !LIST_EMPTY(&run->runs->spares);
    pthread_mutex_unlock(&run->runs->lock);
    if (has_spares)
        run->runs->on_spare(run->runs->context);
}

embc_status run_sync(struct run *run, embc_error *error) {
    if (!run->durable)
        TRY(disk_sync(run_path(run).text, "sync-run", error));
    run->durable = true;
    return EMBC_OK;
}

embc_status run_check_size(const struct run *run, embc_error *error) {
    struct path path = run_path(run);
    struct stat about;
    if (stat(path.text, &about) != 0)
        return disk_fail(error, errno, "read", path.text);
    if ((uint64_t)about.st_size != run->facts.size)
        return FAIL(error, EMBC_CORRUPT, "%s is damaged: it has %" PRIu64 " bytes, not %" PRIu64,
                    path.text, (uint64_t)about.st_size, run->facts.size);
    return EMBC_OK;
}

embc_status run_check_tail(const struct run *run, struct file *file, embc_error *error) {
    char tail[RUN_TAIL_BYTES];
    size_t bytes = min_u64(run->facts.table_bytes, sizeof tail);
    struct file_read read = {file, run->facts.table_bytes - bytes, bytes, tail, 0};
    file_read(&read, 1);
    if (read.error)
        return disk_fail(error, read.error, "read", run_path(run).text);
    if (XXH3_64bits(tail, read.size) != run->facts.tail_checksum)
        return FAIL(error, EMBC_CORRUPT,
                    "%s is damaged: its table's end does not match its checksum",
                    run_path(run).text);
    return EMBC_OK;
}

static int hash_file(struct file *file, XXH3_state_t *hash) {
    char buffer[64 << 10];
    struct file_read read = {.file = file, .size = sizeof buffer, .buffer = buffer};
    XXH3_64bits_reset(hash);
    for (; read.size == sizeof buffer && !read.error; read.offset += read.size) {
        readahead_read(&read);
        XXH3_64bits_update(hash, buffer, read.error ? 0 : read.size);
    }
    return read.error;
}

embc_status run_verify(const struct run *run, struct progress progress, embc_error *error) {
    TRY(run_check_size(run, error));
    struct path path = run_path(run);
    struct readahead *ahead = readahead_create(run->runs->io, 1, progress);
    XXH3_state_t *hash = XXH3_createState();
    struct file *file = NULL;
    int number = ahead && hash ? file_open(run->runs->io, path.text, &file) : ENOMEM;
    readahead_use(ahead);
    if (!number)
        number = hash_file(file, hash);
    readahead_use(NULL);
    bool matches = !number && XXH3_64bits_digest(hash) == run->facts.checksum;
    readahead_destroy(ahead);
    file_close(file);
    XXH3_freeState(hash);
    if (number)
        return disk_fail(error, number, "read", path.text);
    if (!matches)
        return FAIL(error, EMBC_CORRUPT, "%s is damaged: its checksum does not match", path.text);
    return EMBC_OK;
}
