/* The forms that an export's weights can take. A row of int8 or int4 has the bytes of torch's
 * embedding_bag_byte_prepack or embedding_bag_4bit_prepack: its codes, a scale and a bias. */
#ifndef EMBC_PACKING_H
#define EMBC_PACKING_H

#include "protocol/base/error.h"
#include "protocol/base/table_spec.h"

#include <stddef.h>

enum packing { PACKING_FP32, PACKING_BF16, PACKING_FP16, PACKING_INT8, PACKING_INT4 };

/* "fp32" and so on; NULL past the last. */
const char *packing_name(unsigned packing);

/* For an export with or without optimizer state. A NULL `name` is fp32. */
embc_status packing_choose(const char *name, bool state, enum packing *, embc_error *error);

/* A table without rows, such as a shard's label, may have any dim. */
embc_status packing_check_dim(enum packing, const struct table_info *, embc_error *error);

/* The tensor's dtype, its second dimension, and the bytes of a row. */
const char *packed_dtype(enum packing);
uint32_t packed_width(enum packing, uint32_t dim);
uint32_t packed_bytes(enum packing, uint32_t dim);

/* Returns false if the packed row would not read back as finite values. */
bool pack_row(enum packing, const float *values, uint32_t dim, void *packed);

void unpack_row(enum packing, const void *packed, uint32_t dim, float *values);

#endif
