/* The CPU back end's operations on whole rows: initialising them, and copying them between the
 * tiers and the staging buffers. */
#include "kernels/cpu/state.h"

#include <string.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

enum {
    INITIAL_VALUE_COST = 16, /* making one costs as much as moving this many bytes */
    BYTES_AHEAD = 4096,      /* how far a copy's prefetches run ahead of it */
};

static void prefetch_row(const char *row, uint32_t bytes) {
    for (uint32_t at = 0; at < min_u64(bytes, 2 * KIB); at += LINE_COST)
        prefetch_line(row + at);
}

static uint32_t rows_ahead(uint32_t bytes) {
    return (uint32_t)divide_up(BYTES_AHEAD, max_u64(bytes, 4 * LINE_COST));
}

static struct item_size copy_size(uint32_t count, uint32_t bytes) {
    return (struct item_size){count, (uint64_t)count * 2 * (bytes + LINE_COST)};
}

/* ---- Initial values ---- */

struct init_call {
    const struct cpu *cpu;
    const struct init_list *lists;
};

static struct item_size init_size(const void *context, uint32_t item) {
    const struct init_list *list = &((const struct init_call *)context)->lists[item];
    uint64_t cost = list->count ? list->layout->weight.width * INITIAL_VALUE_COST +
                                      list->layout->slot_bytes + LINE_COST
                                : 0;
    return (struct item_size){list->count, list->count * cost};
}

static void init_piece(void *context, struct task_piece piece) {
    const struct init_call *call = context;
    const struct init_list *list = &call->lists[piece.item];
    char *memory = call->cpu->memory;
    for (uint32_t i = piece.begin; i < piece.end; i++) {
        if (i + 2 < piece.end)
            prefetch_row(memory + list->rows[i + 2].place, list->layout->row_bytes);
        call->cpu->routines->initialize(list->layout, list->rows[i].key,
                                        memory + list->rows[i].place);
    }
}

void cpu_initialize(struct backend *backend, const struct init_list *lists, uint32_t list_count) {
    struct init_call call = {cpu_of(backend), lists};
    run_in_pieces(call.cpu->pool,
                  &(struct cpu_operation){list_count, init_size, init_piece, &call, false});
}

/* ---- To and from staging buffers ---- */

struct staging_call {
    char *memory;
    char *staging;
    const struct row_move *moves;
    uint32_t count;
    bool upload;
};

/* The rows of one call are mostly of one size. */
static struct item_size staging_size(const void *context, uint32_t item) {
    (void)item;
    const struct staging_call *call = context;
    return copy_size(call->count, call->count ? call->moves[call->count / 2].bytes : 0);
}

static void staging_piece(void *context, struct task_piece piece) {
    const struct staging_call *call = context;
    uint32_t ahead = rows_ahead(call->moves[piece.begin].bytes);
    for (uint32_t i = piece.begin; i < piece.end; i++) {
        const struct row_move *later = &call->moves[min_u64(i + ahead, piece.end - 1)];
        prefetch_row(call->memory + later->place, later->bytes);
        char *row = call->memory + call->moves[i].place;
        char *staged = call->staging + call->moves[i].offset;
        memcpy(call->upload ? row : staged, call->upload ? staged : row, call->moves[i].bytes);
    }
}

static void copy_staged(struct backend *backend, struct staging_call call) {
    run_in_pieces(cpu_of(backend)->pool,
                  &(struct cpu_operation){1, staging_size, staging_piece, &call, false});
}

void cpu_upload(struct backend *backend, const struct buffer *staging, const struct row_move *moves,
                uint32_t count) {
    copy_staged(backend,
                (struct staging_call){cpu_of(backend)->memory, staging->host, moves, count, true});
}

void cpu_download(struct backend *backend, const struct buffer *staging,
                  const struct row_move *moves, uint32_t count) {
    copy_staged(backend,
                (struct staging_call){cpu_of(backend)->memory, staging->host, moves, count, false});
}

void cpu_download_host(struct backend *backend, const struct buffer *staging,
                       const struct row_move *moves, uint32_t count) {
    copy_staged(backend, (struct staging_call){cpu_of(backend)->host_memory, staging->host, moves,
                                               count, false});
}

/* ---- Between the tiers ---- */

struct tier_call {
    const struct cpu *cpu;
    const struct move_list *lists;
    bool promote;
};

static struct item_size tier_size(const void *context, uint32_t item) {
    const struct move_list *list = &((const struct tier_call *)context)->lists[item];
    return copy_size(list->count, list->bytes);
}

/* Whole cache lines are written with non-temporal stores, which need not read them first. */
static void stream_row(char *to, const char *from, uint32_t bytes) {
#ifdef __SSE2__
    if (bytes % LINE_COST == 0) {
        for (uint32_t i = 0; i < bytes / sizeof(__m128i); i++)
            _mm_stream_si128((__m128i *)to + i, _mm_load_si128((const __m128i *)from + i));
        return;
    }
#endif
    memcpy(to, from, bytes);
}

static void tier_piece(void *context, struct task_piece piece) {
    const struct tier_call *call = context;
    const struct move_list *list = &call->lists[piece.item];
    char *first = call->cpu->memory;
    char *host = call->cpu->host_memory;
    uint32_t ahead = rows_ahead(list->bytes);
    for (uint32_t i = piece.begin; i < piece.end; i++) {
        struct tier_move later = list->rows[min_u64(i + ahead, piece.end - 1)];
        struct tier_move row = list->rows[i];
        prefetch_row(call->promote ? host + later.host_place : first + later.place, list->bytes);
        if (call->promote)
            stream_row(first + row.place, host + row.host_place, list->bytes);
        else
            stream_row(host + row.host_place, first + row.place, list->bytes);
    }
#ifdef __SSE2__
    _mm_sfence();
#endif
}

static void copy_between_tiers(struct tier_call call, uint32_t list_count) {
    run_in_pieces(call.cpu->pool,
                  &(struct cpu_operation){list_count, tier_size, tier_piece, &call, false});
}

void cpu_demote(struct backend *backend, const struct move_list *lists, uint32_t list_count) {
    copy_between_tiers((struct tier_call){cpu_of(backend), lists, false}, list_count);
}

void cpu_promote(struct backend *backend, const struct move_list *lists, uint32_t list_count,
                 uint64_t demoted) {
    (void)demoted;
    copy_between_tiers((struct tier_call){cpu_of(backend), lists, true}, list_count);
}
