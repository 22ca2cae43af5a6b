/* Rows on their way in and out, from and to a staging buffer or the RAM tier. They cross the bus
 * packed, on UP or DOWN, while kernels run. Only the copy between the packed rows and their slots
 * is queued on COMPUTE.
 *
 *     inward:   host --UP--> packed --COMPUTE--> slot
 *     outward:  slot --COMPUTE--> packed --DOWN--> host
 *
 * COMPUTE waits for each inward part and DOWN for COMPUTE, so nothing that goes outward overwrites
 * host memory that an earlier inward transfer has yet to read. The reverse needs a wait of UP's. */
#include "kernels/cuda/moves.h"
#include "kernels/cuda/state.h"
#include "protocol/base/util.h"

/* With more runs, the calls would cost more than a kernel that crosses the bus. */
enum { MAX_RUNS = 16 };

static struct move_source staged_rows(struct cuda *cuda, const struct row_move *rows,
                                      uint32_t count) {
    return (struct move_source){cuda->groups, cuda->pool, rows, .staged_count = count};
}

static struct move_source tiered_rows(struct cuda *cuda, const struct move_list *lists,
                                      uint32_t count) {
    return (struct move_source){cuda->groups, cuda->pool, .lists = lists, .list_count = count};
}

static void launch_leg(struct cuda *cuda, enum cuda_stream stream, struct move_end to,
                       struct move_end from, const struct transfer_part *part) {
    launch_move(streams_use(cuda->streams, stream), to, from, part->moves, part->count,
                part->bytes / part->count, stream != COMPUTE);
}

static struct move_end slots_of(const struct cuda *cuda) {
    return (struct move_end){(char *)cuda->rows.start, BY_PLACE};
}

static struct move_end packed_of(const struct transfer_part *part) {
    return (struct move_end){part->packed, BY_PACKED};
}

static bool starts_run(const struct transfer_part *part, uint32_t g) {
    return g == 0 || part->groups[g].low != part->groups[g - 1].high;
}

static bool has_few_runs(const struct transfer_part *part) {
    uint32_t runs = 0;
    for (uint32_t g = 0; g < part->group_count; g++) {
        runs += starts_run(part, g);
        if (!part->groups[g].contiguous || runs > MAX_RUNS)
            return false;
    }
    return true;
}

static void cross_bus(struct cuda *cuda, enum cuda_stream way, const struct buffer *memory,
                      const struct transfer_part *part) {
    if (!has_few_runs(part)) {
        struct move_end host = {(char *)memory->device, BY_HOST};
        launch_leg(cuda, way, way == UP ? packed_of(part) : host,
                   way == UP ? host : packed_of(part), part);
        return;
    }
    cudaStream_t stream = streams_use(cuda->streams, way);
    for (uint32_t g = 0; g < part->group_count;) {
        char *host = memory->host + part->groups[g].low;
        char *device = part->packed + part->groups[g].packed;
        size_t bytes = 0;
        do
            bytes += part->groups[g++].bytes;
        while (g < part->group_count && !starts_run(part, g));
        if (way == UP)
            MUST(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream));
        else
            MUST(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream));
    }
}

/* ---- What downloads are still writing ---- */

static bool is_downloading(struct cuda *cuda) {
    return !streams_reached(cuda->streams, cuda->downloading.fence);
}

static void note_download(struct cuda *cuda, const struct buffer *staging,
                          const struct transfer_part *part) {
    if (!is_downloading(cuda)) {
        cuda->downloading.low = UINTPTR_MAX;
        cuda->downloading.high = 0;
    }
    uintptr_t start = (uintptr_t)staging->host;
    for (uint32_t g = 0; g < part->group_count; g++) {
        cuda->downloading.low = min_u64(cuda->downloading.low, start + part->groups[g].low);
        cuda->downloading.high = max_u64(cuda->downloading.high, start + part->groups[g].high);
    }
    cuda->downloading.fence = streams_covering_fence(cuda->streams);
}

static bool meets_download(struct cuda *cuda, const struct buffer *staging,
                           const struct transfer_part *part) {
    uintptr_t start = (uintptr_t)staging->host;
    for (uint32_t g = 0; is_downloading(cuda) && g < part->group_count; g++)
        if (start + part->groups[g].low < cuda->downloading.high &&
            cuda->downloading.low < start + part->groups[g].high)
            return true;
    return false;
}

/* ---- The operations ---- */

static void move_inward(struct cuda *cuda, const struct buffer *memory, struct move_source rows) {
    struct scratch_ring *ring = &cuda->scratch.inward;
    for (struct transfer_part part; moves_next_part(&rows, cuda->streams, ring, &part);) {
        if (part.groups->staged && meets_download(cuda, memory, &part))
            streams_order(cuda->streams, DOWN, UP, "cuda_wait_for_download");
        cross_bus(cuda, UP, memory, &part);
        streams_order(cuda->streams, UP, COMPUTE, "cuda_wait_for_upload");
        launch_leg(cuda, COMPUTE, slots_of(cuda), packed_of(&part), &part);
        scratch_release(ring, cuda->streams);
    }
}

/* Rows that are `direct` come from the RAM tier. On DOWN they keep their order with demotions. */
static void move_outward(struct cuda *cuda, const struct buffer *memory, struct move_source rows) {
    struct scratch_ring *ring = &cuda->scratch.outward;
    for (struct transfer_part part; moves_next_part(&rows, cuda->streams, ring, &part);) {
        if (!rows.direct)
            launch_leg(cuda, COMPUTE, packed_of(&part), slots_of(cuda), &part);
        streams_order(cuda->streams, COMPUTE, DOWN, "cuda_wait_for_kernels");
        if (rows.direct)
            launch_leg(cuda, DOWN, (struct move_end){(char *)memory->device, BY_HOST},
                       (struct move_end){(char *)cuda->host_rows.device, BY_PLACE}, &part);
        else
            cross_bus(cuda, DOWN, memory, &part);
        scratch_release(ring, cuda->streams);
        if (part.groups->staged)
            note_download(cuda, memory, &part);
    }
}

void cuda_upload(struct backend *backend, const struct buffer *staging, const struct row_move *rows,
                 uint32_t count) {
    struct cuda *cuda = cuda_of(backend);
    move_inward(cuda, staging, staged_rows(cuda, rows, count));
}

void cuda_download(struct backend *backend, const struct buffer *staging,
                   const struct row_move *rows, uint32_t count) {
    struct cuda *cuda = cuda_of(backend);
    move_outward(cuda, staging, staged_rows(cuda, rows, count));
}

void cuda_download_host(struct backend *backend, const struct buffer *staging,
                        const struct row_move *rows, uint32_t count) {
    struct cuda *cuda = cuda_of(backend);
    struct move_source source = staged_rows(cuda, rows, count);
    source.direct = true;
    move_outward(cuda, staging, source);
}

void cuda_demote(struct backend *backend, const struct move_list *lists, uint32_t list_count) {
    struct cuda *cuda = cuda_of(backend);
    move_outward(cuda, &cuda->host_rows, tiered_rows(cuda, lists, list_count));
}

void cuda_promote(struct backend *backend, const struct move_list *lists, uint32_t list_count,
                  uint64_t demoted) {
    struct cuda *cuda = cuda_of(backend);
    streams_order_after_fence(cuda->streams, demoted, UP, "cuda_wait_for_demotion");
    move_inward(cuda, &cuda->host_rows, tiered_rows(cuda, lists, list_count));
}
