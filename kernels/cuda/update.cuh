/* The kernels that read gradients: inspect, measure, and the fused reduce and update. */
#ifndef EMBC_CUDA_UPDATE_CUH
#define EMBC_CUDA_UPDATE_CUH

#include "kernels/cuda/sums.cuh"

/* Without their sign, the bits of floats order as their magnitudes do, with NaN above infinity. */
static __global__ void __launch_bounds__(BLOCK_THREADS)
    find_largest(device_batch batch, const grid_job *jobs, uint32_t job_count, uint32_t *largest) {
    constexpr uint32_t MAGNITUDE = 0x7FFFFFFFU, INFINITE = 0x7F800000U;
    grid_job work = job_of_block(jobs, job_count);
    device_feature feature = batch.features[work.owner];
    size_t first = (size_t)(blockIdx.x - work.first_block) * INSPECT_BLOCK_VALUES;
    size_t rest = (size_t)feature.shape.bag_count * feature.weight.width - first;
    uint32_t count = rest < INSPECT_BLOCK_VALUES ? (uint32_t)rest : (uint32_t)INSPECT_BLOCK_VALUES;
    Array values = Array::of_floats(feature.values + first, count);

    uint32_t most = 0;
    for (uint32_t quad = threadIdx.x; quad < quads_of(count); quad += IN_FLIGHT * BLOCK_THREADS) {
        uint4 bits[IN_FLIGHT] = {};
        UNROLL
        for (uint32_t i = 0; i < IN_FLIGHT; i++)
            if (quad + i * BLOCK_THREADS < quads_of(count))
                bits[i] = values.load(quad + i * BLOCK_THREADS);
        UNROLL
        for (uint32_t i = 0; i < IN_FLIGHT; i++) {
            most = max(most, max(max(bits[i].x & MAGNITUDE, bits[i].y & MAGNITUDE),
                                 max(bits[i].z & MAGNITUDE, bits[i].w & MAGNITUDE)));
            if (feature.copy && quad + i * BLOCK_THREADS < quads_of(count))
                ((uint4 *)(feature.copy + first))[quad + i * BLOCK_THREADS] = bits[i];
        }
    }
    most = min(__reduce_max_sync(~0U, most), INFINITE);
    /* The entry only rises, so a stale reading costs an atomic and nothing else. */
    uint32_t *entry = &largest[feature.shape.table];
    if (threadIdx.x % WARP_LANES == 0 && most > *(volatile uint32_t *)entry)
        atomicMax(entry, most);
}

/* The gradients of the uses of a table's rows. */
template <bool PLAIN>
struct UseTerms {
    const device_batch &batch;
    const device_table &table;
    uint32_t dim;

    DEVICE UseTerms(const device_batch &of, uint32_t index)
        : batch(of), table(of.tables[index]), dim(table.layout.weight.width) {}

    DEVICE Partials partials() const {
        return {batch.partials, table.partials, quads_of(dim)};
    }

    DEVICE Term find(uint32_t use) const {
        uint32_t feature = table.several_features ? batch.use_features[use] : table.first_feature;
        return {(char *)(batch.features[feature].values + (size_t)batch.use_bags[use] * dim),
                table.scaled ? batch.use_scales[use] : 1.0F};
    }

    DEVICE Array array(const Term &term) const {
        return Array::of_floats<PLAIN>((float *)term.start, dim);
    }

    DEVICE Quad value(const Term &term, const uint4 &bits) const {
        Quad quad = widened(EMBC_FP32, bits);
        UNROLL
        for (int i = 0; i < 4; i++)
            quad.at[i] = term.scale * scaled_gradient(&table.coefficients, quad.at[i]);
        return quad;
    }

    DEVICE Quad gradient(uint32_t row, uint32_t quad) const {
        uint32_t begin = batch.row_uses[row], end = batch.row_uses[row + 1];
        return end - begin > SUM_CHUNK_USES ? partials().finish(begin, end, quad)
                                            : sum_terms(*this, begin, end, quad);
    }
};

/* Has a group call `visit(terms, group, row)` for each of its rows. */
template <bool PLAIN, class Visit>
static DEVICE void for_each_row(const device_batch &batch, const grid_job &work, Visit visit) {
    UseTerms<PLAIN> terms(batch, work.owner);
    Group group(quads_of(terms.dim));
    for (uint32_t nth = 0; nth < ITEMS_PER_GROUP; nth++) {
        uint32_t item = group.item(work, nth, ITEMS_PER_GROUP);
        if (!has_item(work, item))
            break;
        visit(terms, group, work.first_item + item);
    }
}

static __global__ void __launch_bounds__(BLOCK_THREADS)
    square_rows(device_batch batch, const grid_job *jobs, uint32_t job_count, double *row_squares) {
    auto square = [&](const UseTerms<false> &terms, const Group &group, uint32_t row) {
        double sum = 0;
        for (uint32_t quad = group.lane(); quad < quads_of(terms.dim); quad += group.lanes())
            sum += sum_of_squares<double>(terms.gradient(row, quad));
        sum = group.sum(sum);
        if (group.lane() == 0)
            row_squares[row] = sum;
    };
    for_each_row<false>(batch, job_of_block(jobs, job_count), square);
}

constexpr uint32_t TABLE_THREADS = 512;

/* A block for each table. */
static __global__ void __launch_bounds__(TABLE_THREADS)
    square_tables(const device_table *tables, const double *row_squares, double *table_squares) {
    __shared__ double of_warps[TABLE_THREADS / WARP_LANES];
    const device_table &table = tables[blockIdx.x];
    double sum = 0;
    for (uint32_t row = threadIdx.x; row < table.row_count; row += TABLE_THREADS)
        sum += row_squares[table.first_row + row];
    sum = Group(WARP_LANES).sum(sum);
    if (threadIdx.x % WARP_LANES == 0)
        of_warps[threadIdx.x / WARP_LANES] = sum;
    __syncthreads();
    if (threadIdx.x != 0)
        return;
    for (uint32_t warp = 1; warp < TABLE_THREADS / WARP_LANES; warp++)
        sum += of_warps[warp];
    table_squares[blockIdx.x] = sum;
}

/* One lane's part in updating a row, by the recipe in optimizers.h. A row-wise optimizer and
 * max_norm each take a pass over the row before the one that stores. A lane's first quad stays in
 * registers for them, which is all of a row up to 128 wide; further quads are read again. */
template <bool PLAIN>
class RowUpdate {
    struct Part {
        Quad gradient;
        Quad weight;
        Quad states[MAX_ELEMENTWISE_STATES];
    };

    const UseTerms<PLAIN> &terms;
    const Group &group;
    const row_layout &layout;
    const coefficients *c;
    uint32_t row;
    char *slot;
    uint32_t elementwise_states = layout.elementwise_states; /* read once, not after each store */
    Part first = {};
    float factor = 0;
    update_rate own_rate = {};

    DEVICE update_rate rate() const {
        return PLAIN ? c->rate : own_rate;
    }

    DEVICE Part load(uint32_t quad) const {
        /* The row's loads are in flight while the gradient is summed. */
        uint4 weight = Array::of_row<PLAIN>(slot, layout.weight).load(quad);
        uint4 states[MAX_ELEMENTWISE_STATES] = {};
        UNROLL
        for (uint32_t s = 0; s < MAX_ELEMENTWISE_STATES; s++)
            if (s < elementwise_states)
                states[s] = Array::of_row<PLAIN>(slot, layout.states[s]).load(quad);
        Part part = {
            terms.gradient(row, quad), widened(dtype_of<PLAIN>(layout.weight), weight), {}};
        UNROLL
        for (uint32_t s = 0; s < MAX_ELEMENTWISE_STATES; s++)
            part.states[s] = widened(dtype_of<PLAIN>(layout.states[s]), states[s]);
        UNROLL
        for (int i = 0; i < 4; i++)
            part.gradient.at[i] = decayed_gradient(c, part.gradient.at[i], part.weight.at[i]);
        return part;
    }

    template <class Visit>
    DEVICE void for_each_part(Visit visit) const {
        for (uint32_t quad = group.lane(); quad < quads_of(terms.dim); quad += group.lanes()) {
            visit(quad, PLAIN || quad == group.lane() ? first : load(quad));
            if (PLAIN)
                break;
        }
    }

    DEVICE Part updated(Part part) const {
        UNROLL
        for (int i = 0; i < 4; i++) {
            element e = {part.weight.at[i], {part.states[0].at[i], part.states[1].at[i]}};
            update_element(layout.optimizer, layout.rowwise, c, rate(), part.gradient.at[i], factor,
                           &e);
            part.weight.at[i] = e.weight;
            part.states[0].at[i] = e.states[0];
            part.states[1].at[i] = e.states[1];
        }
        return part;
    }

    DEVICE void advance_scalar() {
        float *stored = (float *)(slot + layout.states[elementwise_states].offset);
        float scalar = *stored;
        float squares = 0;
        for_each_part(
            [&](uint32_t, const Part &part) { squares += sum_of_squares<float>(part.gradient); });
        factor =
            rowwise_factor(layout.optimizer, c, rate(), group.sum(squares), terms.dim, &scalar);
        __syncwarp(group.mask()); /* every lane has read the old scalar */
        if (group.lane() == 0)
            *stored = scalar;
    }

    DEVICE void advance_step() {
        float *stored = (float *)(slot + layout.states[STEP_STATE].offset);
        float step = *stored;
        own_rate = advance_row_step(c, &step);
        __syncwarp(group.mask()); /* every lane has read the old count */
        if (group.lane() == 0)
            *stored = step;
    }

    DEVICE double shrinkage() const {
        double squares = 0;
        for_each_part([&](uint32_t, const Part &part) {
            squares += sum_of_squares<double>(updated(part).weight);
        });
        return max_norm_factor(c, group.sum(squares));
    }

    DEVICE void store(const row_array &array, uint32_t index, uint32_t quad,
                      const Quad &values) const {
        Array::of_row<PLAIN>(slot, array).store(quad, values, [&](float value, uint32_t at) {
            uint64_t noise = row_noise(c->noise, terms.batch.row_keys[row]);
            return narrow_stochastic(array.dtype, value, element_noise(noise, index, at));
        });
    }

  public:
    DEVICE RowUpdate(const UseTerms<PLAIN> &uses, const Group &of, uint32_t index)
        : terms(uses), group(of), layout(uses.table.layout), c(&uses.table.coefficients),
          row(index), slot(uses.batch.rows + uses.batch.places[index]) {}

    DEVICE void apply() {
        if (PLAIN && layout.optimizer == EMBC_FTRL)
            __builtin_unreachable();
        if (!PLAIN && layout.states[STEP_STATE].width)
            advance_step();
        else if (!PLAIN)
            own_rate = c->rate;
        if (group.lane() < quads_of(terms.dim))
            first = load(group.lane());
        if (layout.rowwise)
            advance_scalar();
        double shrink = c->max_norm > 0 ? shrinkage() : 1.0;
        for_each_part([&](uint32_t quad, const Part &old) {
            Part part = updated(old);
            if (shrink != 1.0) {
                UNROLL
                for (int i = 0; i < 4; i++)
                    part.weight.at[i] = (float)(part.weight.at[i] * shrink);
            }
            store(layout.weight, 0, quad, part.weight);
            UNROLL
            for (uint32_t s = 0; s < MAX_ELEMENTWISE_STATES; s++)
                if (s < elementwise_states)
                    store(layout.states[s], 1 + s, quad, part.states[s]);
        });
    }
};

template <bool PLAIN>
static __global__ void __launch_bounds__(BLOCK_THREADS, PLAIN ? 8 : 4)
    reduce_and_update(device_batch batch, const grid_job *jobs, uint32_t job_count) {
    for_each_row<PLAIN>(batch, job_of_block(jobs, job_count),
                        [](const UseTerms<PLAIN> &terms, const Group &group, uint32_t row) {
                            RowUpdate<PLAIN>(terms, group, row).apply();
                        });
}

#endif
