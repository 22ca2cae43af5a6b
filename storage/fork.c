/* Forks. A fork's folder has a hard link to each SST file of the snapshot. Those files never
 * change, and the recycler leaves alone any that has another link, so neither model affects the
 * other. */
#include "storage/store.h"

#include "protocol/base/fault.h"
#include "storage/sst/sst_check.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

struct forking {
    struct commit_manifest manifest;
    const char *snapshot; /* that the fork has too, or NULL */
};

static embc_status fill_fork(const char *folder, void *context, embc_error *error) {
    const struct forking *forking = context;
    const struct live_files *files = &forking->manifest.files;
    for (size_t i = 0; i < files->count; i++) {
        struct path from = sst_file_path(files->items[i].sst);
        struct path to = path_of("%s/%s", folder, basename(from.text));
        TRY(sst_check_size(files->items[i].sst, error));
        if (link(from.text, to.text) != 0 && errno != EEXIST)
            return disk_fail(error, errno, "make a hard link to", from.text);
        fault_point("fork.linking");
    }
    return commits_start(folder, &forking->manifest, forking->snapshot, error);
}

embc_status store_fork(struct store *store, const struct store_fork *fork, embc_error *error) {
    struct directory *directory = &store->storage->directory;
    struct forking forking = {.snapshot = fork->name ? NULL : fork->snapshot};
    TRY(commits_read_snapshot(store->commits, fork->snapshot, &forking.manifest, error));
    char *forked_from = forking.manifest.catalog.history.forked_from;
    if (fork->name)
        snprintf(forked_from, EMBC_MAX_NAME + 1, "%s", fork->snapshot);
    struct new_model model = {fork->owner_uid, fill_fork, &forking};
    embc_status status =
        fork->name ? directory_add_model(directory, fork->name, &model, error)
                   : directory_add_private(directory, store->name, &model, fork->folder, error);
    commit_manifest_free(&forking.manifest);
    return status;
}
