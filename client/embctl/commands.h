/* The commands, by the file that has them. */
#ifndef EMBCTL_COMMANDS_H
#define EMBCTL_COMMANDS_H

#include "client/embctl/run.h"

/* status.c */
embc_status command_status(struct run *, embc_error *);

/* advise.c */
embc_status command_advise(struct run *, embc_error *);

/* lists.c */
embc_status command_models(struct run *, embc_error *);
embc_status command_tables(struct run *, embc_error *);
embc_status command_snapshots(struct run *, embc_error *);

/* usage.c */
embc_status command_usage(struct run *, embc_error *);

/* clients.c */
embc_status command_clients(struct run *, embc_error *);
embc_status command_disconnect(struct run *, embc_error *);

/* get.c */
embc_status command_get(struct run *, embc_error *);

/* store.c */
embc_status command_commit(struct run *, embc_error *);
embc_status command_snapshot(struct run *, embc_error *);
embc_status command_fork(struct run *, embc_error *);
embc_status command_restore(struct run *, embc_error *);
embc_status command_drop(struct run *, embc_error *);
embc_status command_verify(struct run *, embc_error *);

/* retention.c */
embc_status command_delete(struct run *, embc_error *);
embc_status command_alter(struct run *, embc_error *);
embc_status command_compact(struct run *, embc_error *);

/* files.c */
/* Exports on the run's connection, with its options. `snapshot` and `after` may be NULL.
 * `or_all` is as in embc_export_with(). */
embc_status export_as_asked(struct run *, const char *folder, const char *snapshot,
                            const char *after, bool or_all, embc_transfer *, embc_error *);
embc_status command_export(struct run *, embc_error *);
embc_status command_import(struct run *, embc_error *);
embc_status command_backup(struct run *, embc_error *);
embc_status restore_backup(struct run *, const char *folder, embc_error *);
embc_status verify_files(struct run *, const char *path, embc_error *);

/* publish.c */
embc_status command_publish(struct run *, embc_error *);

/* follow.c */
embc_status command_follow(struct run *, embc_error *);

#endif
