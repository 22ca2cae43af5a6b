/* A checkpoint of sound files, with any names, dtypes and shapes: which tensors make the table, and
 * how their scales fit. The input's first line is "TENSOR BLOCK_ROWS BLOCK_COLUMNS", and each other
 * line is "NAME DTYPE SHAPE...". The input's own bytes serve as the values. */
#include "tests/fuzz/source_reading.h"

#include <ftw.h>

enum { FILE_COUNT = 2, MOST_TENSORS = 12, MOST_LENGTH = 300 };

static const struct {
    const char *name;
    unsigned bytes;
} dtypes[] = {{"F32", 4}, {"BF16", 2}, {"F8_E4M3", 1}, {"F8_E5M2", 1}, {"F8_E8M0", 1},
              {"I64", 8}, {"I32", 4},  {"F16", 2},     {"I8", 1},      {"F64", 8}};

struct described {
    char name[64];
    unsigned dtype;
    int rank;
    unsigned shape[2];
};

static char folder[PATH_MAX];

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static void remove_folder(void) {
    nftw(folder, remove_entry, 2, FTW_DEPTH | FTW_PHYS);
}

static FILE *create(const char *name) {
    char path[PATH_MAX];
    REQUIRE(!file_path(path, folder, name, NULL));
    remove(path); /* ext4 would write a file out that is truncated and filled again */
    FILE *file = fopen(path, "w");
    REQUIRE(file);
    return file;
}

static void write_file(size_t number, const struct described *tensors, size_t count,
                       const uint8_t *data, size_t size) {
    FILE *file = create((char[]){(char)('0' + number), '\0'});
    uint64_t length = 0, end = 0;
    fwrite(&length, sizeof length, 1, file);
    fputs("{\"__metadata__\":{}", file);
    for (size_t i = number; i < count; i += FILE_COUNT) {
        const struct described *tensor = &tensors[i];
        uint64_t bytes = dtypes[tensor->dtype].bytes;
        fprintf(file, ",\"%s\":{\"dtype\":\"%s\",\"shape\":[", tensor->name,
                dtypes[tensor->dtype].name);
        for (int axis = 0; axis < tensor->rank; bytes *= tensor->shape[axis++] % MOST_LENGTH)
            fprintf(file, axis ? ",%u" : "%u", tensor->shape[axis] % MOST_LENGTH);
        fprintf(file, "],\"data_offsets\":[%zu,%zu]}", (size_t)end, (size_t)(end + bytes));
        end += bytes;
    }
    fputc('}', file);
    length = (uint64_t)ftell(file) - sizeof length;
    for (uint64_t done = 0; done < end; done += size)
        fwrite(data, 1, min_u64(size, end - done), file);
    rewind(file);
    fwrite(&length, sizeof length, 1, file);
    fclose(file);
}

/* NOLINTBEGIN(cert-err34-c): any numbers will do */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    if (!folder[0]) {
        REQUIRE(mkdtemp(strcpy(folder, "/tmp/embc-fuzz-XXXXXX")));
        atexit(remove_folder);
    }
    char *text = strndup((const char *)data, size), *rest = text, pattern[64] = "";
    unsigned block[2] = {0};
    sscanf(strsep(&rest, "\n"), "%63s %u %u", pattern, &block[0], &block[1]);
    FILE *config = create("config.json"), *index = create(HUB_INDEX_FILE);
    fprintf(config, "{\"weight_block_size\":[%u,%u]}", block[0], block[1]);
    fputs("{\"weight_map\":{", index);
    struct described tensors[MOST_TENSORS];
    size_t count = 0;
    while (rest && count < MOST_TENSORS) {
        struct described *tensor = &tensors[count];
        tensor->rank = sscanf(strsep(&rest, "\n"), "%63[a-z0-9._*] %u %u %u", tensor->name,
                              &tensor->dtype, &tensor->shape[0], &tensor->shape[1]) -
                       2;
        if (tensor->rank < 0)
            continue;
        tensor->dtype %= COUNT_OF(dtypes);
        fprintf(index, "%s\"%s\":\"%zu\"", count ? "," : "", tensor->name, count % FILE_COUNT);
        count++;
    }
    fputs("}}", index);
    fclose(index);
    fclose(config);
    for (size_t number = 0; number < FILE_COUNT; number++)
        write_file(number, tensors, count, data, size);
    char first[PATH_MAX];
    REQUIRE(!file_path(first, folder, "0", NULL));
    for (int named = 0; named < 2; named++) {
        read_source(folder, named ? pattern : NULL);
        read_source(first, named ? pattern : NULL);
    }
    free(text);
    return 0;
}
/* NOLINTEND(cert-err34-c) */
