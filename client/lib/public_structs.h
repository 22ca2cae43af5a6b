/* From the structs of embcache.h, which the ABI fixes, to those behind it, and back. */
#ifndef EMBC_PUBLIC_STRUCTS_H
#define EMBC_PUBLIC_STRUCTS_H

#include "client/embcache.h"
#include "protocol/base/table_spec.h"

/* With every named option at its default. */
struct table_spec table_spec_of(const embc_table_spec *);
struct hyperparameters hyperparameters_of(const embc_hyperparameters *);

embc_table_spec public_spec(const struct table_spec *);
embc_table_info public_info(const struct table_info *);

/* Each makes a list for the caller to free, or returns NULL when out of memory. */
embc_table_info *public_infos(const struct table_info *, size_t count);
embc_table_details *public_details(const struct table_info *, size_t count);

#endif
