/* Row initialisation. One launch serves many lists, each as one job or a few. */
#include "kernels/cuda/launch.h"
#include "kernels/cuda/state.h"
#include "protocol/base/util.h"

#include <string.h>

enum { LAUNCH_ROWS = 1 << 16, LAUNCH_JOBS = 1024, JOB_ROWS = 2048 };

_Static_assert((sizeof(struct grid_job) + sizeof(struct row_layout)) * LAUNCH_JOBS +
                       sizeof(struct row_init) * (LAUNCH_ROWS + JOB_ROWS) <=
                   INIT_SCRATCH_BYTES,
               "a launch fits in the scratch");

/* It is sent as one piece: the rows, then a layout for each job, then the jobs. */
struct init_launch {
    struct init_list lists[LAUNCH_JOBS];
    struct grid_job jobs[LAUNCH_JOBS];
    struct grid grid;
    uint32_t row_count;
    uint32_t task_count;
    struct row_init *rows; /* in pinned memory, as are `layouts` */
    struct row_layout *layouts;
};

static void copy_jobs(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const struct init_launch *launch = context;
    uint32_t jobs = launch->grid.job_count, tasks = launch->task_count;
    for (uint32_t j = task * jobs / tasks; j < (task + 1) * jobs / tasks; j++) {
        const struct init_list *list = &launch->lists[j];
        memcpy(launch->rows + launch->jobs[j].first_item, list->rows,
               list->count * sizeof *list->rows);
        launch->layouts[j] = *list->layout;
    }
}

static void send_and_launch(struct cuda *cuda, struct init_launch *launch) {
    uint32_t jobs = launch->grid.job_count;
    size_t layouts_at = launch->row_count * sizeof(struct row_init);
    size_t jobs_at = layouts_at + jobs * sizeof(struct row_layout);
    size_t bytes = jobs_at + jobs * sizeof(struct grid_job);
    char *pinned = streams_pinned(cuda->streams, bytes), *device = cuda->scratch.memory;
    launch->rows = (struct row_init *)pinned;
    launch->layouts = (struct row_layout *)(pinned + layouts_at);
    launch->task_count = divide_up(launch->row_count, JOB_ROWS);
    pool_run(cuda->pool, launch->task_count, copy_jobs, launch);
    memcpy(pinned + jobs_at, launch->jobs, bytes - jobs_at);

    cudaStream_t stream = streams_use(cuda->streams, COMPUTE);
    MUST(cudaMemcpyAsync(device, pinned, bytes, cudaMemcpyHostToDevice, stream));
    launch->grid.jobs = (const struct grid_job *)(device + jobs_at);
    launch_initialize(stream, (char *)cuda->rows.start, launch->grid,
                      (const struct row_layout *)(device + layouts_at),
                      (const struct row_init *)device);
    launch->grid = (struct grid){0};
    launch->row_count = 0;
}

static void add_init_job(struct init_launch *launch, struct init_list list) {
    uint32_t job = launch->grid.job_count++;
    launch->lists[job] = list;
    launch->jobs[job] =
        (struct grid_job){launch->grid.block_count, job, launch->row_count, list.count};
    launch->grid.block_count +=
        divide_up(list.count, groups_per_block(quads_of(list.layout->weight.width)));
    launch->row_count += list.count;
}

void cuda_initialize(struct backend *backend, const struct init_list *lists, uint32_t list_count) {
    struct cuda *cuda = cuda_of(backend);
    struct init_launch launch;
    launch.grid = (struct grid){0};
    launch.row_count = 0;
    for (uint32_t i = 0; i < list_count; i++)
        for (uint32_t at = 0; at < lists[i].count; at += JOB_ROWS) {
            add_init_job(&launch, (struct init_list){lists[i].layout, lists[i].rows + at,
                                                     min_u64(JOB_ROWS, lists[i].count - at)});
            if (launch.grid.job_count == LAUNCH_JOBS || launch.row_count >= LAUNCH_ROWS)
                send_and_launch(cuda, &launch);
        }
    if (launch.row_count)
        send_and_launch(cuda, &launch);
}
