#include "kernels/cuda/moves.h"

#include "protocol/base/util.h"

enum { TASK_GROUPS = 16 };

_Static_assert((MAX_SLOT_BYTES + sizeof(struct device_move)) * GROUP_ROWS <= MIN_SEGMENT_BYTES,
               "a group fits in a segment");
_Static_assert(sizeof(struct device_move) * GROUP_ROWS * WINDOW_GROUPS <= MAX_PINNED_PIECE,
               "a part's list is one piece of pinned memory");

static void group_staged_rows(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const struct move_source *source = context;
    uint32_t end = min_u64((task + 1) * TASK_GROUPS, source->group_count);
    for (uint32_t g = task * TASK_GROUPS; g < end; g++) {
        struct move_group group = {
            .staged = source->staged + (size_t)g * GROUP_ROWS,
            .count = min_u64(GROUP_ROWS, source->staged_count - g * GROUP_ROWS),
            .low = UINT64_MAX,
            .contiguous = true,
        };
        for (const struct row_move *row = group.staged; row < group.staged + group.count; row++) {
            group.contiguous &= row->offset == group.staged->offset + group.bytes;
            group.bytes += row->bytes;
            group.low = min_u64(group.low, row->offset);
            group.high = max_u64(group.high, (uint64_t)row->offset + row->bytes);
        }
        source->window[g] = group;
    }
}

static void fill_window(struct move_source *source) {
    source->next_group = source->group_count = 0;
    if (source->staged_count) {
        uint32_t rows = min_u64(source->staged_count, WINDOW_GROUPS * GROUP_ROWS);
        source->group_count = divide_up(rows, GROUP_ROWS);
        pool_run(source->pool, divide_up(source->group_count, TASK_GROUPS), group_staged_rows,
                 source);
        source->staged += rows;
        source->staged_count -= rows;
    }
    while (source->list_count && source->group_count < WINDOW_GROUPS) {
        const struct move_list *list = source->lists;
        uint32_t count = min_u64(GROUP_ROWS, list->count - source->taken);
        if (count)
            source->window[source->group_count++] = (struct move_group){
                .tiered = list->rows + source->taken, .count = count, .bytes = count * list->bytes};
        source->taken += count;
        if (source->taken == list->count) {
            source->lists++;
            source->list_count--;
            source->taken = 0;
        }
    }
}

struct list_writing {
    const struct transfer_part *part;
    struct device_move *moves;
};

static void write_moves(void *context, uint32_t task, uint32_t thread) {
    (void)thread;
    const struct list_writing *writing = context;
    uint32_t end = min_u64((task + 1) * TASK_GROUPS, writing->part->group_count);
    for (uint32_t g = task * TASK_GROUPS; g < end; g++) {
        const struct move_group *group = &writing->part->groups[g];
        struct device_move *moves = writing->moves + group->first;
        uint32_t packed = group->packed, each = group->bytes / group->count;
        for (uint32_t i = 0; i < group->count; packed += moves[i++].bytes)
            moves[i] = group->staged
                           ? (struct device_move){group->staged[i].place, group->staged[i].offset,
                                                  packed, group->staged[i].bytes}
                           : (struct device_move){group->tiered[i].place,
                                                  group->tiered[i].host_place, packed, each};
    }
}

static uint64_t scratch_of(const struct move_source *source, uint64_t count, uint64_t bytes) {
    return count * sizeof(struct device_move) + (source->direct ? 0 : bytes);
}

bool moves_next_part(struct move_source *source, struct streams *streams, struct scratch_ring *ring,
                     struct transfer_part *part) {
    if (source->next_group == source->group_count)
        fill_window(source);
    if (!source->group_count)
        return false;
    struct move_group *group = &source->window[source->next_group];
    uint64_t room = scratch_room(ring, streams, scratch_of(source, group->count, group->bytes));
    *part = (struct transfer_part){.groups = group};
    do {
        group->first = part->count;
        group->packed = part->bytes;
        part->count += group->count;
        part->bytes += group->bytes;
        part->group_count++;
        group++;
    } while (++source->next_group < source->group_count && part->bytes < INT32_MAX &&
             scratch_of(source, part->count + group->count, part->bytes + group->bytes) <= room);
    part->packed = scratch_take(ring, scratch_of(source, part->count, part->bytes));
    part->moves = (struct device_move *)(part->packed + scratch_of(source, 0, part->bytes));

    size_t list_bytes = part->count * sizeof *part->moves;
    struct list_writing writing = {part, streams_pinned(streams, list_bytes)};
    pool_run(source->pool, divide_up(part->group_count, TASK_GROUPS), write_moves, &writing);
    MUST(cudaMemcpyAsync(part->moves, writing.moves, list_bytes, cudaMemcpyHostToDevice,
                         streams_use(streams, ring->fills)));
    return true;
}
