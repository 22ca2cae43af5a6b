/* Requests that make a buffer, or give up a buffer or a ticket. */
#include "daemon/engine/buffers.h"
#include "daemon/engine/tickets.h"
#include "daemon/requests/requests.h"

struct buffer_creation {
    struct job job;
    uint64_t zeroed_fence;
};

static embc_status await_zeroes(struct job *job) {
    bool zeroed = await_fence(job, ((struct buffer_creation *)job)->zeroed_fence);
    return zeroed ? job_finish(job) : EMBC_OK;
}

static embc_status create_buffer(struct job *job) {
    enum buffer_kind kind = job->request.create_buffer.device ? BUFFER_DEVICE : BUFFER_HOST;
    TRY(buffers_create(job->connection, kind, job->request.create_buffer.bytes, &job->reply,
                       &job->descriptor, &job->error));
    struct backend *backend = job->engine->backend;
    if (kind == BUFFER_DEVICE)
        ((struct buffer_creation *)job)->zeroed_fence = backend->ops->fence(backend);
    return job_next(job, await_zeroes);
}

static embc_status destroy_buffer(struct job *job) {
    TRY(buffers_destroy(job->connection, job->request.handle, &job->error));
    return job_finish(job);
}

static embc_status release(struct job *job) {
    ticket_end(job->connection, job->request.handle);
    return job_finish(job);
}

const struct job_kind create_buffer_request = {
    .name = "create buffer", .start = create_buffer, .size = sizeof(struct buffer_creation)};
const struct job_kind destroy_buffer_request = {
    .name = "destroy buffer", .start = destroy_buffer, .flags = JOB_FREES_BUFFER | JOB_GIVES_BACK};
const struct job_kind release_request = {
    .name = "release", .start = release, .flags = JOB_GIVES_BACK | JOB_BESIDE_HINTS};
