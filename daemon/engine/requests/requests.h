/* The kinds of job that serve requests, by the file that has them. */
#ifndef EMBC_REQUESTS_H
#define EMBC_REQUESTS_H

#include "daemon/engine/job.h"

/* models.c */
extern const struct job_kind hello_request, list_models_request, restore_request,
    drop_model_request;

/* tables.c */
extern const struct job_kind declare_table_request, describe_request, drop_table_request,
    advance_request;

/* holdings.c */
extern const struct job_kind create_buffer_request, destroy_buffer_request, release_request;

/* lookup.c */
extern const struct job_kind lookup_request, prefetch_request;

/* step.c */
extern const struct job_kind step_request, measure_request;

/* rows.c */
extern const struct job_kind read_request, write_request;
embc_status row_stagings_init(struct engine *, embc_error *);
void row_stagings_free(struct engine *);

/* scan.c */
extern const struct job_kind open_scan_request, scan_request, close_scan_request;
void scans_close_all(struct connection *);

/* commits.c */
extern const struct job_kind commit_request, list_snapshots_request, delete_snapshot_request,
    verify_request;
/* Commits for no connection. The model is `tended` until that has ended. */
void commit_start(struct model *);
/* Those that storage.commit_interval asks for. */
void commits_start_due(struct engine *);

/* stats.c */
extern const struct job_kind stats_request, advise_request;

#endif
