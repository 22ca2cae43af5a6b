/* What the names in a foreign checkpoint mean: which tensors make a table, and which belong to one
 * of those as its keys, its optimizer state or its scales. */
#ifndef EMBC_TENSOR_NAMES_H
#define EMBC_TENSOR_NAMES_H

#include "client/files/tensor_set.h"

/* A star stands for any text, and nothing else is special. */
bool name_matches(const char *pattern, const char *name);

/* As strcmp(), but a run of digits counts as a number: "shard_2" comes before "shard_10". */
int compare_naturally(const char *left, const char *right);

/* Whether the names differ in one number alone. If so, `*distance` is the second less the first. */
bool names_are_numbered(const char *first, const char *second, int64_t *distance);

/* The length of its module's name with the dot: 6 for "users.weight", and 0 for "weight". */
size_t module_length(const char *name);

bool name_has_scale(const char *name);

/* For "users.weight" and "sum": "users.sum", "users.weight.sum" or "users.weight_sum"; or NULL. */
struct named_tensor *find_companion(const struct tensor_set *, const char *weight,
                                    const char *role);

/* Its own scales, or else those of the module above, which all its shards share; or NULL. */
embc_status find_scales(const struct tensor_set *, const char *weight, struct named_tensor **,
                        embc_error *error);

/* Whether it has the keys, the state or the scales of another tensor that matches `pattern`. */
bool is_companion(const struct tensor_set *, const char *name, const char *pattern);

#endif
