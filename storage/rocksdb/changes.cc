/* The entries of a database that have changed after some sequence number. RocksDB only says which
 * files there are. */
#include "storage/rocksdb/database_internal.h"

#include <algorithm>

embc::Changes::Changes(database *self, std::vector<const LevelFile *> files, uint64_t after) {
    std::stable_sort(files.begin(), files.end(), [](const auto *a, const auto *b) {
        return a->level != b->level ? a->level < b->level : a->level && a->first_key < b->first_key;
    });
    std::vector<listed_sst> listed(files.size());
    uint32_t run = 0;
    for (size_t i = 0; i < files.size(); i++) {
        run += i && (!files[i]->level || files[i]->level != files[i - 1]->level);
        listed[i].sst = references_.emplace_back(self->files->sst_at(files[i]->name)).get();
        listed[i].run = run;
        files[i]->last_key.copy(listed[i].last.bytes, sizeof listed[i].last);
    }
    reader_ = change_reader_create(listed.data(), listed.size(), after);
}

embc::Changes::~Changes() {
    change_reader_destroy(reader_);
}

struct database_changes : embc::Changes {
    using Changes::Changes;
};

embc_status database_changes_open(database *self, uint64_t after, database_changes **out,
                                  change_reader **reader, embc_error *error) {
    embc::Levels levels = embc::levels_of(self);
    std::vector<const embc::LevelFile *> files;
    for (const auto &level : levels)
        for (const auto &file : level.files)
            files.push_back(&file);
    auto changes = std::make_unique<database_changes>(self, files, after);
    if (!(*reader = changes->reader()))
        return FAIL_NO_MEMORY(error, "a scan");
    *out = changes.release();
    return EMBC_OK;
}

void database_changes_close(database_changes *changes) {
    delete changes;
}
