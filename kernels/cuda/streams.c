#include "kernels/cuda/streams.h"

#include "kernels/cuda/pieces.h"
#include "protocol/base/fault.h"
#include "protocol/base/memory.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    FENCES = 64, /* fewer than this are ever outstanding */
    PINNED_BYTES = 32 << 20,
    SEND_BYTES = 2 << 20, /* one piece crosses the bus while the next is copied */
    COPY_TASK_BYTES = 256 << 10,
};

/* A ring buffer that fences free. Positions only rise, and are taken modulo `bytes`. All work that
 * uses the memory below `settled` has been queued, so the next fence can free it. */
struct scratch_ring {
    char *memory;
    uint64_t bytes;
    uint64_t tail;
    uint64_t settled;
    uint64_t head;
    uint64_t freed_by[FENCES];
};

/* A kernel's result in the pinned ring, to be copied to `target` when its fence is reached. */
struct result {
    struct result *next;
    void *target;
    size_t bytes;
    char values[];
};

struct streams {
    int ordinal;
    struct backend_options options;
    cudaStream_t streams[STREAM_COUNT];
    cudaEvent_t ends[STREAM_COUNT];
    bool used[STREAM_COUNT]; /* since the last fence */
    cudaStream_t joined;     /* waits for the others, and holds the fences */
    struct scratch_ring pinned;
    struct scratch_ring scratch;
    struct result *results; /* since the last fence */
    struct {
        cudaEvent_t event;
        struct result *results;
    } fences[FENCES];

    pthread_t watcher;
    bool watching;
    pthread_mutex_t lock; /* held to change the three below */
    pthread_cond_t changed;
    uint64_t set;
    _Atomic uint64_t reached;
    bool stopping;
};

static void *watch_fences(void *context) {
    struct streams *s = context;
    MUST(cudaSetDevice(s->ordinal));
    for (uint64_t fence = 1;; fence++) {
        pthread_mutex_lock(&s->lock);
        while (s->set < fence && !s->stopping)
            pthread_cond_wait(&s->changed, &s->lock);
        bool due = s->set >= fence;
        pthread_mutex_unlock(&s->lock);
        if (!due)
            return NULL;

        MUST(cudaEventSynchronize(s->fences[fence % FENCES].event));
        for (struct result *result = s->fences[fence % FENCES].results; result;
             result = result->next)
            memcpy(result->target, result->values, result->bytes);
        pthread_mutex_lock(&s->lock);
        s->reached = fence;
        pthread_cond_broadcast(&s->changed);
        pthread_mutex_unlock(&s->lock);
        if (s->options.wake)
            s->options.wake(s->options.wake_context);
    }
}

static embc_status create_parts(struct streams *s, embc_error *error) {
    const char *action = "create a CUDA stream";
    TRY(gpu_try(cudaStreamCreateWithFlags(&s->joined, cudaStreamNonBlocking), action, error));
    for (int i = 0; i < STREAM_COUNT; i++) {
        TRY(gpu_try(cudaStreamCreateWithFlags(&s->streams[i], cudaStreamNonBlocking), action,
                    error));
        TRY(gpu_try(cudaEventCreateWithFlags(&s->ends[i], cudaEventDisableTiming), action, error));
    }
    for (int i = 0; i < FENCES; i++)
        TRY(gpu_try(cudaEventCreateWithFlags(&s->fences[i].event,
                                             cudaEventDisableTiming | cudaEventBlockingSync),
                    action, error));
    TRY(gpu_try(cudaHostAlloc((void **)&s->pinned.memory, PINNED_BYTES, cudaHostAllocDefault),
                "pin memory for transfers to the GPU", error));
    s->watching = pthread_create(&s->watcher, NULL, watch_fences, s) == 0;
    return s->watching ? EMBC_OK : FAIL_NO_MEMORY(error, "a thread");
}

embc_status streams_create(const struct gpu *gpu, const struct backend_options *options,
                           struct streams **streams, embc_error *error) {
    struct streams *s = memory_new(1, sizeof *s);
    if (!s)
        return FAIL_NO_MEMORY(error, "the CUDA back end");
    s->ordinal = gpu->ordinal;
    s->options = *options;
    s->pinned.bytes = PINNED_BYTES;
    s->scratch.bytes = SCRATCH_BYTES;
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->changed, NULL);
    embc_status status = create_parts(s, error);
    if (status == EMBC_OK && cudaMalloc((void **)&s->scratch.memory, SCRATCH_BYTES) != cudaSuccess)
        status = gpu_out_of_memory(gpu, SCRATCH_BYTES, "a transfer buffer", error);
    if (status != EMBC_OK)
        streams_destroy(s);
    else
        *streams = s;
    return status;
}

void streams_destroy(struct streams *s) {
    if (!s)
        return;
    if (s->watching) {
        streams_fence(s);
        pthread_mutex_lock(&s->lock);
        s->stopping = true;
        pthread_cond_broadcast(&s->changed);
        pthread_mutex_unlock(&s->lock);
        pthread_join(s->watcher, NULL);
    }
    for (int i = 0; i < FENCES && s->fences[i].event; i++)
        cudaEventDestroy(s->fences[i].event);
    for (int i = 0; i < STREAM_COUNT && s->ends[i]; i++)
        cudaEventDestroy(s->ends[i]);
    for (int i = 0; i < STREAM_COUNT && s->streams[i]; i++)
        cudaStreamDestroy(s->streams[i]);
    if (s->joined)
        cudaStreamDestroy(s->joined);
    if (s->pinned.memory)
        cudaFreeHost(s->pinned.memory);
    cudaFree(s->scratch.memory);
    pthread_cond_destroy(&s->changed);
    pthread_mutex_destroy(&s->lock);
    free(s);
}

cudaStream_t streams_use(struct streams *s, enum cuda_stream stream) {
    s->used[stream] = true;
    return s->streams[stream];
}

/* A wait keeps what the event holds at the time, so one event a stream is enough. */
static void wait_for_end(struct streams *s, enum cuda_stream earlier, cudaStream_t later) {
    MUST(cudaEventRecord(s->ends[earlier], s->streams[earlier]));
    MUST(cudaStreamWaitEvent(later, s->ends[earlier], cudaEventWaitDefault));
}

void streams_order(struct streams *s, enum cuda_stream earlier, enum cuda_stream later,
                   const char *name) {
    (void)name;
    if (!fault_sabotaged(name))
        wait_for_end(s, earlier, s->streams[later]);
}

static uint64_t set_fence(struct streams *s) {
    uint64_t fence = s->set + 1;
    if (fence >= FENCES)
        streams_wait(s, fence - FENCES + 1);
    for (int i = 0; i < STREAM_COUNT; i++)
        if (s->used[i])
            wait_for_end(s, i, s->joined);
    memset(s->used, 0, sizeof s->used);
    MUST(cudaEventRecord(s->fences[fence % FENCES].event, s->joined));
    s->fences[fence % FENCES].results = s->results;
    s->results = NULL;
    s->pinned.freed_by[fence % FENCES] = s->pinned.settled;
    s->scratch.freed_by[fence % FENCES] = s->scratch.settled;
    pthread_mutex_lock(&s->lock);
    s->set = fence;
    pthread_cond_broadcast(&s->changed);
    pthread_mutex_unlock(&s->lock);
    return fence;
}

uint64_t streams_covering_fence(const struct streams *s) {
    return s->set + (s->used[UP] || s->used[COMPUTE] || s->used[DOWN]);
}

uint64_t streams_fence(struct streams *s) {
    return streams_covering_fence(s) > s->set ? set_fence(s) : s->set;
}

bool streams_reached(struct streams *s, uint64_t fence) {
    return s->reached >= fence;
}

void streams_wait(struct streams *s, uint64_t fence) {
    pthread_mutex_lock(&s->lock);
    while (s->reached < fence)
        pthread_cond_wait(&s->changed, &s->lock);
    pthread_mutex_unlock(&s->lock);
}

static void *ring_take(struct streams *s, struct scratch_ring *ring, size_t bytes) {
    for (;;) {
        uint64_t reached = s->reached;
        ring->tail = max_u64(ring->tail, ring->freed_by[reached % FENCES]);
        /* An empty ring starts over, so that light use stays in the same few pages. */
        if (ring->tail == ring->head)
            ring->tail = ring->settled = ring->head = round_up(ring->head, ring->bytes);
        uint64_t start = ring->head;
        if (start % ring->bytes + piece_bytes(bytes) > ring->bytes)
            start = round_up(start, ring->bytes);
        if (start + piece_bytes(bytes) - ring->tail <= ring->bytes ||
            fault_sabotaged("cuda_wait_for_ring")) {
            ring->head = start + piece_bytes(bytes);
            return piece_at(ring->memory + start % ring->bytes, bytes);
        }
        streams_wait(s, reached == s->set ? set_fence(s) : reached + 1);
    }
}

void *streams_scratch(struct streams *s, size_t bytes) {
    return ring_take(s, &s->scratch, bytes);
}

void streams_end_scratch(struct streams *s) {
    s->scratch.settled = s->scratch.head;
}

struct copy {
    char *to;
    const char *from;
    size_t bytes;
};

static void copy_part(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const struct copy *copy = context;
    size_t at = (size_t)task * COPY_TASK_BYTES;
    memcpy(copy->to + at, copy->from + at, min_u64(COPY_TASK_BYTES, copy->bytes - at));
}

void streams_send(struct streams *s, enum cuda_stream stream, void *device, const void *host,
                  size_t bytes) {
    for (size_t at = 0; at < bytes; at += SEND_BYTES) {
        struct copy copy = {.from = (const char *)host + at,
                            .bytes = min_u64(SEND_BYTES, bytes - at)};
        copy.to = ring_take(s, &s->pinned, copy.bytes);
        pool_run(s->options.pool, divide_up(copy.bytes, COPY_TASK_BYTES), copy_part, &copy);
        MUST(cudaMemcpyAsync((char *)device + at, copy.to, copy.bytes, cudaMemcpyHostToDevice,
                             streams_use(s, stream)));
        s->pinned.settled = s->pinned.head;
    }
}

void streams_receive(struct streams *s, void *host, const void *device, size_t bytes) {
    struct result *result = ring_take(s, &s->pinned, sizeof *result + bytes);
    *result = (struct result){.target = host, .bytes = bytes};
    MUST(cudaMemcpyAsync(result->values, device, bytes, cudaMemcpyDeviceToHost,
                         streams_use(s, COMPUTE)));
    s->pinned.settled = s->pinned.head;
    struct result **last = &s->results;
    while (*last)
        last = &(*last)->next;
    *last = result;
}
