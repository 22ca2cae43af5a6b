#include "storage/rocksdb/live_files.h"

#include "protocol/base/memory.h"

#include <stdlib.h>
#include <string.h>

bool live_files_add(struct live_files *files, struct sst_file *sst, uint64_t number) {
    struct live_file *items = memory_resize(files->items, files->count + 1, sizeof *items);
    if (!items)
        return false;
    items[files->count++] = (struct live_file){sst_file_ref(sst), number};
    files->items = items;
    return true;
}

bool live_files_copy(struct live_files *to, const struct live_files *from) {
    *to = (struct live_files){.manifest = {memory_new(from->manifest.size, 1), from->manifest.size},
                              .manifest_number = from->manifest_number};
    bool copied = to->manifest.data != NULL;
    if (copied && from->manifest.size)
        memcpy(to->manifest.data, from->manifest.data, from->manifest.size);
    for (size_t i = 0; i < from->count && copied; i++)
        copied = live_files_add(to, from->items[i].sst, from->items[i].number);
    return copied;
}

uint64_t live_files_bytes(const struct live_files *files) {
    uint64_t bytes = 0;
    for (size_t i = 0; i < files->count; i++)
        bytes += sst_file_metadata(files->items[i].sst).size;
    return bytes;
}

void live_files_free(struct live_files *files) {
    free(files->manifest.data);
    for (size_t i = 0; i < files->count; i++)
        sst_file_unref(files->items[i].sst);
    free(files->items);
    *files = (struct live_files){0};
}
