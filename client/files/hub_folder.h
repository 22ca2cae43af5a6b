/* The layout of a Hugging Face checkpoint: which files it has, and what its JSON files say. */
#ifndef EMBC_HUB_FOLDER_H
#define EMBC_HUB_FOLDER_H

#include "client/files/file.h"

#define HUB_SINGLE_FILE "model.safetensors"
#define HUB_INDEX_FILE "model.safetensors.index.json"

/* Where a checkpoint's tensors are. Start it zeroed, and free it whether or not it was found. */
struct hub_folder {
    char path[PATH_MAX];
    /* Either an index lists the tensors, or these files have them all. */
    char *index;
    char **files;
    size_t file_count;
    bool is_partial; /* it is one file of several */
};

/* `path` is a safetensors file, an index, a folder with either, or a model's folder in the hub's
 * cache. Links are not resolved: in that cache, an index's neighbours are those of the link. Errors
 * name the path. */
embc_status hub_folder_find(const char *path, struct hub_folder *, embc_error *error);
void hub_folder_free(struct hub_folder *);

bool hub_folder_has(const char *folder, const char *name);

struct index_entry {
    const char *tensor;
    const char *file; /* within the index's folder */
};

/* The entries point into `text`. Free `*entries`, also after a failure. */
embc_status hub_index_parse(char *text, size_t size, struct index_entry **entries, size_t *count,
                            embc_error *error);

/* The rows and columns that share one scale. */
struct scale_block {
    uint64_t rows;
    uint64_t columns;
};

/* From the quantization_config of a config.json. Zeros if it states none. */
embc_status hub_config_parse(char *text, size_t size, struct scale_block *, embc_error *error);

/* The same from the folder's own, if it has one. */
embc_status hub_config_read(const struct hub_folder *, struct scale_block *, embc_error *error);

#endif
