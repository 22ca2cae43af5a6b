#include "client/files/tensor_names.h"

#include "protocol/base/optimizer.h"
#include "protocol/base/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define DIGITS "0123456789"

/* All of these multiply the stored values, also the "inverse" of Transformers and DeepSeek. */
static const char *const scale_roles[] = {"scale",        "scales",           "scale_inv",
                                          "weight_scale", "weight_scale_inv", "scale_weight"};

bool name_matches(const char *pattern, const char *name) {
    const char *after_star = NULL, *resume = NULL;
    while (*name) {
        if (*pattern == '*')
            after_star = ++pattern, resume = name;
        else if (*pattern == *name)
            pattern++, name++;
        else if (after_star)
            pattern = after_star, name = ++resume;
        else
            return false;
    }
    return !pattern[strspn(pattern, "*")];
}

int compare_naturally(const char *left, const char *right) {
    const char *a = left, *b = right;
    while (*a && *b) {
        if (!strchr(DIGITS, *a) || !strchr(DIGITS, *b)) {
            if (*a != *b)
                break;
            a++, b++;
            continue;
        }
        a += strspn(a, "0"), b += strspn(b, "0");
        size_t a_digits = strspn(a, DIGITS), b_digits = strspn(b, DIGITS);
        int order = a_digits == b_digits ? strncmp(a, b, a_digits) : a_digits < b_digits ? -1 : 1;
        if (order)
            return order;
        a += a_digits, b += b_digits;
    }
    return *a || *b ? strcmp(a, b) : strcmp(left, right);
}

bool names_are_numbered(const char *first, const char *second, int64_t *distance) {
    size_t at = 0;
    while (first[at] && first[at] == second[at])
        at++;
    while (at && strchr(DIGITS, first[at - 1]))
        at--;
    if (!strspn(first + at, DIGITS) || !strspn(second + at, DIGITS))
        return false;
    char *first_rest, *second_rest;
    *distance = strtoll(second + at, &second_rest, 10) - strtoll(first + at, &first_rest, 10);
    return strcmp(first_rest, second_rest) == 0;
}

static size_t module_within(const char *name, size_t length) {
    const char *dot = memrchr(name, '.', length);
    return dot ? (size_t)(dot - name) + 1 : 0;
}

size_t module_length(const char *name) {
    return module_within(name, strlen(name));
}

bool name_has_scale(const char *name) {
    return strstr(name + module_length(name), "scale") != NULL;
}

static bool is_separator(char letter) {
    return letter == '.' || letter == '_';
}

/* Whether the name ends in that word, and how much comes before it. */
static bool ends_in(const char *name, const char *word, size_t *stem) {
    size_t length = strlen(name);
    *stem = length - min_u64(length, strlen(word));
    return strcmp(name + *stem, word) == 0 && (!*stem || is_separator(name[*stem - 1]));
}

struct named_tensor *find_companion(const struct tensor_set *set, const char *weight,
                                    const char *role) {
    size_t stem;
    struct named_tensor *found =
        ends_in(weight, "weight", &stem) ? tensor_set_find(set, weight, stem, role) : NULL;
    for (const char *separator = "._"; *separator && !found; separator++) {
        char ending[32];
        snprintf(ending, sizeof ending, "%c%s", *separator, role);
        found = tensor_set_find(set, weight, strlen(weight), ending);
    }
    return found;
}

static embc_status take_only(struct named_tensor **found, struct named_tensor *other,
                             const char *weight, embc_error *error) {
    if (other && *found && other != *found)
        return FAIL(error, EMBC_INVALID, "both \"%s\" and \"%s\" may hold the scales of \"%s\"",
                    (*found)->name, other->name, weight);
    *found = other ? other : *found;
    return EMBC_OK;
}

embc_status find_scales(const struct tensor_set *set, const char *weight,
                        struct named_tensor **scales, embc_error *error) {
    *scales = NULL;
    for (size_t i = 0; i < COUNT_OF(scale_roles); i++)
        TRY(take_only(scales, find_companion(set, weight, scale_roles[i]), weight, error));
    size_t stem, module = module_length(weight);
    if (module && ends_in(weight, "weight", &stem) && stem == module)
        module = module_within(weight, module - 1);
    /* A module that has a weight keeps its scales to itself. */
    if (*scales || tensor_set_find(set, weight, module, "weight"))
        return EMBC_OK;
    for (size_t i = 0; i < COUNT_OF(scale_roles); i++)
        TRY(take_only(scales, tensor_set_find(set, weight, module, scale_roles[i]), weight, error));
    return EMBC_OK;
}

static bool has_role(const struct tensor_set *set, const char *name, const char *role,
                     const char *pattern) {
    size_t stem;
    if (!ends_in(name, role, &stem))
        return false;
    const struct named_tensor *owner = tensor_set_find(set, name, stem, "weight");
    if (!owner && stem)
        owner = tensor_set_find(set, name, stem - 1, "");
    return owner && name_matches(pattern, owner->name);
}

bool is_companion(const struct tensor_set *set, const char *name, const char *pattern) {
    bool found = has_role(set, name, "keys", pattern) || has_role(set, name, "step", pattern);
    for (size_t i = 0; i < COUNT_OF(scale_roles); i++)
        found = found || has_role(set, name, scale_roles[i], pattern);
    for (size_t i = 0; i < COUNT_OF(optimizer_traits); i++)
        for (uint32_t s = 0; s < optimizer_traits[i].state_count; s++)
            found = found || has_role(set, name, optimizer_traits[i].states[s].name, pattern);
    return found;
}
