#include "storage/sst/sst_writer.h"

#include "protocol/base/memory.h"
#include "protocol/base/util.h"
#include "storage/io/file_writer.h"
#include "storage/sst/table_tail.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

struct sst_writer {
    struct sst_file *sst;
    struct file_writer *output;
    struct index_builder index;
    struct change_builder changes;
    uint64_t table_bytes;
    size_t tail_bytes;
    char tail[SST_TAIL_BYTES]; /* the last bytes of the table so far, which are not yet written */
};

int sst_writer_open(struct sst_file *sst, struct sst_writer **out) {
    struct sst_writer *writer = memory_new(1, sizeof *writer);
    int number = writer
                     ? file_writer_open(sst_file_io(sst), sst_file_path(sst).text, &writer->output)
                     : ENOMEM;
    if (number) {
        free(writer);
        return number;
    }
    writer->sst = sst;
    *out = writer;
    return 0;
}

int sst_writer_append(struct sst_writer *writer, const char *data, size_t size) {
    size_t added = min_u64(size, SST_TAIL_BYTES);
    size_t kept = min_u64(writer->tail_bytes, SST_TAIL_BYTES - added);
    file_writer_append(writer->output, writer->tail, writer->tail_bytes - kept);
    memmove(writer->tail, writer->tail + writer->tail_bytes - kept, kept);
    memcpy(writer->tail + kept, data + size - added, added);
    writer->tail_bytes = kept + added;
    writer->table_bytes += size;
    return file_writer_append(writer->output, data, size - added);
}

struct change_builder *sst_writer_changes(struct sst_writer *writer) {
    return &writer->changes;
}

struct index_builder *sst_writer_index(struct sst_writer *writer) {
    return &writer->index;
}

int sst_writer_finish(struct sst_writer *writer) {
    uint64_t changes_offset = 0;
    if (writer->changes.error)
        return writer->changes.error;
    if (writer->changes.bytes &&
        !table_tail_hide_property((uint8_t *)writer->tail, writer->tail_bytes, writer->table_bytes,
                                  writer->changes.bytes, &changes_offset))
        return EPROTO;
    struct sst_metadata metadata = {.table_bytes = writer->table_bytes,
                                    .tail_checksum = XXH3_64bits(writer->tail, writer->tail_bytes)};
    struct bytes pages;
    int number = index_builder_finish(&writer->index, metadata.tail_checksum, &pages);
    if (number)
        return number;
    /* If one of these appends fails, file_writer_finish() returns its error. */
    file_writer_append(writer->output, writer->tail, writer->tail_bytes);
    file_writer_append(writer->output, pages.data, pages.size);
    free(pages.data);
    struct change_directory directory =
        change_builder_directory(&writer->changes, changes_offset, metadata.tail_checksum);
    if (writer->changes.bytes)
        file_writer_append(writer->output, (const char *)&directory, sizeof directory);
    size_t footer = min_u64(writer->tail_bytes, TABLE_FOOTER_BYTES);
    file_writer_append(writer->output, writer->tail + writer->tail_bytes - footer, footer);
    number = file_writer_finish(writer->output, &metadata.size, &metadata.checksum);
    if (!number)
        sst_file_set_metadata(writer->sst, metadata);
    return number;
}

void sst_writer_close(struct sst_writer *writer) {
    if (!writer)
        return;
    index_builder_free(&writer->index);
    change_builder_free(&writer->changes);
    file_writer_close(writer->output);
    free(writer);
}
