#include "storage/commits.h"

#include "protocol/base/fault.h"
#include "protocol/base/log.h"
#include "protocol/base/memory.h"
#include "storage/sst/sst_check.h"
#include "storage/sst/sst_sync.h"

#include <dirent.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <time.h>
#include <unistd.h>

#define SUFFIX ".snapshot"

/* The file of a commit or a snapshot, with references that keep its SST files. */
struct commit_record {
    char name[EMBC_MAX_NAME + 1];    /* of a snapshot; empty for the commit */
    struct commit_manifest manifest; /* only its SST files, step count and time */
    struct holder holder;
    /* Its file could not be read. It may yet be mended from a copy, so the record keeps every SST
     * file that was there when the model opened. */
    bool damaged;
    /* Replaced or deleted, but a power loss could bring it back until the directory is synced. */
    bool retired;
    LIST_ENTRY(commit_record) all;
};

struct commits {
    struct commits_context context;
    pthread_mutex_t lock;
    LIST_HEAD(, commit_record) records;
    char directory[];
};

static struct path path_for(const char *directory, const char *name) {
    return *name ? path_of("%s/%s" SUFFIX, directory, name) : path_of("%s/commit", directory);
}

static int64_t unix_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    return (int64_t)now.tv_sec * 1000000000 + now.tv_nsec;
}

static embc_status write_manifest(const char *path, const struct commit_manifest *manifest,
                                  embc_error *error) {
    struct bytes bytes;
    TRY(commit_manifest_encode(manifest, &bytes, error));
    embc_status status = disk_write(path, bytes, error);
    free(bytes.data);
    return status == EMBC_OK ? disk_sync(path, "sync-commit", error) : status;
}

static embc_status read_manifest(struct commits *commits, const char *name,
                                 struct commit_manifest *manifest, embc_error *error) {
    struct path path = path_for(commits->directory, name);
    struct bytes bytes;
    *manifest = (struct commit_manifest){0};
    TRY(disk_read_checksummed(path.text, &bytes, error));
    embc_status status =
        commit_manifest_decode(bytes, path.text, commits->context.registry, manifest, error);
    free(bytes.data);
    manifest->live_bytes = commits->context.live_bytes_of && status == EMBC_OK
                               ? commits->context.live_bytes_of(&manifest->catalog)
                               : LIVE_BYTES_UNKNOWN;
    /* Until the reclaimer has looked, all of its files may be in level 0. */
    manifest->debt_bytes = live_files_bytes(&manifest->files);
    return status;
}

embc_status commits_start(const char *directory, const struct commit_manifest *manifest,
                          const char *snapshot, embc_error *error) {
    struct commit_manifest first = manifest ? *manifest : (struct commit_manifest){0};
    if (snapshot)
        TRY(write_manifest(path_for(directory, snapshot).text, &first, error));
    first.unix_ns = unix_ns();
    return write_manifest(path_for(directory, "").text, &first, error);
}

/* ---- Records ---- */

static void free_record(struct commit_record *record) {
    commit_manifest_free(&record->manifest);
    free(record);
}

static struct commit_record *new_record(const char *name, const struct commit_manifest *manifest) {
    struct commit_record *record = memory_new(1, sizeof *record);
    if (!record)
        return NULL;
    snprintf(record->name, sizeof record->name, "%s", name);
    record->manifest.catalog.step_count = manifest->catalog.step_count;
    record->manifest.unix_ns = manifest->unix_ns;
    for (size_t i = 0; i < manifest->files.count; i++) {
        if (!live_files_add(&record->manifest.files, manifest->files.items[i].sst,
                            NOT_IN_MANIFEST)) {
            free_record(record);
            return NULL;
        }
    }
    return record;
}

static void list_record(struct commits *commits, struct commit_record *record,
                        const struct commit_manifest *manifest) {
    LIST_INSERT_HEAD(&commits->records, record, all);
    if (!record->damaged)
        holders_put(commits->context.holders, &record->holder, manifest);
}

static void retire(struct commits *commits, struct commit_record *record) {
    record->retired = true;
    holders_remove(commits->context.holders, &record->holder);
}

static struct commit_record *find(struct commits *commits, const char *name) {
    struct commit_record *record;
    LIST_FOREACH(record, &commits->records, all) {
        if (!record->retired && strcmp(record->name, name) == 0)
            break;
    }
    return record;
}

static embc_status find_snapshot(struct commits *commits, const char *name,
                                 struct commit_record **record, embc_error *error) {
    *record = *name ? find(commits, name) : NULL;
    return *record ? EMBC_OK : FAIL(error, EMBC_NOT_FOUND, "there is no snapshot \"%s\"", name);
}

/* Makes renames and deletions durable, and only then lets their old SST files go. */
static embc_status settle(struct commits *commits, embc_error *error) {
    TRY(disk_sync(commits->directory, "sync-rename", error));
    fault_point("commit.durable");
    for (struct commit_record *record = LIST_FIRST(&commits->records), *next; record;
         record = next) {
        next = LIST_NEXT(record, all);
        if (record->retired) {
            LIST_REMOVE(record, all);
            free_record(record);
        }
    }
    return EMBC_OK;
}

/* ---- Opening ---- */

static embc_status keep_all_files(struct commits *commits, const struct listing *listing,
                                  struct live_files *files, embc_error *error) {
    for (int i = 0; i < listing->count; i++) {
        struct sst_file *sst;
        TRY(sst_file_named(commits->context.registry, listing->entries[i]->d_name, &sst, error));
        bool kept = !sst || live_files_add(files, sst, NOT_IN_MANIFEST);
        sst_file_unref(sst);
        if (!kept)
            return FAIL_NO_MEMORY(error, "a snapshot");
    }
    return EMBC_OK;
}

static embc_status load_snapshot(struct commits *commits, const char *name,
                                 const struct listing *listing, embc_error *error) {
    struct commit_manifest manifest;
    embc_error cause;
    embc_status status = read_manifest(commits, name, &manifest, &cause);
    if (status != EMBC_OK && status != EMBC_CORRUPT)
        return FAIL(error, status, "%s", cause.message);
    struct commit_record *record = new_record(name, &manifest);
    if (record) {
        record->damaged = status == EMBC_CORRUPT;
        list_record(commits, record, &manifest);
    }
    commit_manifest_free(&manifest);
    if (!record)
        return FAIL_NO_MEMORY(error, "a snapshot");
    if (!record->damaged)
        return EMBC_OK;
    log_line(LEVEL_WARNING, "%s", cause.message);
    return keep_all_files(commits, listing, &record->manifest.files, error);
}

/* Makes a damaged snapshot whole, if a good copy of its file has been put back. */
static embc_status mend(struct commits *commits, struct commit_record *record, embc_error *error) {
    struct commit_manifest manifest;
    TRY(read_manifest(commits, record->name, &manifest, error));
    struct commit_record *whole = new_record(record->name, &manifest);
    if (whole) {
        struct commit_manifest all_files = record->manifest;
        record->manifest = whole->manifest;
        whole->manifest = all_files;
        free_record(whole);
        record->damaged = false;
        holders_put(commits->context.holders, &record->holder, &manifest);
    }
    commit_manifest_free(&manifest);
    return whole ? EMBC_OK : FAIL_NO_MEMORY(error, "a snapshot");
}

static embc_status load_newest(struct commits *commits, struct commit_manifest *newest,
                               embc_error *error) {
    TRY(read_manifest(commits, "", newest, error));
    struct commit_record *record = new_record("", newest);
    if (!record)
        return FAIL_NO_MEMORY(error, "a commit");
    list_record(commits, record, newest);
    return EMBC_OK;
}

static embc_status load(struct commits *commits, struct commit_manifest *newest,
                        embc_error *error) {
    if (newest)
        TRY(load_newest(commits, newest, error));
    struct listing listing;
    TRY(disk_list(commits->directory, &listing, error));
    embc_status status = EMBC_OK;
    for (int i = 0; i < listing.count && status == EMBC_OK; i++) {
        const char *file = listing.entries[i]->d_name, *dot = strrchr(file, '.');
        if (dot && dot > file && dot - file <= EMBC_MAX_NAME && strcmp(dot, SUFFIX) == 0)
            status = load_snapshot(commits, path_of("%.*s", (int)(dot - file), file).text, &listing,
                                   error);
    }
    /* The last daemon may have died between a rename and its sync. */
    if (status == EMBC_OK)
        status = disk_sync(commits->directory, "sync-open", error);
    if (status == EMBC_OK && newest)
        sst_registry_sweep(commits->context.registry, &listing);
    listing_free(&listing);
    return status;
}

embc_status commits_open(const char *directory, struct commits_context context,
                         struct commits **out, struct commit_manifest *newest, embc_error *error) {
    size_t size = strlen(directory) + 1;
    struct commits *commits = memory_new(1, sizeof *commits + size);
    if (!commits)
        return FAIL_NO_MEMORY(error, "a model");
    commits->context = context;
    pthread_mutex_init(&commits->lock, NULL);
    memcpy(commits->directory, directory, size);
    embc_status status = load(commits, newest, error);
    if (status == EMBC_OK) {
        *out = commits;
    } else {
        if (newest)
            commit_manifest_free(newest);
        commits_close(commits);
    }
    return status;
}

void commits_close(struct commits *commits) {
    if (!commits)
        return;
    sst_registry_keep_files(commits->context.registry);
    for (struct commit_record *record = LIST_FIRST(&commits->records), *next; record;
         record = next) {
        next = LIST_NEXT(record, all);
        retire(commits, record);
        free_record(record);
    }
    pthread_mutex_destroy(&commits->lock);
    free(commits);
}

/* ---- Changes ---- */

static embc_status install(struct commits *commits, const char *name,
                           const struct commit_manifest *manifest, embc_error *error) {
    struct commit_record *record = new_record(name, manifest), *old = find(commits, name);
    if (!record)
        return FAIL_NO_MEMORY(error, "a commit");
    struct path draft = path_of("%s/draft", commits->directory);
    embc_status status = write_manifest(draft.text, manifest, error);
    fault_point(*name ? "snapshot.drafted" : "commit.drafted");
    if (status == EMBC_OK)
        status = disk_rename(draft.text, path_for(commits->directory, name).text, error);
    if (status != EMBC_OK) {
        unlink(draft.text);
        free_record(record);
        return status;
    }
    fault_point(*name ? "snapshot.renamed" : "commit.renamed");
    if (old)
        retire(commits, old);
    list_record(commits, record, manifest);
    return settle(commits, error);
}

static embc_status sync_files(struct commits *commits, const struct live_files *files,
                              struct progress_hook progress, embc_error *error) {
    for (size_t i = 0; i < files->count; i++) {
        TRY(sst_check_size(files->items[i].sst, error));
        TRY(sst_sync(files->items[i].sst, progress, error));
        progress.report(progress.context, 0);
        fault_point("commit.syncing");
    }
    return disk_sync(commits->directory, "sync-run-names", error);
}

static embc_status add(struct commits *commits, struct commit_manifest *manifest,
                       const char *snapshot, bool replace, struct progress_hook progress,
                       embc_error *error) {
    if (snapshot && !replace && find(commits, snapshot))
        return FAIL(error, EMBC_CONFLICT, "there is already a snapshot \"%s\"", snapshot);
    TRY(sync_files(commits, &manifest->files, progress, error));
    manifest->unix_ns = unix_ns();
    TRY(install(commits, "", manifest, error));
    return snapshot ? install(commits, snapshot, manifest, error) : EMBC_OK;
}

embc_status commits_add(struct commits *commits, struct commit_manifest *manifest,
                        const char *snapshot, bool replace, struct progress_hook progress,
                        embc_error *error) {
    pthread_mutex_lock(&commits->lock);
    embc_status status = add(commits, manifest, snapshot, replace, progress, error);
    pthread_mutex_unlock(&commits->lock);
    return status;
}

static embc_status delete_snapshot(struct commits *commits, const char *name, embc_error *error) {
    struct commit_record *record;
    TRY(find_snapshot(commits, name, &record, error));
    struct path path = path_for(commits->directory, name);
    if (unlink(path.text) != 0 && errno != ENOENT)
        return disk_fail(error, errno, "delete", path.text);
    retire(commits, record);
    return settle(commits, error);
}

embc_status commits_delete_snapshot(struct commits *commits, const char *name, embc_error *error) {
    pthread_mutex_lock(&commits->lock);
    embc_status status = delete_snapshot(commits, name, error);
    pthread_mutex_unlock(&commits->lock);
    return status;
}

/* ---- Shrinking ---- */

static embc_status find_holder(struct commits *commits, uint64_t serial,
                               struct commit_record **record, embc_error *error) {
    LIST_FOREACH(*record, &commits->records, all) {
        if ((*record)->holder.serial == serial)
            return EMBC_OK;
    }
    return FAIL(error, EMBC_NOT_FOUND, "the commit or snapshot has changed");
}

embc_status commits_read_holder(struct commits *commits, uint64_t serial,
                                struct commit_manifest *manifest, embc_error *error) {
    pthread_mutex_lock(&commits->lock);
    struct commit_record *record;
    embc_status status = find_holder(commits, serial, &record, error);
    if (status == EMBC_OK)
        status = read_manifest(commits, record->name, manifest, error);
    if (status == EMBC_OK) {
        manifest->live_bytes = record->holder.live_bytes;
        manifest->watermarks.version = record->holder.watermark_version;
    }
    pthread_mutex_unlock(&commits->lock);
    return status;
}

embc_status commits_replace_holder(struct commits *commits, uint64_t serial,
                                   const struct commit_manifest *manifest,
                                   struct progress_hook progress, embc_error *error) {
    pthread_mutex_lock(&commits->lock);
    struct commit_record *record;
    embc_status status = find_holder(commits, serial, &record, error);
    if (status == EMBC_OK)
        status = sync_files(commits, &manifest->files, progress, error);
    if (status == EMBC_OK)
        status = install(commits, record->name, manifest, error);
    pthread_mutex_unlock(&commits->lock);
    return status;
}

/* ---- Reading ---- */

embc_status commits_read_snapshot(struct commits *commits, const char *name,
                                  struct commit_manifest *manifest, embc_error *error) {
    pthread_mutex_lock(&commits->lock);
    struct commit_record *record;
    embc_status status = find_snapshot(commits, name, &record, error);
    if (status == EMBC_OK && record->damaged)
        status = mend(commits, record, error);
    if (status == EMBC_OK)
        status = read_manifest(commits, name, manifest, error);
    pthread_mutex_unlock(&commits->lock);
    return status;
}

static int by_age(const void *left, const void *right) {
    const embc_snapshot_info *a = left, *b = right;
    return (a->created_unix_ns > b->created_unix_ns) - (a->created_unix_ns < b->created_unix_ns);
}

embc_status commits_list_snapshots(struct commits *commits, embc_snapshot_info **out,
                                   uint32_t *count, embc_error *error) {
    pthread_mutex_lock(&commits->lock);
    struct commit_record *record;
    size_t most = 0;
    LIST_FOREACH(record, &commits->records, all) {
        most++;
    }
    embc_snapshot_info *list = *out = memory_new(most, sizeof *list);
    *count = 0;
    LIST_FOREACH(record, &commits->records, all) {
        if (!list || record->retired || !*record->name)
            continue;
        embc_snapshot_info *info = &list[(*count)++];
        memcpy(info->name, record->name, sizeof info->name);
        info->step_count = record->manifest.catalog.step_count;
        info->created_unix_ns = record->manifest.unix_ns;
        info->disk_bytes = live_files_bytes(&record->manifest.files);
    }
    pthread_mutex_unlock(&commits->lock);
    if (!list)
        return FAIL_NO_MEMORY(error, "the list of snapshots");
    qsort(list, *count, sizeof *list, by_age);
    return EMBC_OK;
}

/* Checks a record's own file, and adds its SST files to `all`. */
static embc_status gather(struct commits *commits, struct commit_record *record,
                          struct live_files *all, uint64_t *bytes, embc_error *error) {
    if (record->damaged)
        TRY(mend(commits, record, error));
    struct bytes file;
    TRY(disk_read_checksummed(path_for(commits->directory, record->name).text, &file, error));
    free(file.data);
    *bytes += file.size;
    for (size_t i = 0; i < record->manifest.files.count; i++)
        if (!live_files_add(all, record->manifest.files.items[i].sst, NOT_IN_MANIFEST))
            return FAIL_NO_MEMORY(error, "the list of SST files");
    return EMBC_OK;
}

static int by_id(const void *left, const void *right) {
    uint64_t a = sst_file_metadata(((const struct live_file *)left)->sst).id;
    uint64_t b = sst_file_metadata(((const struct live_file *)right)->sst).id;
    return (a > b) - (a < b);
}

embc_status commits_verify(struct commits *commits, struct progress_hook progress, uint64_t *bytes,
                           embc_error *error) {
    struct live_files all = {0};
    struct commit_record *record;
    embc_status status = EMBC_OK;
    *bytes = 0;
    pthread_mutex_lock(&commits->lock);
    LIST_FOREACH(record, &commits->records, all) {
        if (status == EMBC_OK && !record->retired)
            status = gather(commits, record, &all, bytes, error);
    }
    pthread_mutex_unlock(&commits->lock);
    if (all.count)
        qsort(all.items, all.count, sizeof *all.items, by_id);
    for (size_t i = 0; i < all.count && status == EMBC_OK; i++) {
        if (i && all.items[i].sst == all.items[i - 1].sst)
            continue;
        status = sst_check_contents(all.items[i].sst, progress, error);
        *bytes += sst_file_metadata(all.items[i].sst).size;
    }
    live_files_free(&all);
    return status;
}
