/* Tensors by name, from one safetensors file or from all those of a checkpoint. With an index, a
 * file is opened only when one of its tensors is needed, so the others may be absent. Every error
 * names its file. */
#ifndef EMBC_TENSOR_SET_H
#define EMBC_TENSOR_SET_H

#include "client/files/hub_folder.h"
#include "client/files/safetensors.h"

#include <sys/stat.h>

struct tensor_file {
    char *path;
    bool loaded;
    struct safetensors contents; /* its descriptor is -1 while it is closed */
    struct stat identity;
};

struct named_tensor {
    const char *name;
    struct tensor_file *file;
    const struct tensor *tensor; /* NULL until it is loaded */
    bool used;
};

/* Start it zeroed, and close it whether or not it opened. */
struct tensor_set {
    const char *path; /* stays the caller's */
    struct hub_folder folder;
    char *index_text;
    struct tensor_file *files;
    size_t file_count;
    size_t open_count;
    struct named_tensor *tensors; /* by strcmp() */
    size_t count;
    uint64_t bytes; /* of the files that were loaded */
};

/* Takes any path that hub_folder_find() does. */
embc_status tensor_set_open(const char *path, struct tensor_set *, embc_error *error);
void tensor_set_close(struct tensor_set *);

/* Finds the tensor whose name is the first `stem` bytes of `name`, and then `ending`; or NULL. */
struct named_tensor *tensor_set_find(const struct tensor_set *, const char *name, size_t stem,
                                     const char *ending);

/* Reads its dtype and shape. */
embc_status tensor_set_load(struct tensor_set *, struct named_tensor *, embc_error *error);

/* Gives the open file of a loaded tensor, which lasts until the next call. */
embc_status tensor_set_file(struct tensor_set *, const struct named_tensor *,
                            const struct safetensors **, embc_error *error);

/* As tensor_read(). */
embc_status tensor_set_read(struct tensor_set *, const struct named_tensor *, uint64_t first_row,
                            size_t row_count, void *values, embc_error *error);

/* Puts the tensor's file in front of the message, unless `status` is EMBC_OK. */
embc_status tensor_blame(const struct named_tensor *, embc_status status, embc_error *error);

#endif
