/* A model's durable state: the file "commit", and a file NAME.snapshot for each snapshot. Each
 * holds an image, and is replaced by a rename once all that it names is durable. Any thread may
 * call. */
#ifndef EMBC_STORAGE_COMMITS_H
#define EMBC_STORAGE_COMMITS_H

#include "storage/image.h"

struct commits;

/* Writes the commit of a model with no rows, durably but for its name. */
embc_status commits_start(const char *directory, embc_error *);

/* Gives the newest commit, holds the runs of it and of the snapshots, and deletes the others.
 * With `newest` NULL it leaves that commit unread, and deletes nothing. */
embc_status commits_open(const char *directory, struct runs *, struct commits **,
                         struct image *newest, embc_error *);
/* Call it after all others have let go of their runs: from here on, files stay. */
void commits_close(struct commits *);

/* Makes the image the newest commit, and a snapshot too unless that is NULL. */
embc_status commits_add(struct commits *, struct image *, const char *snapshot, bool replace,
                        struct progress, embc_error *);
embc_status commits_read_snapshot(struct commits *, const char *name, struct image *, embc_error *);
embc_status commits_delete_snapshot(struct commits *, const char *name, embc_error *);
embc_status commits_list_snapshots(struct commits *, embc_snapshot_info **, uint32_t *count,
                                   embc_error *);
embc_status commits_verify(struct commits *, struct progress, uint64_t *bytes, embc_error *);

#endif
