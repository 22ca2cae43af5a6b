/* Rows on their way in and out. They cross the bus packed, on UP or DOWN, while kernels run. Only
 * the copy between the packed rows and their slots is queued on COMPUTE. */
#include "kernels/cuda/launch.h"
#include "kernels/cuda/state.h"
#include "protocol/base/memory.h"
#include "protocol/base/util.h"

enum {
    PART_MOVES = 1 << 16,
    PART_BYTES = 8 << 20,
    MAX_RUNS = 16, /* with more, the calls would cost more than a kernel that crosses the bus */
};

_Static_assert(PART_BYTES + PART_MOVES * sizeof(struct device_move) < MAX_SCRATCH_BYTES,
               "a part fits in the scratch");

/* As much of a transfer as goes at once. Its moves are in cuda->moves. */
struct transfer_part {
    uint32_t count;
    uint32_t bytes;
    uint32_t runs; /* of rows that follow each other in the staging buffer */
    const char *low;
    const char *high;
    struct device_move *moves; /* on the device, as is `packed` */
    char *packed;
};

struct device_move *moves_create(void) {
    return memory_new(PART_MOVES, sizeof(struct device_move));
}

static bool starts_run(const struct device_move *moves, uint32_t i) {
    return i == 0 || moves[i].row.offset != moves[i - 1].row.offset + moves[i - 1].row.bytes;
}

/* Sends the part's list on `stream`. */
static struct transfer_part next_part(struct cuda *cuda, enum cuda_stream stream,
                                      const struct buffer *staging, const struct row_move *rows,
                                      uint32_t count) {
    struct transfer_part part = {0};
    uint64_t low = UINT64_MAX, high = 0;
    count = min_u64(count, PART_MOVES);
    do {
        const struct row_move *row = &rows[part.count];
        cuda->moves[part.count] = (struct device_move){*row, part.bytes};
        part.runs += starts_run(cuda->moves, part.count++);
        part.bytes += row->bytes;
        low = min_u64(low, row->offset);
        high = max_u64(high, (uint64_t)row->offset + row->bytes);
    } while (part.count < count && part.bytes + rows[part.count].bytes <= PART_BYTES);
    part.low = staging->host + low;
    part.high = staging->host + high;
    part.packed = streams_scratch(cuda->streams, part.bytes);
    part.moves = streams_scratch(cuda->streams, part.count * sizeof *part.moves);
    streams_send(cuda->streams, stream, part.moves, cuda->moves, part.count * sizeof *part.moves);
    return part;
}

static void launch_leg(struct cuda *cuda, enum cuda_stream stream, enum move_leg leg,
                       uint64_t outer, const struct transfer_part *part) {
    launch_move(streams_use(cuda->streams, stream), leg, (char *)outer, part->packed, part->moves,
                part->count, part->bytes / part->count);
}

static void cross_bus(struct cuda *cuda, enum cuda_stream way, const struct buffer *staging,
                      const struct transfer_part *part) {
    if (part->runs > MAX_RUNS) {
        launch_leg(cuda, way, way == UP ? STAGING_TO_PACKED : PACKED_TO_STAGING, staging->device,
                   part);
        return;
    }
    cudaStream_t stream = streams_use(cuda->streams, way);
    for (uint32_t i = 0; i < part->count;) {
        char *host = staging->host + cuda->moves[i].row.offset;
        char *device = part->packed + cuda->moves[i].packed;
        size_t bytes = 0;
        do
            bytes += cuda->moves[i++].row.bytes;
        while (i < part->count && !starts_run(cuda->moves, i));
        if (way == UP)
            MUST(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, stream));
        else
            MUST(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, stream));
    }
}

static bool is_downloading(struct cuda *cuda) {
    return !streams_reached(cuda->streams, cuda->downloading.fence);
}

void cuda_upload(struct backend *backend, const struct buffer *staging, const struct row_move *rows,
                 uint32_t count) {
    struct cuda *cuda = cuda_begin(backend);
    for (uint32_t done = 0; done < count;) {
        struct transfer_part part = next_part(cuda, UP, staging, rows + done, count - done);
        if (is_downloading(cuda) && part.low < cuda->downloading.high &&
            cuda->downloading.low < part.high)
            streams_order(cuda->streams, DOWN, UP, "cuda_wait_for_download");
        cross_bus(cuda, UP, staging, &part);
        streams_order(cuda->streams, UP, COMPUTE, "cuda_wait_for_upload");
        launch_leg(cuda, COMPUTE, PACKED_TO_SLOT, cuda->rows.start, &part);
        streams_end_scratch(cuda->streams);
        done += part.count;
    }
}

/* It cannot overwrite what an earlier upload has yet to read: COMPUTE has waited for that. */
void cuda_download(struct backend *backend, const struct buffer *staging,
                   const struct row_move *rows, uint32_t count) {
    struct cuda *cuda = cuda_begin(backend);
    for (uint32_t done = 0; done < count;) {
        struct transfer_part part = next_part(cuda, COMPUTE, staging, rows + done, count - done);
        launch_leg(cuda, COMPUTE, SLOT_TO_PACKED, cuda->rows.start, &part);
        streams_order(cuda->streams, COMPUTE, DOWN, "cuda_wait_for_kernels");
        cross_bus(cuda, DOWN, staging, &part);
        streams_end_scratch(cuda->streams);
        done += part.count;

        bool others = is_downloading(cuda);
        if (!others || part.low < cuda->downloading.low)
            cuda->downloading.low = part.low;
        if (!others || part.high > cuda->downloading.high)
            cuda->downloading.high = part.high;
        cuda->downloading.fence = streams_covering_fence(cuda->streams);
    }
}
