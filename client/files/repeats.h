/* Finding a key that a tensor has twice, in bounded memory. */
#ifndef EMBC_REPEATS_H
#define EMBC_REPEATS_H

#include "client/files/tensor_set.h"

/* EMBC_INVALID if there is one. It reads the keys once for every 8 million of them. */
embc_status check_no_repeats(struct tensor_set *, const struct named_tensor *keys,
                             embc_error *error);

#endif
