#include "client/files/table_parts.h"

#include "client/files/lists.h"
#include "client/files/tensor_names.h"

#include <inttypes.h>
#include <stdio.h>

#define WEIGHT_DTYPES "F32, F16, BF16, F64, F8_E4M3 or F8_E5M2"

/* A failure that concerns the checkpoint as a whole. */
#define REFUSE(set, error, status, ...)                                                            \
    file_blame((set)->path, FAIL(error, status, __VA_ARGS__), error)

static const struct named_tensor *weight_of(const struct table_part *part) {
    return part->columns[COLUMN_WEIGHT];
}

embc_status part_take(struct tensor_set *set, struct table_part *part,
                      const struct table_spec *spec, enum column column, struct named_tensor *named,
                      embc_error *error) {
    TRY(tensor_set_load(set, named, error));
    const struct tensor *tensor = named->tensor;
    bool integers = column < COLUMN_WEIGHT;
    uint32_t width = column_is_scalar(spec, column) ? 1 : spec->dim;
    if (!(integers ? tensor_has_integers(tensor) : tensor_has_floats(tensor)))
        return FAIL(error, EMBC_INVALID, "%s: tensor \"%s\" must be of %s, not %s",
                    named->file->path, named->name,
                    integers ? "I64, U64, I32 or U32" : "F32, F16, BF16 or F64", tensor->dtype);
    if (tensor->rank < 1 || tensor->rank > 2 || tensor->rows != part->rows ||
        tensor->width != width)
        return FAIL(error, EMBC_INVALID,
                    "%s: tensor \"%s\" must have %" PRIu64 " rows of %u, to go with the weights",
                    named->file->path, named->name, part->rows, width);
    part->columns[column] = named;
    named->used = true;
    return EMBC_OK;
}

/* ---- Weights ---- */

static embc_status check_weight(const struct tensor *weight, const struct table_parts *parts,
                                embc_error *error) {
    if (weight->rank != 2 || !weight->width || weight->width > EMBC_MAX_DIM)
        return FAIL(error, EMBC_INVALID,
                    "tensor \"%s\" must have the shape [rows, dim], with dim from 1 to %d",
                    weight->name, EMBC_MAX_DIM);
    if (!tensor_has_floats(weight) && !tensor_has_fp8(weight))
        return FAIL(error, EMBC_INVALID, "tensor \"%s\" must be of " WEIGHT_DTYPES ", not %s",
                    weight->name, weight->dtype);
    if (parts->count && weight->width != parts->dim)
        return FAIL(error, EMBC_INVALID, "tensor \"%s\" has dim %" PRIu64 ", but \"%s\" has dim %u",
                    weight->name, weight->width, weight_of(parts->items)->name, parts->dim);
    return EMBC_OK;
}

static embc_status add_part(struct tensor_set *set, struct table_parts *parts,
                            struct named_tensor *weight, embc_error *error) {
    TRY(tensor_set_load(set, weight, error));
    TRY(tensor_blame(weight, check_weight(weight->tensor, parts, error), error));
    if (!list_grow(&parts->items, parts->count, sizeof *parts->items))
        return FAIL_NO_MEMORY(error, "a list of tensors");
    parts->items[parts->count++] =
        (struct table_part){.columns[COLUMN_WEIGHT] = weight, .rows = weight->tensor->rows};
    parts->rows += weight->tensor->rows;
    parts->dim = (uint32_t)weight->tensor->width;
    weight->used = true;
    return EMBC_OK;
}

/* Whether it could be a table. Of a tensor that is not loaded, only the name is known. */
static bool is_matrix(const struct tensor_set *set, const struct named_tensor *named) {
    const struct tensor *tensor = named->tensor;
    if (tensor && (tensor->rank != 2 || (!tensor_has_floats(tensor) && !tensor_has_fp8(tensor))))
        return false;
    return !name_has_scale(named->name) && !is_companion(set, named->name, "*");
}

struct name_list {
    char text[400];
    size_t count;
};

/* Names the first few. Those with "emb" come first, since a checkpoint may have thousands. */
static struct name_list list_matrices(const struct tensor_set *set) {
    enum { MOST_LISTED = 4 };
    struct name_list list = {"", 0};
    size_t length = 0;
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < set->count; i++) {
            const char *name = set->tensors[i].name;
            if ((strstr(name, "emb") ? 0 : 1) == round && is_matrix(set, &set->tensors[i]) &&
                ++list.count <= MOST_LISTED)
                length += (size_t)snprintf(list.text + length, sizeof list.text - length,
                                           "%s\"%.80s\"", length ? ", " : "", name);
        }
    }
    if (list.count > MOST_LISTED)
        snprintf(list.text + length, sizeof list.text - length, " and %zu more",
                 list.count - MOST_LISTED);
    return list;
}

static embc_status refuse_name(const struct tensor_set *set, const char *name, embc_error *error) {
    struct name_list list = list_matrices(set);
    return REFUSE(set, error, EMBC_NOT_FOUND, "it has no tensor \"%s\"%s%s", name,
                  list.count ? ", but " : "", list.text);
}

/* A quantized matrix that we cannot read must not lose to its scales, whatever they are called. */
static struct named_tensor *find_quantized(const struct tensor_set *set,
                                           const struct named_tensor *only) {
    for (size_t i = 0; i < set->count; i++) {
        const struct tensor *tensor = set->tensors[i].tensor;
        if (tensor->rank == 2 && tensor->width > 1 && !tensor_has_floats(tensor) &&
            !is_companion(set, tensor->name, "*") &&
            (!only || (tensor->rows == only->tensor->rows && tensor->width > only->tensor->width)))
            return &set->tensors[i];
    }
    return NULL;
}

static embc_status add_only_matrix(struct tensor_set *set, struct table_parts *parts,
                                   embc_error *error) {
    struct named_tensor *only = NULL;
    for (size_t i = 0; i < set->count; i++)
        TRY(tensor_set_load(set, &set->tensors[i], error));
    for (size_t i = 0; i < set->count; i++) {
        if (!is_matrix(set, &set->tensors[i]))
            continue;
        if (only)
            return REFUSE(set, error, EMBC_INVALID, "name the tensor to import: it has %s",
                          list_matrices(set).text);
        only = &set->tensors[i];
    }
    struct named_tensor *quantized = find_quantized(set, only);
    if (!only && !quantized)
        return REFUSE(set, error, EMBC_INVALID,
                      "it has no tensor of shape [rows, dim] and of " WEIGHT_DTYPES
                      ", other than scales");
    return add_part(set, parts, quantized ? quantized : only, error);
}

static int by_natural_name(const void *left, const void *right) {
    return compare_naturally(weight_of(left)->name, weight_of(right)->name);
}

/* A part that the index has lost would shift the keys of all those after it. */
static embc_status check_all_listed(const struct tensor_set *set, const char *pattern,
                                    embc_error *error) {
    for (const struct tensor_file *file = set->files; file < set->files + set->file_count; file++) {
        for (size_t i = 0; i < file->contents.tensor_count; i++) {
            const char *name = file->contents.tensors[i].name;
            if (name_matches(pattern, name) && !tensor_set_find(set, "", 0, name))
                return FAIL(error, EMBC_CORRUPT, "%s: its tensor \"%s\" is not in the index",
                            file->path, name);
        }
    }
    return EMBC_OK;
}

/* So would a file that is missing, where no index lists them. */
static embc_status check_no_gap(const struct tensor_set *set, const struct table_parts *parts,
                                embc_error *error) {
    for (size_t i = 1; !set->folder.index && i < parts->count; i++) {
        const struct named_tensor *before = weight_of(&parts->items[i - 1]);
        const struct named_tensor *after = weight_of(&parts->items[i]);
        int64_t distance;
        if (before->file != after->file &&
            names_are_numbered(before->name, after->name, &distance) && distance > 1)
            return REFUSE(set, error, EMBC_NOT_FOUND,
                          "a file may be missing between \"%s\" and \"%s\"; if none is, list the "
                          "tensors in a " HUB_INDEX_FILE,
                          before->name, after->name);
    }
    return EMBC_OK;
}

static embc_status add_matches(struct tensor_set *set, const char *pattern,
                               struct table_parts *parts, embc_error *error) {
    for (size_t i = 0; i < set->count; i++) {
        const char *name = set->tensors[i].name;
        if (name_matches(pattern, name) && !is_companion(set, name, pattern) &&
            (!name_has_scale(name) || strstr(pattern, "scale")))
            TRY(add_part(set, parts, &set->tensors[i], error));
    }
    if (!parts->count)
        return refuse_name(set, pattern, error);
    if (set->folder.is_partial)
        return REFUSE(
            set, error, EMBC_INVALID,
            "it is one file of several, and others may match \"%s\"; name the whole folder instead",
            pattern);
    qsort(parts->items, parts->count, sizeof *parts->items, by_natural_name);
    TRY(check_all_listed(set, pattern, error));
    return check_no_gap(set, parts, error);
}

/* ---- Scales ---- */

/* Plain fp8 has no scales. But where some may exist, leaving them out would give wrong rows. */
static embc_status check_unscaled(const struct tensor_set *set, const struct named_tensor *weight,
                                  embc_error *error) {
    if (set->folder.is_partial || set->folder.index)
        return REFUSE(set, error, EMBC_INVALID, "it has no scales for the fp8 tensor \"%s\"%s",
                      weight->name, set->folder.index ? "" : "; name the whole folder instead");
    for (size_t i = 0; i < set->count; i++) {
        const struct tensor *other = set->tensors[i].tensor;
        if (name_has_scale(other->name) ||
            (tensor_has_floats(other) && !is_companion(set, other->name, "*") &&
             (other->rows == 1 || other->rows == weight->tensor->rows) &&
             other->width < weight->tensor->width))
            return REFUSE(set, error, EMBC_INVALID,
                          "tensor \"%s\" may hold the scales of \"%s\": call it \"%s_scale\"",
                          other->name, weight->name, weight->name);
    }
    return EMBC_OK;
}

static embc_status find_part_scales(struct tensor_set *set, struct table_part *part,
                                    embc_error *error) {
    const struct named_tensor *weight = weight_of(part);
    if (!tensor_has_fp8(weight->tensor))
        return EMBC_OK;
    TRY(file_blame(set->path, find_scales(set, weight->name, &part->scales.grid, error), error));
    if (!part->scales.grid)
        return check_unscaled(set, weight, error);
    part->scales.grid->used = true;
    return tensor_set_load(set, part->scales.grid, error);
}

/* Which rows of a shared grid are a part's follows from the sizes of all the parts. */
static embc_status check_all_sharers(const struct tensor_set *set, const struct table_part *part,
                                     embc_error *error) {
    const struct named_tensor *weight = weight_of(part), *grid = part->scales.grid;
    if (grid->tensor->rows == 1)
        return EMBC_OK;
    bool left_out =
        set->folder.is_partial && module_length(grid->name) < module_length(weight->name);
    for (const struct named_tensor *other = set->tensors; other < set->tensors + set->count;
         other++) {
        struct named_tensor *its_grid;
        bool alike = other->tensor ? tensor_has_fp8(other->tensor)
                                   : names_are_numbered(weight->name, other->name, &(int64_t){0});
        left_out |= alike && !other->used && !find_scales(set, other->name, &its_grid, NULL) &&
                    its_grid == grid;
    }
    if (left_out)
        return REFUSE(set, error, EMBC_INVALID,
                      "tensor \"%s\" shares the scales in \"%s\" with others; import them all from "
                      "the whole folder, with a * in the name",
                      weight->name, grid->name);
    return EMBC_OK;
}

/* Parts that follow each other and share a grid are one matrix to it. */
static embc_status fit_scales(struct tensor_set *set, struct table_parts *parts,
                              embc_error *error) {
    for (size_t first = 0, end; first < parts->count; first = end) {
        struct scales scales = parts->items[first].scales;
        uint64_t rows = 0;
        for (end = first; end < parts->count && parts->items[end].scales.grid == scales.grid; end++)
            rows += parts->items[end].rows;
        if (!scales.grid)
            continue;
        TRY(check_all_sharers(set, &parts->items[first], error));
        TRY(scales_fit(set, &scales, rows, parts->dim, error));
        for (size_t i = first; i < end; scales.first_row += parts->items[i++].rows) {
            parts->items[i].scales = scales;
            if (scales.grid->tensor->rows == end - first &&
                scales.first_row != (i - first) * scales.block.rows)
                return REFUSE(set, error, EMBC_INVALID,
                              "each row of \"%s\" may be for a shard, or for a block of %" PRIu64
                              " rows: give each shard scales of its own",
                              scales.grid->name, scales.block.rows);
        }
    }
    return EMBC_OK;
}

/* ---- Keys ---- */

/* Keys under another name would silently become 0 to N - 1. */
static embc_status check_no_stray_keys(const struct tensor_set *set, uint64_t rows,
                                       embc_error *error) {
    for (size_t i = 0; i < set->count; i++) {
        const struct tensor *tensor = set->tensors[i].tensor;
        if (tensor && tensor_has_integers(tensor) && tensor->rank && tensor->width == 1 &&
            tensor->rows == rows &&
            strcmp(tensor->name + module_length(tensor->name), "stamps") != 0)
            return REFUSE(set, error, EMBC_INVALID,
                          "tensor \"%s\" may hold the keys: call it \"keys\", or else name the "
                          "tensor to import as keys 0 to N - 1",
                          tensor->name);
    }
    return EMBC_OK;
}

/* The "keys" in a module are for its "weight", or else for the one matrix that they fit. */
static embc_status find_module_keys(struct tensor_set *set, const struct named_tensor *weight,
                                    struct named_tensor **keys, embc_error *error) {
    size_t module = module_length(weight->name);
    struct named_tensor *found = tensor_set_find(set, weight->name, module, "keys");
    if (!found || tensor_set_find(set, weight->name, module, "weight"))
        return EMBC_OK;
    TRY(tensor_set_load(set, found, error));
    for (struct named_tensor *other = set->tensors; other < set->tensors + set->count; other++) {
        if (other == weight || module_length(other->name) != module ||
            strncmp(other->name, weight->name, module) != 0)
            continue;
        TRY(tensor_set_load(set, other, error));
        if (!is_matrix(set, other) || other->tensor->rows != found->tensor->rows)
            continue;
        if (weight->tensor->rows != found->tensor->rows)
            return EMBC_OK;
        return REFUSE(set, error, EMBC_INVALID,
                      "tensor \"%s\" may hold the keys of \"%s\" or of \"%s\": call it \"%s.keys\" "
                      "for the first",
                      found->name, weight->name, other->name, weight->name);
    }
    *keys = found;
    return EMBC_OK;
}

static embc_status find_keys(struct tensor_set *set, struct table_part *part, bool named,
                             embc_error *error) {
    struct named_tensor *keys = find_companion(set, weight_of(part)->name, "keys");
    if (!keys)
        TRY(find_module_keys(set, weight_of(part), &keys, error));
    if (!keys && !named)
        keys = tensor_set_find(set, "", 0, "keys");
    if (keys)
        return part_take(set, part, &(struct table_spec){0}, COLUMN_KEYS, keys, error);
    return named ? EMBC_OK : check_no_stray_keys(set, part->rows, error);
}

embc_status parts_choose(struct tensor_set *set, const char *name, struct table_parts *parts,
                         embc_error *error) {
    struct named_tensor *exact = tensor_set_find(set, "", 0, name ? name : "weight");
    if (exact)
        TRY(add_part(set, parts, exact, error));
    else
        TRY(name ? add_matches(set, name, parts, error) : add_only_matrix(set, parts, error));
    for (size_t i = 0; i < parts->count; i++)
        TRY(find_part_scales(set, &parts->items[i], error));
    TRY(fit_scales(set, parts, error));
    return exact || !name ? find_keys(set, parts->items, name != NULL, error) : EMBC_OK;
}

/* ---- State ---- */

embc_status parts_find_state(struct tensor_set *set, const struct table_spec *spec,
                             struct table_parts *parts, embc_error *error) {
    for (enum column column = COLUMN_STATES; column < COLUMN_COUNT; column++) {
        const char *role = column_name(spec, column);
        for (struct table_part *part = parts->items; role && part < parts->items + parts->count;
             part++) {
            struct named_tensor *state = find_companion(set, weight_of(part)->name, role);
            if (state)
                TRY(part_take(set, part, spec, column, state, error));
            if (!state != !parts->items->columns[column])
                return REFUSE(set, error, EMBC_INVALID,
                              "tensor \"%s\" has the state \"%s\" beside it, but \"%s\" has none",
                              weight_of(state ? part : parts->items)->name, role,
                              weight_of(state ? parts->items : part)->name);
        }
    }
    return EMBC_OK;
}
