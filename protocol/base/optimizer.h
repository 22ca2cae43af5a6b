/* What each optimizer is called, and which state arrays it keeps beside a row's weights. */
#ifndef EMBC_OPTIMIZER_H
#define EMBC_OPTIMIZER_H

#include "protocol/base/types.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { OPTIMIZER_COUNT = EMBC_SPARSE_ADAM + 1 };

struct optimizer_traits {
    const char *name;
    uint32_t state_count;
    struct {
        const char *name;
        bool rowwise; /* one value a row, not `dim` */
    } states[EMBC_MAX_STATES];
};

extern const struct optimizer_traits optimizer_traits[OPTIMIZER_COUNT];

/* The values that a row has in state array `state`: 0 where the optimizer has no such array. */
uint32_t state_width(const embc_table_spec *spec, uint32_t state);

#ifdef __cplusplus
}
#endif
#endif
