#include "storage/sst/sst_file.h"

#include "protocol/base/fault.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/io/recycler.h"

#include <assert.h>
#include <dirent.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <sys/stat.h>
#include <unistd.h>

enum { BUCKETS = 1024 };

struct sst_file {
    struct sst_registry *registry;
    struct sst_metadata metadata; /* the size is 0 until the file is finished */
    uint64_t references;          /* under the registry's lock */
    struct sst_notes notes;       /* likewise */
    LIST_ENTRY(sst_file) bucket;
};

struct sst_registry {
    struct io *io;
    struct recycler *recycler;
    void (*on_garbage)(void *context);
    void *context;
    bool deleting; /* changes only while the model opens or closes, when one thread has it */

    pthread_mutex_t lock;
    uint64_t last_id;
    LIST_HEAD(, sst_file) buckets[BUCKETS]; /* a hash table by id of the files with references */
    struct sst_usage usage;
    char directory[];
};

static struct path path_for(const struct sst_registry *registry, uint64_t id) {
    return path_of("%s/%06" PRIu64 ".sst", registry->directory, id);
}

static struct sst_file *find(struct sst_registry *registry, uint64_t id) {
    struct sst_file *file;
    LIST_FOREACH(file, &registry->buckets[id % BUCKETS], bucket) {
        if (file->metadata.id == id)
            break;
    }
    return file;
}

/* ---- The registry ---- */

struct sst_registry *sst_registry_create(struct io *io, const char *directory,
                                         void (*on_garbage)(void *), void *context) {
    size_t size = strlen(directory) + 1;
    struct sst_registry *registry = memory_new(1, sizeof *registry + size);
    if (!registry || !(registry->recycler = recycler_create())) {
        free(registry);
        return NULL;
    }
    registry->io = io;
    registry->on_garbage = on_garbage;
    registry->context = context;
    pthread_mutex_init(&registry->lock, NULL);
    memcpy(registry->directory, directory, size);
    return registry;
}

void sst_registry_destroy(struct sst_registry *registry) {
    if (!registry)
        return;
    for (size_t i = 0; i < BUCKETS; i++)
        assert(LIST_EMPTY(&registry->buckets[i]));
    assert(registry->usage.referenced_bytes == 0);
    recycler_destroy(registry->recycler);
    pthread_mutex_destroy(&registry->lock);
    free(registry);
}

static void recycle_orphan(struct sst_registry *registry, const char *path) {
    struct stat about;
    if (stat(path, &about) == 0)
        recycler_add(registry->recycler, path, (uint64_t)about.st_size, true);
    else
        unlink(path);
    fault_point("open.sweeping");
}

/* 0 if the name is not that of an SST file. */
static uint64_t id_in(const struct sst_registry *registry, const char *name) {
    uint64_t id = strtoull(name, NULL, 10);
    struct path path = path_of("%s/%s", registry->directory, name);
    return strcmp(path.text, path_for(registry, id).text) == 0 ? id : 0;
}

void sst_registry_sweep(struct sst_registry *registry, const struct listing *listing) {
    for (int i = 0; i < listing->count; i++) {
        uint64_t id = id_in(registry, listing->entries[i]->d_name);
        registry->last_id = max_u64(registry->last_id, id);
        if (id && !find(registry, id))
            recycle_orphan(registry, path_for(registry, id).text);
    }
    registry->deleting = true;
}

void sst_registry_keep_files(struct sst_registry *registry) {
    registry->deleting = false;
}

struct io *sst_registry_io(const struct sst_registry *registry) {
    return registry->io;
}

struct recycler *sst_registry_recycler(const struct sst_registry *registry) {
    return registry->recycler;
}

struct sst_usage sst_registry_usage(struct sst_registry *registry) {
    pthread_mutex_lock(&registry->lock);
    struct sst_usage usage = registry->usage;
    pthread_mutex_unlock(&registry->lock);
    return usage;
}

/* ---- One file ---- */

static void count_bytes(struct sst_usage *usage, uint64_t bytes) {
    usage->referenced_bytes += bytes;
    usage->peak_bytes = max_u64(usage->peak_bytes, usage->referenced_bytes);
}

static struct sst_file *add(struct sst_registry *registry, struct sst_metadata metadata,
                            bool durable) {
    struct sst_file *file = memory_new(1, sizeof *file);
    if (!file)
        return NULL;
    *file = (struct sst_file){
        .registry = registry, .metadata = metadata, .references = 1, .notes.durable = durable};
    LIST_INSERT_HEAD(&registry->buckets[metadata.id % BUCKETS], file, bucket);
    registry->last_id = max_u64(registry->last_id, metadata.id);
    registry->usage.files++;
    count_bytes(&registry->usage, metadata.size);
    return file;
}

struct sst_file *sst_file_new(struct sst_registry *registry, uint64_t likely_bytes) {
    assert(registry->deleting); /* before the sweep, the next id may be that of a file on disk */
    pthread_mutex_lock(&registry->lock);
    struct sst_file *file =
        add(registry, (struct sst_metadata){.id = registry->last_id + 1}, false);
    pthread_mutex_unlock(&registry->lock);
    if (file && likely_bytes)
        recycler_reuse(registry->recycler, sst_file_path(file).text, likely_bytes);
    return file;
}

struct sst_file *sst_file_find(struct sst_registry *registry, struct sst_metadata metadata) {
    pthread_mutex_lock(&registry->lock);
    struct sst_file *file = find(registry, metadata.id);
    if (file)
        file->references++;
    else
        file = add(registry, metadata, true);
    if (file && !file->metadata.table_bytes && metadata.table_bytes) { /* see sst_file_named() */
        registry->usage.referenced_bytes += metadata.size - file->metadata.size;
        file->metadata = metadata;
    }
    pthread_mutex_unlock(&registry->lock);
    return file;
}

embc_status sst_file_named(struct sst_registry *registry, const char *name, struct sst_file **file,
                           embc_error *error) {
    struct sst_metadata metadata = {.id = id_in(registry, name)};
    *file = NULL;
    if (!metadata.id)
        return EMBC_OK;
    metadata.size = disk_usage(path_for(registry, metadata.id).text);
    *file = sst_file_find(registry, metadata);
    return *file ? EMBC_OK : FAIL_NO_MEMORY(error, "the list of SST files");
}

struct sst_file *sst_file_ref(struct sst_file *file) {
    pthread_mutex_lock(&file->registry->lock);
    assert(file->references > 0);
    file->references++;
    pthread_mutex_unlock(&file->registry->lock);
    return file;
}

void sst_file_unref(struct sst_file *file) {
    if (!file)
        return;
    struct sst_registry *registry = file->registry;
    pthread_mutex_lock(&registry->lock);
    assert(file->references > 0);
    bool last = --file->references == 0;
    if (last) {
        LIST_REMOVE(file, bucket);
        registry->usage.files--;
        registry->usage.referenced_bytes -= file->metadata.size;
    }
    pthread_mutex_unlock(&registry->lock);
    if (!last)
        return;
    if (registry->deleting && file->metadata.size) {
        recycler_add(registry->recycler, sst_file_path(file).text, file->metadata.size, false);
        registry->on_garbage(registry->context);
    } else if (registry->deleting) {
        /* A file that was never finished may be what filled the disk, so it goes at once. */
        unlink(sst_file_path(file).text);
    }
    free(file);
}

struct io *sst_file_io(const struct sst_file *file) {
    return file->registry->io;
}

struct path sst_file_path(const struct sst_file *file) {
    return path_for(file->registry, file->metadata.id);
}

struct sst_metadata sst_file_metadata(const struct sst_file *file) {
    return file->metadata;
}

void sst_file_set_metadata(struct sst_file *file, struct sst_metadata metadata) {
    struct sst_registry *registry = file->registry;
    assert(file->metadata.size == 0 && metadata.size > metadata.table_bytes);
    pthread_mutex_lock(&registry->lock);
    file->metadata.size = metadata.size;
    file->metadata.checksum = metadata.checksum;
    file->metadata.table_bytes = metadata.table_bytes;
    file->metadata.tail_checksum = metadata.tail_checksum;
    count_bytes(&registry->usage, metadata.size);
    pthread_mutex_unlock(&registry->lock);
    /* The model has grown, which leaves less room under its peak for recycled files. */
    if (recycler_usage(registry->recycler).files)
        registry->on_garbage(registry->context);
}

struct sst_notes sst_file_notes(const struct sst_file *file) {
    pthread_mutex_lock(&file->registry->lock);
    struct sst_notes notes = file->notes;
    pthread_mutex_unlock(&file->registry->lock);
    return notes;
}

void sst_file_note_sync(struct sst_file *file, bool worked) {
    pthread_mutex_lock(&file->registry->lock);
    file->notes.durable = worked;
    file->notes.sync_failed = !worked;
    pthread_mutex_unlock(&file->registry->lock);
}

void sst_file_note_filtered(struct sst_file *file, uint64_t version) {
    pthread_mutex_lock(&file->registry->lock);
    file->notes.filtered_at = version;
    pthread_mutex_unlock(&file->registry->lock);
}

/* The pause doubles from a second to about a quarter of an hour. */
void sst_file_note_read_failure(struct sst_file *file) {
    pthread_mutex_lock(&file->registry->lock);
    uint64_t pause_ns = UINT64_C(1000000000) << min_u64(file->notes.read_failures++, 10);
    file->notes.avoid_until_ns = monotonic_ns() + pause_ns;
    pthread_mutex_unlock(&file->registry->lock);
}
