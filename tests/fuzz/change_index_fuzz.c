/* An SST file's change index. The input is taken as entries, all of which an index must give back,
 * and then as a page whose damage got past its checksum. */
#include "protocol/base/util.h"
#include "storage/sst/change_index.h"
#include "tests/fuzz/fuzz.h"

enum { INPUT_BYTES = 4, MOST_CHANGES = 8192 };

/* Four bytes give how far its table, key and offset are from the last one's, and its sequence. */
static bool follow(struct change *change, const uint8_t *input) {
    bool turns = input[0] == 255;
    uint64_t step = (UINT64_C(1) << input[0] % 64) + input[1];
    change->table += turns;
    change->sequence = input[2] < 200 ? input[2] % 3 : UINT64_MAX >> input[2] % 64;
    change->entry.fingerprint = (uint16_t)(input[1] << 8 | input[3]);
    return !__builtin_add_overflow(turns ? 0 : change->key, step, &change->key) &&
           !__builtin_add_overflow(change->entry.offset, 1 + input[3] * input[3] * input[1],
                                   &change->entry.offset);
}

/* Returns how many changes the list has. */
static size_t require_listed(const struct change_directory *directory, unsigned which,
                             const uint8_t *index, const struct change *changes, size_t count) {
    const struct change_list *list = &directory->lists[which];
    size_t at = 0, found = 0, bytes;
    for (uint64_t number = 0; (bytes = change_page_bytes(list, number)); number++) {
        uint8_t *copy = copy_of(index + list->offset + number * CHANGE_PAGE_BYTES, bytes);
        struct change_page page;
        REQUIRE(change_page_open(&page, directory, which, number, copy));
        for (; change_page_next(&page); at++, found++) {
            while (at < count &&
                   (changes[at].sequence < list->oldest || changes[at].sequence > list->newest))
                at++;
            REQUIRE(at < count && page.change.table == changes[at].table &&
                    page.change.key == changes[at].key &&
                    page.change.sequence == changes[at].sequence &&
                    page.change.entry.offset == changes[at].entry.offset &&
                    page.change.entry.fingerprint == changes[at].entry.fingerprint);
        }
        copy[bytes / 2] ^= 1;
        REQUIRE(!change_page_open(&page, directory, which, number, copy));
        free(copy);
    }
    return found;
}

static void find_again(const uint8_t *data, size_t size) {
    static struct change changes[MOST_CHANGES];
    struct index_builder entries = {0};
    struct change_builder builder = {0};
    struct change change = {.table = 1};
    size_t count = 0, listed = 0;
    for (; count < min_u64(size / INPUT_BYTES, MOST_CHANGES) &&
           follow(&change, data + count * INPUT_BYTES);
         count++) {
        struct entry_key key = entry_key_of(change.table, change.key);
        index_builder_add(&entries, &key, change.entry.offset, change.entry.fingerprint);
        change_builder_add(&builder, change.sequence);
        changes[count] = change;
        listed += change.sequence != 0;
    }
    struct bytes index = change_builder_encode(&builder, &entries);
    struct change_directory directory = change_builder_directory(&builder, 0, size);
    REQUIRE(change_directory_is_valid(&directory, size));
    for (unsigned list = 0; list < CHANGE_LISTS; list++) {
        size_t found = require_listed(&directory, list, index.data, changes, count);
        REQUIRE(found <= count >> 5 * (CHANGE_LISTS - 1 - list));
        listed -= found;
    }
    REQUIRE(listed == 0);
    free(index.data);
    change_builder_free(&builder);
    index_builder_free(&entries);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    find_again(data, size);
    uint8_t *bytes = calloc(size + MOST_CHANGE_BYTES, 1);
    REQUIRE(bytes);
    struct change_page page = {memcpy(bytes, data, size), bytes + size, .uniform = size % 2};
    for (size_t count = 0; change_page_next(&page); count++)
        REQUIRE(count < size);
    free(bytes);
    return 0;
}
