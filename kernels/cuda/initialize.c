/* Row initialisation. The caller asks for it table by table, and the rows are collected until
 * another operation or a fence comes, so that one launch serves all tables. */
#include "kernels/cuda/launch.h"
#include "kernels/cuda/state.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

enum {
    MAX_PENDING = 1 << 16,
    MAX_LAYOUTS = 1 << 12,
    INDEX_BITS = 18,
    INDEX_SLOTS = 1 << INDEX_BITS,
};

struct pending_inits {
    uint32_t count;
    uint32_t job_count;
    struct row_init rows[MAX_PENDING];
    struct grid_job jobs[MAX_LAYOUTS];
    struct row_layout layouts[MAX_LAYOUTS];

    /* The rows of one launch are written in no fixed order, so it must not hold a place twice. This
     * hash table finds a repeat, which then starts a new launch. */
    uint32_t index[INDEX_SLOTS]; /* by place: 1 + the row's number, or 0 */
    uint32_t index_slots[MAX_PENDING];
};

struct pending_inits *pending_inits_create(void) {
    return memory_new(1, sizeof(struct pending_inits));
}

static const void *scratch_copy(struct streams *streams, const void *host, size_t bytes) {
    void *device = streams_scratch(streams, bytes);
    streams_send(streams, COMPUTE, device, host, bytes);
    return device;
}

void pending_inits_launch(struct cuda *cuda) {
    struct pending_inits *b = cuda->inits;
    if (!b->count)
        return;
    struct grid grid = {.job_count = b->job_count};
    for (uint32_t j = 0; j < b->job_count; j++) {
        b->jobs[j].first_block = grid.block_count;
        grid.block_count += divide_up(b->jobs[j].item_count,
                                      groups_per_block(quads_of(b->layouts[j].weight.width)));
    }
    struct streams *streams = cuda->streams;
    grid.jobs = scratch_copy(streams, b->jobs, b->job_count * sizeof *b->jobs);
    const void *layouts = scratch_copy(streams, b->layouts, b->job_count * sizeof *b->layouts);
    const void *rows = scratch_copy(streams, b->rows, b->count * sizeof *b->rows);
    launch_initialize(streams_use(streams, COMPUTE), (char *)cuda->rows.start, grid, layouts, rows);
    streams_end_scratch(streams);
    for (uint32_t i = 0; i < b->count; i++)
        b->index[b->index_slots[i]] = 0;
    b->count = b->job_count = 0;
}

/* The slot that holds the place, or else the empty one that would. */
static uint32_t index_slot(const struct pending_inits *b, uint64_t place) {
    uint32_t slot = scramble(place) >> (64 - INDEX_BITS);
    while (b->index[slot] && b->rows[b->index[slot] - 1].place != place)
        slot = (slot + 1) % INDEX_SLOTS;
    return slot;
}

static void add_rows(struct backend *backend, const struct row_layout *layout,
                     const struct row_init *rows, uint32_t count) {
    struct cuda *cuda = cuda_of(backend);
    struct pending_inits *b = cuda->inits;
    for (uint32_t i = 0; i < count; i++) {
        uint32_t slot = index_slot(b, rows[i].place);
        if (b->index[slot] || b->count == MAX_PENDING || (i == 0 && b->job_count == MAX_LAYOUTS)) {
            pending_inits_launch(cuda);
            slot = index_slot(b, rows[i].place);
        }
        if (i == 0 || !b->count) {
            b->layouts[b->job_count] = *layout;
            b->jobs[b->job_count] =
                (struct grid_job){.owner = b->job_count, .first_item = b->count};
            b->job_count++;
        }
        b->jobs[b->job_count - 1].item_count++;
        b->index_slots[b->count] = slot;
        b->rows[b->count++] = rows[i];
        b->index[slot] = b->count;
    }
}

void cuda_initialize(struct backend *backend, const struct init_list *lists, uint32_t list_count) {
    for (uint32_t i = 0; i < list_count; i++)
        add_rows(backend, lists[i].layout, lists[i].rows, lists[i].count);
}
