/* Placing an export in its model's history: its link, and for a delta what differs from its parent.
 */
#ifndef EMBC_EXPORT_LINK_H
#define EMBC_EXPORT_LINK_H

#include "client/files/manifest.h"
#include "protocol/messages.h"

/* Set the first five, and zero the rest. */
struct export_link {
    embc_client *client;
    const embc_export_options *options;
    const char *after, *after_snapshot; /* one of them names the parent of a delta */
    bool or_all;                        /* it makes a full export if that parent cannot serve */
    struct manifest parent;             /* only its link is of use */
    embc_scan *scan;
    struct reply state; /* the scan's history */
    struct link *link;
};

bool export_takes_table(const embc_export_options *, const char *name);

embc_status export_link_read_parent(struct export_link *, embc_error *);

/* Fills the link, with the tables that the export takes in the scan's order. It fails, with the
 * advice to export all, if the parent cannot serve and `or_all` is not set. A daemon of the first
 * release has no history, and the link then has no source. */
embc_status export_link_make(struct export_link *, embc_scan *, struct link *, embc_error *);

/* What a scan must give for this table of the link. */
struct entries_request export_link_entries(const struct export_link *, const struct link_table *);

void export_link_free(struct export_link *);

#endif
