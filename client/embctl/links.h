/* The folder that publish writes and follow reads. Each link is an export in a folder of its own,
 * whose name says all that is needed to choose among them:
 *
 *     CHAIN-INDEX-stepSTEP[-shardIofN]-TIME        000003-000007-step120-20260102T030405.678Z
 *
 * Index 0 is a full export, and each later one is a delta of the one before it. The shards of a job
 * share the numbers of their chains, and links of different chains never belong together. */
#ifndef EMBCTL_LINKS_H
#define EMBCTL_LINKS_H

#include "client/files/file.h"

enum { MOST_SHARDS = 1 << 16 };

/* Empty tables whose names begin so say which shard a model holds. A follower holds all. */
#define SHARD_LABELS "embcache.torch: "

struct link_name {
    uint64_t chain, index, step;
    uint32_t shard, shards; /* 0 of 1 for a model that is whole */
    int64_t unix_ms;        /* when its view was taken */
};

struct link_list {
    struct link_name *items; /* by chain, shard and index */
    size_t count;
};

struct link_path {
    char text[PATH_MAX];
};

/* Only a name that link_path() gives counts, so a copy such as "NAME (1)" does not. */
bool link_parse_name(const char *name, struct link_name *);
/* Other names are ignored, and a missing folder is empty. Free the items even after a failure. */
embc_status links_list(const char *folder, struct link_list *, embc_error *);
/* The folder's path must be shorter than half of PATH_MAX. */
struct link_path link_path(const char *folder, const struct link_name *);

int64_t unix_ms_now(void);

#endif
