/* An SST file's hash index and its entries. The input is taken as keys, all of which an index must
 * find again, and then as a page and an entry whose damage got past their checksums. */
#include "protocol/base/util.h"
#include "storage/sst/hash_index.h"
#include "tests/fuzz/fuzz.h"

static bool is_candidate(const struct index_page *page, struct index_position spot,
                         uint32_t offset) {
    for (uint32_t passed = 0;; passed++) {
        REQUIRE(passed <= INDEX_PAGE_BUCKETS * INDEX_BUCKET_SLOTS);
        uint32_t found = hash_index_probe(page, spot, passed).offset;
        if (!found || found == offset)
            return found != 0;
    }
}

static void find_again(const struct entry_key *keys, uint32_t count, uint64_t seed) {
    struct index_builder builder = {0};
    struct bytes pages;
    for (uint32_t i = 0; i < count; i++)
        index_builder_add(&builder, &keys[i], i + 1, 0);
    if (index_builder_finish(&builder, seed, &pages) == 0) { /* one key may be there too often */
        uint32_t page_count = (uint32_t)(pages.size / sizeof(struct index_page));
        for (uint32_t i = 0; i < count; i++) {
            struct index_position spot = hash_index_position(&keys[i], seed, page_count);
            const struct index_page *page = (struct index_page *)pages.data + spot.page;
            REQUIRE(i % 64 || hash_index_page_is_valid(page, seed, spot.page));
            REQUIRE(is_candidate(page, spot, i + 1));
            REQUIRE(entry_key_before(&keys[i], keys) == (memcmp(&keys[i], keys, sizeof *keys) < 0));
        }
        free(pages.data);
    }
    index_builder_free(&builder);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    find_again((const struct entry_key *)data, (uint32_t)(size / sizeof(struct entry_key)), size);

    struct index_page page = {0};
    memcpy(&page, data, min_u64(size, sizeof page));
    is_candidate(&page, (struct index_position){0, 0, page.buckets[0].tags[0]}, 0);

    struct entry_start start;
    memcpy(&start, &page, sizeof start);
    struct entry_header header = start.prefix.header;
    struct stored_row row =
        entry_row(start.prefix.key.bytes, (char *)&page + offsetof(struct entry_prefix, header),
                  sizeof header + (header.stamp & ENTRY_ABSENCE ? sizeof row.absence : 99));
    struct entry_header right = entry_header_of(&row);
    struct row_read read = {row.table, 99, row.key, .bytes = (char *)&page + sizeof start.prefix};
    bool whole = right.checksum == header.checksum && right.row_checksum == header.row_checksum;
    REQUIRE(entry_check(&start, entry_fingerprint(right), &read) ==
            (whole ? ENTRY_WANTED : ENTRY_DAMAGED));
    return 0;
}
