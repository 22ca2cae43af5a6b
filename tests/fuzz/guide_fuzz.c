/* A run's guide and its entries. The input is taken as keys, all of which a guide must find again,
 * and then as a page and an entry whose damage got past their checksums. */
#include "protocol/base/util.h"
#include "storage/guide.h"
#include "tests/fuzz/fuzz.h"

static bool is_candidate(const struct guide_page *page, struct guide_spot spot, uint32_t offset) {
    for (uint32_t passed = 0;; passed++) {
        REQUIRE(passed <= GUIDE_PAGE_BUCKETS * GUIDE_BUCKET_ENTRIES);
        uint32_t found = guide_candidate(page, spot, passed).offset;
        if (!found || found == offset)
            return found != 0;
    }
}

static void find_again(const struct entry_key *keys, uint32_t count, uint64_t seed) {
    struct guide_draft draft = {0};
    struct bytes pages;
    for (uint32_t i = 0; i < count; i++)
        guide_draft_add(&draft, &keys[i], i + 1, 0);
    if (guide_draft_finish(&draft, seed, &pages) == 0) { /* one key may be there too often */
        uint32_t page_count = (uint32_t)(pages.size / sizeof(struct guide_page));
        for (uint32_t i = 0; i < count; i++) {
            struct guide_spot spot = guide_spot_of(&keys[i], seed, page_count);
            const struct guide_page *page = (struct guide_page *)pages.data + spot.page;
            REQUIRE(i % 64 || guide_page_is_whole(page, seed, spot.page));
            REQUIRE(is_candidate(page, spot, i + 1));
            REQUIRE(entry_key_before(&keys[i], keys) == (memcmp(&keys[i], keys, sizeof *keys) < 0));
        }
        free(pages.data);
    }
    guide_draft_free(&draft);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    find_again((const struct entry_key *)data, (uint32_t)(size / sizeof(struct entry_key)), size);

    struct guide_page page = {0};
    memcpy(&page, data, min_u64(size, sizeof page));
    is_candidate(&page, (struct guide_spot){0, 0, page.buckets[0].tags[0]}, 0);

    struct entry_start start;
    memcpy(&start, &page, sizeof start);
    struct stored_row row =
        entry_row(start.key.bytes, (char *)&page + offsetof(struct entry_start, head),
                  sizeof start.head + 99);
    struct entry_head right = entry_head_of(&row);
    struct row_read read = {row.table, row.size, row.key, (void *)row.bytes, 0, false};
    bool whole =
        right.checksum == start.head.checksum && right.row_checksum == start.head.row_checksum;
    REQUIRE(entry_check(&start, entry_proof(right), &read) ==
            (whole ? ENTRY_WANTED : ENTRY_DAMAGED));
    return 0;
}
