/* What turns embcached into a daemon that does only the host's part of the work, and times it.
 *
 * Its "GPU" is a back end that does nothing and holds no bytes. The linker sends every call of
 * pool_run() here, and the times are kept in the file that EMBC_BENCH_PASSES names. */
#include "kernels/backend.h"
#include "kernels/host_buffer.h"
#include "protocol/base/util.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

/* ---- The passes ---- */

/* A pass of one task is left out, since it runs on one thread whatever the pool's size. */
struct pass_times {
    uint64_t passes;
    uint64_t task_ns;    /* of all their tasks */
    uint64_t longest_ns; /* of the longest task of each */
};

static struct pass_times *times;

struct timed_pass {
    pool_task *task;
    void *context;
    uint64_t task_ns;
    uint64_t longest_ns;
};

static void timed_task(void *context, uint32_t task, uint32_t thread) {
    struct timed_pass *pass = context;
    uint64_t began_ns = monotonic_ns();
    pass->task(pass->context, task, thread);
    uint64_t took_ns = monotonic_ns() - began_ns;
    pass->task_ns += took_ns;
    pass->longest_ns = max_u64(pass->longest_ns, took_ns);
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names */
void __real_pool_run(struct pool *, uint32_t count, pool_task *, void *context);

void __wrap_pool_run(struct pool *pool, uint32_t count, pool_task *task, void *context) {
    if (!times || count < 2 || pool_threads(pool) > 1) {
        __real_pool_run(pool, count, task, context);
        return;
    }
    struct timed_pass pass = {.task = task, .context = context};
    __real_pool_run(pool, count, timed_task, &pass);
    times->passes++;
    times->task_ns += pass.task_ns;
    times->longest_ns += pass.longest_ns;
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* ---- The back end ---- */

#pragma GCC diagnostic ignored "-Wunused-parameter"

static void destroy(struct backend *backend) {}

static embc_status resize(struct backend *backend, uint64_t bytes, embc_error *error) {
    return EMBC_OK;
}

static embc_status create_buffer(struct backend *backend, enum buffer_kind kind, size_t bytes,
                                 struct buffer *buffer, embc_error *error) {
    return host_buffer_create(kind, bytes, buffer, error);
}

static void destroy_buffer(struct backend *backend, struct buffer *buffer) {
    host_buffer_destroy(buffer);
}

static embc_status attach(struct backend *backend, struct batch *batch, embc_error *error) {
    return EMBC_OK;
}

static void detach(struct backend *backend, struct batch *batch) {}

static bool lookup(struct backend *backend, const struct batch *batch, const uint64_t *places,
                   const struct span *outputs, uint32_t *progress) {
    return true;
}

static bool inspect(struct backend *backend, const struct batch *batch,
                    const struct span *gradients, float *largest, uint32_t *progress) {
    return true;
}

static bool update(struct backend *backend, const struct batch *batch, const uint64_t *places,
                   const struct span *gradients, const struct step_rule *rules,
                   uint32_t *progress) {
    return true;
}

static void initialize(struct backend *backend, const struct init_list *lists, uint32_t count) {}

static void transfer(struct backend *backend, const struct buffer *staging,
                     const struct row_move *moves, uint32_t count) {}

static void demote(struct backend *backend, const struct move_list *lists, uint32_t count) {}

static void promote(struct backend *backend, const struct move_list *lists, uint32_t count,
                    uint64_t demoted) {}

static uint64_t fence(struct backend *backend) {
    return 0;
}

static bool reached(struct backend *backend, uint64_t which) {
    return true;
}

static void wait_for(struct backend *backend, uint64_t which) {}

embc_status cuda_backend_create(int ordinal, const struct backend_options *options,
                                struct backend **backend, embc_error *error) {
    static const struct backend_ops ops = {
        .destroy = destroy,
        .resize = resize,
        .resize_host = resize,
        .create_buffer = create_buffer,
        .destroy_buffer = destroy_buffer,
        .attach = attach,
        .detach = detach,
        .lookup = lookup,
        .inspect = inspect,
        .update = update,
        .initialize = initialize,
        .upload = transfer,
        .download = transfer,
        .download_host = transfer,
        .demote = demote,
        .promote = promote,
        .fence = fence,
        .reached = reached,
        .wait = wait_for,
    };
    static struct backend idle = {&ops, "cuda:0 (idle)", .device_bytes = 80 * GIB};
    const char *path = getenv("EMBC_BENCH_PASSES");
    int file = path ? open(path, O_RDWR | O_CLOEXEC) : -1;
    void *mapping = mmap(NULL, sizeof *times, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapping == MAP_FAILED)
        return FAIL(error, EMBC_INVALID, "EMBC_BENCH_PASSES must name a file for the times");
    times = mapping;
    *backend = &idle;
    return EMBC_OK;
}
