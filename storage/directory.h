/* The directory of all models: its lock, its format, and making and dropping models whole. Any
 * thread may call, but only one at a time for each model. */
#ifndef EMBC_STORAGE_DIRECTORY_H
#define EMBC_STORAGE_DIRECTORY_H

#include "storage/io/disk.h"
#include "storage/storage.h"

#include <pthread.h>

struct directory {
    int lock, file_lock; /* descriptors, or -1 */
    uint32_t format;
    pthread_mutex_t format_lock;
    _Atomic uint64_t drafts; /* numbers the folders of models in the making */
    char path[PATH_MAX];
};

embc_status directory_open(struct directory *, const char *path, embc_error *);
void directory_close(struct directory *);
/* Durably raises the format that the directory says it has, unless that is as high already. */
embc_status directory_upgrade(struct directory *, uint32_t format, embc_error *);

struct path directory_of_model(const struct directory *, const char *name);
struct new_model {
    uint32_t owner_uid;
    /* Writes all its files but "owner", durably but for their names. */
    embc_status (*fill)(const char *folder, void *context, embc_error *);
    void *context;
};

/* Makes a model, whole or not at all. A name in use gives EMBC_CONFLICT. */
embc_status directory_add_model(struct directory *, const char *name, const struct new_model *,
                                embc_error *);
/* Makes one that is not listed, and that the next start deletes. It gives its name in `folder`. */
embc_status directory_add_private(struct directory *, const char *hint, const struct new_model *,
                                  char folder[EMBC_MAX_NAME + 1], embc_error *);

/* Makes the model if that is asked for, fills `owner_uid`, and checks who may open it. */
embc_status directory_admit(struct directory *, struct store_opening *, embc_error *);
embc_status directory_drop_model(struct directory *, const char *name, embc_error *);
embc_status directory_list_models(struct directory *, embc_model_info **, uint32_t *count,
                                  embc_error *);

#endif
