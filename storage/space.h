/* The account of disk space. Its rule: a store takes rows, and runs an ordinary compaction, only if
 * enough stays free for the reclaimer to shrink the working copy and every holder to its live rows.
 * So a store cannot fill the disk so far that it could not empty it again.
 *
 *     free         what the file system reports, or what storage.model_limit leaves
 *     - pending    rows in the write-back buffer, and reservations
 *     - claimed    the most that running compactions may write
 *     = spare      which the reclaimer may use
 *     - reserve    to compact the working copy's level 0, and then its largest key range
 *     - debts      the same for the holders
 *     - staging    the files that imports are writing
 *     = room       for rows and ordinary compactions
 *
 * Each term is summed over the stores on one file system. When the reclaimer has nothing more to
 * gain, the debts are waived, and a checkpoint may use the reserve too, since it saves the steps.
 *
 * Call these with the storage's lock held, unless they say otherwise. */
#ifndef EMBC_STORAGE_SPACE_H
#define EMBC_STORAGE_SPACE_H

#include "storage/holders.h"
#include "storage/io/disk.h"

struct store;

struct space_account {
    struct disk_space disk; /* as last sampled, like the next three */
    uint64_t used_bytes;    /* by its SST files, recycled ones included */
    uint64_t files;
    struct holder_totals holders;
    uint64_t live_bytes;      /* of the working copy, or LIVE_BYTES_UNKNOWN */
    uint64_t manifest_bytes;  /* about what the file of its next commit takes */
    uint64_t checkpoint_debt; /* of the checkpoint, from its capture until it is a holder */
    uint64_t staging_bytes;   /* of the files that imports are writing */
    bool debts_waived;
    uint64_t changes; /* rises whenever the reclaimer may find something new */
    /* A file system may report freed space late, so it counts as full only by a later sample. */
    uint64_t sampled_ns, doubt_until_ns;
};

enum space_pressure {
    SPACE_AMPLE,
    SPACE_SHORT,     /* the reclaimer takes what is cheap */
    SPACE_EXHAUSTED, /* there is no room, and it takes all that it can */
};

/* Without the lock. Samples the disk. The second is for when the store's files have changed. Give
 * a claim or pending rows up only after it. */
void space_sample(struct store *);
void space_update(struct store *);

enum space_pressure space_pressure(const struct store *);
uint64_t space_spare_bytes(const struct store *);
/* What an ordinary compaction may write. */
uint64_t space_room_bytes(const struct store *);
/* The pages of the write-back buffer that it may fill now. */
uint32_t space_room_pages(const struct store *, bool for_checkpoint);
/* A batch is sealed at this many pages, so that one file never needs much room to be compacted. */
uint32_t space_most_batch_pages(const struct store *);
/* Whether level 0 should be compacted before the checkpoint is captured, to spare it that debt. */
bool space_wants_level0_empty(const struct store *);

/* An error if there is no room for rows, and nothing that storage does will make any. */
embc_status space_health(const struct store *, embc_error *);

#endif
