/* An export's list of shards. It is written last, so an export that has one is complete. */
#ifndef EMBC_MANIFEST_H
#define EMBC_MANIFEST_H

#include "client/embcache.h"
#include "client/files/link.h"

#define MANIFEST_NAME "manifest.json"

struct manifest_entry {
    char file[96];
    const char *table;
    uint64_t rows;
    uint64_t checksum;
};

/* Start it zeroed. */
struct manifest {
    uint64_t step_count;
    bool whole; /* as in embc_transfer */
    char snapshot[EMBC_MAX_NAME + 1];
    struct manifest_entry *entries; /* the shards */
    size_t count;
    struct manifest_entry *key_files;
    size_t key_file_count;
    struct link link;
    char *text; /* the JSON that was parsed, if any; the entries' table names point into it */
};

embc_status manifest_add(struct manifest *, const struct manifest_entry *, embc_error *error);
embc_status manifest_add_key_file(struct manifest *, const struct manifest_entry *,
                                  embc_error *error);

/* Takes over `text`, which is from malloc(). */
embc_status manifest_parse(char *text, size_t size, struct manifest *, embc_error *error);

/* These three name the file in their errors. The first takes a folder or the manifest itself. A
 * failed write leaves no manifest. */
embc_status manifest_read_either(const char *path, struct manifest *, embc_error *error);
embc_status manifest_read(const char *folder, struct manifest *, embc_error *error);
embc_status manifest_write(const char *folder, const struct manifest *, embc_error *error);

/* The text of its file. */
embc_status manifest_print(FILE *, const struct manifest *, embc_error *error);

/* Fills in what the manifest knows of the export as a whole. */
void manifest_summarize(const struct manifest *, embc_transfer *);

void manifest_free(struct manifest *);

#endif
