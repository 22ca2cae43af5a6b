/* The bus: plain copies across it, the back end's moves between the tiers, and a fence. */
#include "tests/bench/gpu/gpu.h"

enum { MOVED_ROWS = 100000, SPREAD = 8, SCATTER = 1000003 /* a prime */ };
enum direction { TO_GPU = 1, TO_HOST = 2, BOTH_WAYS = 3 };

static const char *const direction_names[] = {
    [TO_GPU] = "to the GPU", [TO_HOST] = "to the host", [BOTH_WAYS] = "both ways at once, in all"};

static double gigabytes(enum direction direction, double bytes_each_way) {
    return 1e-9 * bytes_each_way * (direction == BOTH_WAYS ? 2 : 1);
}

static void time_plain_copies(const struct bench *bench, size_t bytes) {
    char *host, *device;
    cudaStream_t up, down;
    must_cuda(cudaHostAlloc((void **)&host, 2 * bytes, cudaHostAllocDefault));
    must_cuda(cudaMalloc((void **)&device, 2 * bytes));
    must_cuda(cudaStreamCreateWithFlags(&up, cudaStreamNonBlocking));
    must_cuda(cudaStreamCreateWithFlags(&down, cudaStreamNonBlocking));
    uint32_t repeats = bench->steps / ROUNDS;
    for (enum direction direction = TO_GPU; direction <= BOTH_WAYS; direction++) {
        double rates[ROUNDS + 1];
        for (int round = 0; round <= ROUNDS; round++) {
            uint64_t start = monotonic_ns();
            for (uint32_t i = 0; i < repeats; i++) {
                if (direction & TO_GPU)
                    must_cuda(cudaMemcpyAsync(device, host, bytes, cudaMemcpyHostToDevice, up));
                if (direction & TO_HOST)
                    must_cuda(cudaMemcpyAsync(host + bytes, device + bytes, bytes,
                                              cudaMemcpyDeviceToHost, down));
            }
            must_cuda(cudaStreamSynchronize(up));
            must_cuda(cudaStreamSynchronize(down));
            rates[round] = gigabytes(direction, (double)bytes * repeats) / seconds_since(start);
        }
        report("the bus, by plain copies", direction_names[direction], rates + 1, ROUNDS, "GB/s",
               "");
    }
    must_cuda(cudaStreamDestroy(up));
    must_cuda(cudaStreamDestroy(down));
    must_cuda(cudaFree(device));
    must_cuda(cudaFreeHost(host));
}

/* As in a step of the tiered workload, rows come into the slots that others have just left. */
static void time_tier_moves(const struct bench *bench, uint32_t count) {
    struct backend *backend = bench->backend;
    uint64_t slots = (uint64_t)SPREAD * count;
    MUST(backend->ops->resize(backend, slots * ROW_BYTES, &error));
    MUST(backend->ops->resize_host(backend, slots * ROW_BYTES, &error));
    struct tier_move *rows = allocated(calloc(2 * (size_t)count, sizeof *rows));
    for (uint64_t i = 0; i < 2 * (uint64_t)count; i++)
        rows[i] = (struct tier_move){i % count * SCATTER % slots * ROW_BYTES,
                                     i * SCATTER % slots * ROW_BYTES};
    struct move_list leaving = {rows, count, ROW_BYTES}, coming = {rows + count, count, ROW_BYTES};
    uint32_t repeats = bench->steps / ROUNDS;
    double queueing[ROUNDS + 1] = {0};
    for (enum direction direction = TO_GPU; direction <= BOTH_WAYS; direction++) {
        double rates[ROUNDS + 1];
        for (int round = 0; round <= ROUNDS; round++) {
            uint64_t start = monotonic_ns();
            for (uint32_t i = 0; i < repeats; i++) {
                uint64_t called = monotonic_ns();
                if (direction & TO_HOST)
                    backend->ops->demote(backend, &leaving, 1);
                if (direction & TO_GPU)
                    backend->ops->promote(backend, &coming, 1, 0);
                if (direction == BOTH_WAYS)
                    queueing[round] += 1e3 * seconds_since(called) / repeats;
                finish(bench);
            }
            rates[round] =
                gigabytes(direction, (double)count * ROW_BYTES * repeats) / seconds_since(start);
        }
        report("the bus, by scattered rows of the RAM tier", direction_names[direction], rates + 1,
               ROUNDS, "GB/s", "");
    }
    report("the bus, by scattered rows of the RAM tier", "one thread's time to queue both ways",
           queueing + 1, ROUNDS, "ms", "");
    free(rows);
}

static void time_fences(const struct bench *bench) {
    double costs[ROUNDS + 1];
    for (int round = 0; round <= ROUNDS; round++) {
        uint64_t start = monotonic_ns();
        for (uint32_t i = 0; i < bench->steps; i++)
            run_smallest_kernel(bench);
        costs[round] = 1e6 * seconds_since(start) / bench->steps;
    }
    report("a fence", "from queueing the smallest kernel to hearing of its end", costs + 1, ROUNDS,
           "µs", "");
}

void time_bus(const struct bench *bench) {
    uint32_t rows = MOVED_ROWS / bench->shrink;
    time_plain_copies(bench, (size_t)rows * ROW_BYTES);
    time_tier_moves(bench, rows);
    time_fences(bench);
}
