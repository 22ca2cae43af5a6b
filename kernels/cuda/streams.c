#include "kernels/cuda/streams.h"

#include "kernels/cuda/pieces.h"
#include "protocol/base/fault.h"
#include "protocol/base/memory.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum {
    MARKS = 64,
    PAGE_BYTES = MAX_PINNED_PIECE + 4096, /* the largest piece, with the gap after it */
    SLAB_PAGES = 8,                       /* pinned at a time */
    MAX_PAGES = 64,
    COPY_TASK_BYTES = 64 << 10,
};

/* An event that stands for all fences up to `fence` that no earlier mark stands for. */
struct fence_mark {
    cudaEvent_t event;
    uint64_t fence;
    struct deferred *work; /* newest first */
};

struct pinned_page {
    char *memory;
    uint64_t fence; /* it is free once this is reached */
};

struct deferred_copy {
    struct deferred work;
    void *to;
    const void *from;
    size_t bytes;
};

struct streams {
    int ordinal;
    struct backend_options options;
    cudaStream_t streams[STREAM_COUNT];
    cudaEvent_t ends[STREAM_COUNT];
    bool used[STREAM_COUNT]; /* since the last fence */
    struct deferred *work;   /* likewise, newest first */
    cudaStream_t joined;     /* waits for the others, and holds the fences */
    uint64_t set;

    struct pinned_page pages[MAX_PAGES];
    uint32_t page_count;
    uint32_t open_page;
    uint64_t open_bytes; /* taken of it */

    pthread_t watcher;
    bool watching;
    pthread_mutex_t lock; /* held to change all below */
    pthread_cond_t changed;
    struct fence_mark marks[MARKS]; /* a ring, from `first_mark` up to `end_mark` */
    uint64_t first_mark;
    uint64_t end_mark;
    _Atomic uint64_t reached;
    bool stopping;
};

/* Moves the items of `from` to the front of `onto`, which reverses them. */
static struct deferred *reversed_onto(struct deferred *from, struct deferred *onto) {
    for (struct deferred *next; from; onto = from, from = next) {
        next = from->next;
        from->next = onto;
    }
    return onto;
}

static void *watch_fences(void *context) {
    struct streams *s = context;
    MUST(cudaSetDevice(s->ordinal));
    for (;;) {
        pthread_mutex_lock(&s->lock);
        while (s->first_mark == s->end_mark && !s->stopping)
            pthread_cond_wait(&s->changed, &s->lock);
        bool due = s->first_mark < s->end_mark;
        struct fence_mark mark = s->marks[s->first_mark % MARKS];
        pthread_mutex_unlock(&s->lock);
        if (!due)
            return NULL;

        MUST(cudaEventSynchronize(mark.event));
        for (struct deferred *work = reversed_onto(mark.work, NULL), *next; work; work = next) {
            next = work->next;
            work->run(work);
        }
        pthread_mutex_lock(&s->lock);
        s->first_mark++;
        s->reached = mark.fence;
        pthread_cond_broadcast(&s->changed);
        pthread_mutex_unlock(&s->lock);
        if (s->options.wake)
            s->options.wake(s->options.wake_context);
    }
}

static cudaError_t add_pages(struct streams *s) {
    char *slab;
    cudaError_t result =
        cudaHostAlloc((void **)&slab, (size_t)SLAB_PAGES * PAGE_BYTES, cudaHostAllocDefault);
    for (size_t i = 0; result == cudaSuccess && i < SLAB_PAGES; i++)
        s->pages[s->page_count++].memory = slab + i * PAGE_BYTES;
    return result;
}

static embc_status create_parts(struct streams *s, embc_error *error) {
    const char *action = "create a CUDA stream";
    TRY(gpu_try(cudaStreamCreateWithFlags(&s->joined, cudaStreamNonBlocking), action, error));
    for (int i = 0; i < STREAM_COUNT; i++) {
        /* The few blocks that keep the bus busy start ahead of a long kernel's many. */
        int priority = i == COMPUTE ? 0 : -1;
        TRY(gpu_try(cudaStreamCreateWithPriority(&s->streams[i], cudaStreamNonBlocking, priority),
                    action, error));
        TRY(gpu_try(cudaEventCreateWithFlags(&s->ends[i], cudaEventDisableTiming), action, error));
    }
    for (int i = 0; i < MARKS; i++)
        TRY(gpu_try(cudaEventCreateWithFlags(&s->marks[i].event,
                                             cudaEventDisableTiming | cudaEventBlockingSync),
                    action, error));
    TRY(gpu_try(add_pages(s), "pin memory for transfers to the GPU", error));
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
    pthread_mutex_init(&s->lock, NULL);
    pthread_cond_init(&s->changed, NULL);
    embc_status status = create_parts(s, error);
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
    for (int i = 0; i < MARKS && s->marks[i].event; i++)
        cudaEventDestroy(s->marks[i].event);
    for (int i = 0; i < STREAM_COUNT && s->ends[i]; i++)
        cudaEventDestroy(s->ends[i]);
    for (int i = 0; i < STREAM_COUNT && s->streams[i]; i++)
        cudaStreamDestroy(s->streams[i]);
    if (s->joined)
        cudaStreamDestroy(s->joined);
    for (uint32_t i = 0; i < s->page_count; i += SLAB_PAGES)
        cudaFreeHost(s->pages[i].memory);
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

void streams_order_after_fence(struct streams *s, uint64_t fence, enum cuda_stream later,
                               const char *name) {
    (void)name;
    if (streams_reached(s, fence) || fault_sabotaged(name))
        return;
    /* Only this thread changes a mark's event and fence, so it reads them without the lock. */
    uint64_t mark = s->end_mark - 1;
    while (mark > 0 && s->end_mark - mark < MARKS && s->marks[(mark - 1) % MARKS].fence >= fence)
        mark--;
    MUST(
        cudaStreamWaitEvent(s->streams[later], s->marks[mark % MARKS].event, cudaEventWaitDefault));
}

/* With every mark in use, the newest is moved up to the new fence. The watcher is at the oldest. */
static uint64_t set_fence(struct streams *s) {
    for (int i = 0; i < STREAM_COUNT; i++)
        if (s->used[i])
            wait_for_end(s, i, s->joined);
    memset(s->used, 0, sizeof s->used);
    pthread_mutex_lock(&s->lock);
    if (s->end_mark - s->first_mark < MARKS)
        s->marks[s->end_mark++ % MARKS].work = NULL;
    struct fence_mark *mark = &s->marks[(s->end_mark - 1) % MARKS];
    MUST(cudaEventRecord(mark->event, s->joined));
    mark->fence = ++s->set;
    mark->work = reversed_onto(reversed_onto(s->work, NULL), mark->work);
    s->work = NULL;
    pthread_cond_broadcast(&s->changed);
    pthread_mutex_unlock(&s->lock);
    return s->set;
}

uint64_t streams_covering_fence(const struct streams *s) {
    return s->set + (s->used[UP] || s->used[COMPUTE] || s->used[DOWN] || s->work);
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

void streams_defer(struct streams *s, struct deferred *work) {
    work->next = s->work;
    s->work = work;
}

/* The first free page, so that light use stays in the same few. A burst pins more. */
static uint32_t free_page(struct streams *s) {
    for (;;) {
        uint64_t reached = s->reached;
        for (uint32_t i = 0; i < s->page_count; i++)
            if (s->pages[i].fence <= reached || fault_sabotaged("cuda_wait_for_pinned"))
                return i;
        if (s->page_count == MAX_PAGES || add_pages(s) != cudaSuccess)
            streams_wait(s, reached == s->set ? set_fence(s) : reached + 1);
    }
}

void *streams_pinned(struct streams *s, size_t bytes) {
    if (streams_reached(s, s->pages[s->open_page].fence) ||
        s->open_bytes + piece_bytes(bytes) > PAGE_BYTES) {
        s->open_page = free_page(s);
        s->open_bytes = 0;
    }
    struct pinned_page *page = &s->pages[s->open_page];
    char *start = page->memory + s->open_bytes;
    page->fence = s->set + 1;
    s->open_bytes += piece_bytes(bytes);
    return piece_at(start, bytes);
}

static void copy_part(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const struct deferred_copy *copy = context;
    size_t at = (size_t)task * COPY_TASK_BYTES;
    memcpy((char *)copy->to + at, (const char *)copy->from + at,
           min_u64(COPY_TASK_BYTES, copy->bytes - at));
}

void copy_on_pool(struct pool *pool, void *to, const void *from, size_t bytes) {
    pool_run(pool, divide_up(bytes, COPY_TASK_BYTES), copy_part,
             &(struct deferred_copy){.to = to, .from = from, .bytes = bytes});
}

/* One piece crosses the bus while the next is copied. */
void streams_send(struct streams *s, enum cuda_stream stream, void *device, const void *host,
                  size_t bytes) {
    for (size_t at = 0; at < bytes; at += MAX_PINNED_PIECE) {
        size_t size = min_u64(MAX_PINNED_PIECE, bytes - at);
        void *pinned = streams_pinned(s, size);
        copy_on_pool(s->options.pool, pinned, (const char *)host + at, size);
        MUST(cudaMemcpyAsync((char *)device + at, pinned, size, cudaMemcpyHostToDevice,
                             streams_use(s, stream)));
    }
}

static void run_copy(struct deferred *work) {
    const struct deferred_copy *copy = CONTAINER_OF(work, struct deferred_copy, work);
    memcpy(copy->to, copy->from, copy->bytes);
}

void streams_copy_later(struct streams *s, void *to, const void *from, size_t bytes) {
    struct deferred_copy *copy = streams_pinned(s, sizeof *copy);
    *copy = (struct deferred_copy){{.run = run_copy}, to, from, bytes};
    streams_defer(s, &copy->work);
}

void streams_receive(struct streams *s, void *host, const void *device, size_t bytes) {
    struct deferred_copy *copy = streams_pinned(s, sizeof *copy + bytes);
    *copy = (struct deferred_copy){{.run = run_copy}, host, copy + 1, bytes};
    MUST(cudaMemcpyAsync(copy + 1, device, bytes, cudaMemcpyDeviceToHost, streams_use(s, COMPUTE)));
    streams_defer(s, &copy->work);
}
