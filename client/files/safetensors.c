#include "client/files/safetensors.h"

#include "client/files/file.h"
#include "client/files/floats.h"
#include "client/files/json.h"
#include "client/files/lists.h"
#include "protocol/base/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the format is little-endian");

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000, CONVERSION_BYTES = 64 << 10 };

/* The element types that rows can be made of. */
enum element_type { F32, F16, BF16, F64, E8M0, U8, E4M3, E5M2, I64, U64, I32, U32, OTHER };

static const struct {
    const char *name;
    size_t bytes;
} elements[] = {{"F32", 4},     {"F16", 2}, {"BF16", 2},    {"F64", 8},
                {"F8_E8M0", 1}, {"U8", 1},  {"F8_E4M3", 1}, {"F8_E5M2", 1},
                {"I64", 8},     {"U64", 8}, {"I32", 4},     {"U32", 4}};

static enum element_type element_of(const struct tensor *tensor) {
    enum element_type element = 0;
    while (element < OTHER && strcmp(elements[element].name, tensor->dtype) != 0)
        element++;
    return element;
}

bool tensor_has_floats(const struct tensor *tensor) {
    return element_of(tensor) <= F64;
}

bool tensor_has_scales(const struct tensor *tensor) {
    return element_of(tensor) <= U8;
}

bool tensor_has_fp8(const struct tensor *tensor) {
    return element_of(tensor) == E4M3 || element_of(tensor) == E5M2;
}

bool tensor_has_integers(const struct tensor *tensor) {
    return element_of(tensor) >= I64 && element_of(tensor) < OTHER;
}

static uint64_t saturated_product(uint64_t a, uint64_t b) {
    uint64_t product;
    return __builtin_mul_overflow(a, b, &product) ? UINT64_MAX : product;
}

/* Offsets that are missing, or not a pair, leave `begin` above `end`. */
static struct tensor parse_tensor(struct parser *parser, const char *name) {
    struct tensor tensor = {.name = name, .dtype = "", .rows = 1, .width = 1, .begin = 1};
    for (parser_enter(parser, '{'); parser_more(parser, '}');) {
        const char *key = parser_key(parser);
        if (strcmp(key, "dtype") == 0) {
            tensor.dtype = parser_string(parser);
        } else if (strcmp(key, "shape") == 0) {
            for (parser_enter(parser, '['); parser_more(parser, ']');) {
                uint64_t *size = tensor.rank++ ? &tensor.width : &tensor.rows;
                *size = saturated_product(*size, parser_count(parser));
            }
        } else if (strcmp(key, "data_offsets") == 0) {
            size_t count = 0;
            for (parser_enter(parser, '['); parser_more(parser, ']');)
                *(count++ ? &tensor.end : &tensor.begin) = parser_count(parser);
            if (count != 2)
                tensor.begin = 1, tensor.end = 0;
        } else {
            parser_skip(parser);
        }
    }
    return tensor;
}

static embc_status parse_header(struct safetensors *file, size_t size, embc_error *error) {
    struct parser parser = parser_open(file->header, size);
    for (parser_enter(&parser, '{'); parser_more(&parser, '}');) {
        const char *name = parser_key(&parser);
        if (strcmp(name, "__metadata__") != 0) {
            if (!list_grow(&file->tensors, file->tensor_count, sizeof *file->tensors))
                return FAIL_NO_MEMORY(error, "its header");
            file->tensors[file->tensor_count++] = parse_tensor(&parser, name);
        } else if (!parser_null(&parser)) {
            for (parser_enter(&parser, '{'); parser_more(&parser, '}');) {
                if (!list_grow(&file->metadata, file->metadata_count, sizeof *file->metadata))
                    return FAIL_NO_MEMORY(error, "its header");
                struct metadatum *metadatum = &file->metadata[file->metadata_count++];
                metadatum->key = parser_key(&parser);
                metadatum->value = parser_string(&parser);
            }
        }
    }
    return parser_finish(&parser, error);
}

static int by_name(const void *left, const void *right) {
    return strcmp(((const struct tensor *)left)->name, ((const struct tensor *)right)->name);
}

static int by_place(const void *left, const void *right) {
    const struct tensor *a = left, *b = right;
    if (a->begin != b->begin)
        return a->begin < b->begin ? -1 : 1;
    return (a->end > b->end) - (a->end < b->end);
}

static void sort(struct safetensors *file, int (*compare)(const void *, const void *)) {
    if (file->tensor_count)
        qsort(file->tensors, file->tensor_count, sizeof *file->tensors, compare);
}

/* Turns offsets into positions in the file. */
static embc_status place_tensors(struct safetensors *file, uint64_t start, uint64_t size,
                                 embc_error *error) {
    uint64_t filled = 0;
    sort(file, by_place);
    for (size_t i = 0; i < file->tensor_count; i++) {
        struct tensor *tensor = &file->tensors[i];
        enum element_type element = element_of(tensor);
        uint64_t values = saturated_product(tensor->rows, tensor->width);
        if (tensor->begin != filled || tensor->end < filled ||
            (element != OTHER &&
             saturated_product(values, elements[element].bytes) != tensor->end - filled))
            return FAIL(error, EMBC_CORRUPT,
                        "the offsets of tensor \"%s\" do not fit its shape, or its neighbours",
                        tensor->name);
        if (tensor->end > size - start)
            return FAIL(error, EMBC_CORRUPT, "it is cut short in tensor \"%s\"", tensor->name);
        filled = tensor->end;
        tensor->begin += start;
        tensor->end += start;
    }
    if (filled != size - start)
        return FAIL(error, EMBC_CORRUPT, "%" PRIu64 " bytes follow its last tensor",
                    size - start - filled);
    sort(file, by_name);
    for (size_t i = 1; i < file->tensor_count; i++)
        if (by_name(&file->tensors[i - 1], &file->tensors[i]) == 0)
            return FAIL(error, EMBC_CORRUPT, "it has two tensors \"%s\"", file->tensors[i].name);
    return EMBC_OK;
}

/* Says what a file is, where people are likely to bring one of its kind. */
static embc_status refuse_format(const char *start, embc_error *error) {
    static const struct {
        const char *magic;
        const char *advice;
    } formats[] = {
        {"PK\3\4", "a zip archive, as torch.save() writes; use safetensors.torch.save_file()"},
        {"\x80\2\x8a", "a pickle, as torch.save() once wrote; use safetensors.torch.save_file()"},
        {"\x93NUMPY", "a NumPy file; use safetensors.numpy.save_file()"},
        {"\x1f\x8b", "compressed with gzip; unpack it"},
        {"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it"},
        {"version ", "a Git LFS pointer; run git lfs pull"},
    };
    for (size_t i = 0; i < COUNT_OF(formats); i++)
        if (strncmp(start, formats[i].magic, strlen(formats[i].magic)) == 0)
            return FAIL(error, EMBC_INVALID, "it is not a safetensors file but %s",
                        formats[i].advice);
    return FAIL(error, EMBC_CORRUPT, "it is not a safetensors file, or its start is damaged");
}

embc_status safetensors_open(int descriptor, uint64_t size, struct safetensors *file,
                             embc_error *error) {
    file->file = descriptor;
    if (!size)
        return FAIL(error, EMBC_CORRUPT, "it is empty");
    char start[LENGTH_BYTES + 1] = "";
    TRY(file_read(descriptor, start, min_u64(size, LENGTH_BYTES), 0, error));
    uint64_t length;
    memcpy(&length, start, sizeof length);
    if (size <= LENGTH_BYTES || !length || length > MAX_HEADER_BYTES)
        return refuse_format(start, error);
    if (length > size - LENGTH_BYTES)
        return FAIL(error, EMBC_CORRUPT, "it is cut short in its header");
    if (!(file->header = malloc(length)))
        return FAIL_NO_MEMORY(error, "its header");
    TRY(file_read(descriptor, file->header, length, LENGTH_BYTES, error));
    TRY(parse_header(file, length, error));
    return place_tensors(file, LENGTH_BYTES + length, size, error);
}

void safetensors_close(struct safetensors *file) {
    free(file->header);
    free(file->tensors);
    free(file->metadata);
}

const struct tensor *safetensors_find(const struct safetensors *file, const char *name) {
    if (!file->tensor_count)
        return NULL;
    return bsearch(&(struct tensor){.name = name}, file->tensors, file->tensor_count,
                   sizeof *file->tensors, by_name);
}

const char *safetensors_metadata(const struct safetensors *file, const char *key) {
    for (size_t i = 0; i < file->metadata_count; i++)
        if (strcmp(file->metadata[i].key, key) == 0)
            return file->metadata[i].value;
    return NULL;
}

union conversion {
    uint8_t bytes[CONVERSION_BYTES];
    uint16_t halves[CONVERSION_BYTES / 2];
    double doubles[CONVERSION_BYTES / 8];
    int32_t signed_words[CONVERSION_BYTES / 4];
    uint32_t words[CONVERSION_BYTES / 4];
};

static void convert(enum element_type element, const union conversion *restrict from, size_t count,
                    void *restrict values, size_t first) {
    float *floats = (float *)values + first;
    int64_t *integers = (int64_t *)values + (element >= I64 ? first : 0);
    for (size_t i = 0; element == F16 && i < count; i++)
        floats[i] = float_from_half(from->halves[i]);
    for (size_t i = 0; element == BF16 && i < count; i++)
        floats[i] = float_from_bf16(from->halves[i]);
    for (size_t i = 0; element == F64 && i < count; i++)
        floats[i] = (float)from->doubles[i];
    for (size_t i = 0; element == E4M3 && i < count; i++)
        floats[i] = float_from_e4m3(from->bytes[i]);
    for (size_t i = 0; element == E5M2 && i < count; i++)
        floats[i] = float_from_e5m2(from->bytes[i]);
    for (size_t i = 0; (element == E8M0 || element == U8) && i < count; i++)
        floats[i] = float_from_e8m0(from->bytes[i]);
    for (size_t i = 0; element == I32 && i < count; i++)
        integers[i] = from->signed_words[i];
    for (size_t i = 0; element == U32 && i < count; i++)
        integers[i] = from->words[i];
}

embc_status tensor_read(const struct safetensors *file, const struct tensor *tensor,
                        uint64_t first_row, size_t row_count, void *values, embc_error *error) {
    enum element_type element = element_of(tensor);
    if (element == OTHER)
        return FAIL(error, EMBC_INVALID, "tensor \"%s\" is of %s", tensor->name, tensor->dtype);
    size_t bytes = elements[element].bytes, count = row_count * tensor->width;
    uint64_t offset = tensor->begin + first_row * tensor->width * bytes;
    if (element == F32 || element == I64 || element == U64)
        return file_read(file->file, values, count * bytes, offset, error);
    union conversion piece;
    for (size_t done = 0, more; done < count; done += more) {
        more = min_u64(count - done, sizeof piece / bytes);
        TRY(file_read(file->file, &piece, more * bytes, offset + done * bytes, error));
        convert(element, &piece, more, values, done);
    }
    return EMBC_OK;
}
