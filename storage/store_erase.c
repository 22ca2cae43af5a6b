/* Erasing: getting dead entries out of every file that the working copy and its commit have had. */
#include "storage/store.h"

#include "protocol/base/util.h"
#include "storage/io/recycler.h"

void store_pause_recycling(struct store *store) {
    recycler_pause(sst_registry_recycler(store->registry));
}

void store_resume_recycling(struct store *store) {
    recycler_resume(sst_registry_recycler(store->registry));
}

uint64_t store_start_compaction(struct store *store) {
    pthread_mutex_lock(&store->storage->lock);
    uint64_t pass = reclaimer_start_pass(store);
    pthread_mutex_unlock(&store->storage->lock);
    return pass;
}

embc_status store_await_compaction(struct store *store, uint64_t pass, bool *ended,
                                   embc_error *error) {
    enum { PATIENCE_NS = 200 * 1000 * 1000 };
    pthread_mutex_lock(&store->storage->lock);
    *ended = reclaimer_await_pass(store, pass, monotonic_ns() + PATIENCE_NS);
    embc_status status = *ended ? store->reclaim.pass_error.status : EMBC_OK;
    if (status != EMBC_OK)
        *error = store->reclaim.pass_error;
    pthread_mutex_unlock(&store->storage->lock);
    return status;
}

/* The reclaimer may still be shrinking the commit that has just been replaced. */
void store_delete_unused_files(struct store *store) {
    pthread_mutex_lock(&store->storage->lock);
    reclaimer_await_step(store);
    pthread_mutex_unlock(&store->storage->lock);
    recycler_delete_all(sst_registry_recycler(store->registry), store_progress(store));
    space_update(store);
}
