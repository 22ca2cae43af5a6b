#include "client/files/packing.h"

#include "client/files/floats.h"
#include "protocol/base/util.h"

#include <float.h>
#include <math.h>

static const struct {
    const char *name;
    const char *dtype;
    uint32_t value_bits;
    uint32_t trailer_bytes; /* the scale and the bias */
} packings[] = {[PACKING_FP32] = {"fp32", "F32", 32, 0},
                [PACKING_BF16] = {"bf16", "BF16", 16, 0},
                [PACKING_FP16] = {"fp16", "F16", 16, 0},
                [PACKING_INT8] = {"int8", "U8", 8, 2 * sizeof(float)},
                [PACKING_INT4] = {"int4", "U8", 4, 2 * sizeof(uint16_t)}};

const char *packing_name(unsigned packing) {
    return packing < COUNT_OF(packings) ? packings[packing].name : NULL;
}

static bool is_quantized(enum packing packing) {
    return packings[packing].trailer_bytes;
}

embc_status packing_choose(const char *name, bool state, enum packing *packing, embc_error *error) {
    for (*packing = PACKING_FP32; name && strcmp(packing_name(*packing), name) != 0;)
        if (!packing_name(++*packing))
            return FAIL(error, EMBC_INVALID,
                        "an export's dtype is fp32, bf16, fp16, int8 or int4, not \"%s\"", name);
    if (state && is_quantized(*packing))
        return FAIL(error, EMBC_INVALID,
                    "an export in %s has no optimizer state: give state=False, or --weights-only",
                    name);
    return EMBC_OK;
}

embc_status packing_check_dim(enum packing packing, const struct table_info *table,
                              embc_error *error) {
    if (packing == PACKING_INT4 && table->spec.dim % 2 && table->rows)
        return FAIL(error, EMBC_INVALID, "int4 needs an even dim, and table \"%s\" has dim %u",
                    table->name, table->spec.dim);
    return EMBC_OK;
}

const char *packed_dtype(enum packing packing) {
    return packings[packing].dtype;
}

uint32_t packed_bytes(enum packing packing, uint32_t dim) {
    return dim * packings[packing].value_bits / 8 + packings[packing].trailer_bytes;
}

uint32_t packed_width(enum packing packing, uint32_t dim) {
    return is_quantized(packing) ? packed_bytes(packing, dim) : dim;
}

struct value_range {
    float least;
    float most;
};

/* In torch's order, eight columns at a time. That decides the sign of a zero among both kinds. */
static struct value_range range_of(const float *values, uint32_t dim) {
    enum { LANES = 8 };
    float least[LANES], most[LANES];
    for (size_t lane = 0; lane < LANES; lane++)
        least[lane] = FLT_MAX, most[lane] = -FLT_MAX;
    size_t whole = dim / LANES * LANES;
    for (size_t i = 0; i < whole; i += LANES) {
        for (size_t lane = 0; lane < LANES; lane++) {
            least[lane] = least[lane] < values[i + lane] ? least[lane] : values[i + lane];
            most[lane] = most[lane] > values[i + lane] ? most[lane] : values[i + lane];
        }
    }
    struct value_range range = {FLT_MAX, -FLT_MAX};
    for (size_t i = 0; i < LANES + dim - whole; i++) {
        float low = i < LANES ? least[i] : values[whole + i - LANES];
        float high = i < LANES ? most[i] : low;
        range.least = low < range.least ? low : range.least;
        range.most = high > range.most ? high : range.most;
    }
    return range;
}

/* The nearest whole number from 0 to `most`. Adding 2^23 leaves it in the low bits. */
static inline uint32_t code_of(float value, int32_t most) {
    int32_t code = (int32_t)(bits_from_float(value + 0x1p23F) - 0x4b000000);
    code = value > 0 ? code : 0;
    return code < most ? code : most;
}

/* With one rounding, as torch's fused multiply-add has. */
static inline float value_of(uint32_t code, float scale, float bias) {
    return (float)((double)(int32_t)code * scale + bias);
}

static bool pack_int8(const float *restrict values, uint32_t dim, uint8_t *restrict codes) {
    struct value_range range = range_of(values, dim);
    float width = range.most - range.least, inverse = 255 / (width + 1e-8F);
    const float trailer[] = {width / 255, range.least};
    for (size_t i = 0; i < dim; i++)
        codes[i] = code_of((values[i] - range.least) * inverse, 255);
    memcpy(codes + dim, trailer, sizeof trailer);
    return isfinite(value_of(255, trailer[0], trailer[1]));
}

/* The codes are chosen for the scale and the bias as they are after rounding to halves. */
static bool pack_int4(const float *restrict values, uint32_t dim, uint8_t *restrict codes) {
    struct value_range range = range_of(values, dim);
    float bias = float_from_half(half_from_float(range.least));
    float scale = float_from_half(half_from_float((range.most - bias) / 15));
    scale = scale == 0 ? 1 : scale;
    float inverse = 1 / scale;
    for (size_t i = 0; i < dim / 2; i++)
        codes[i] = code_of((values[2 * i] - bias) * inverse, 15) |
                   code_of((values[2 * i + 1] - bias) * inverse, 15) << 4;
    const uint16_t trailer[] = {half_from_float(scale), half_from_float(bias)};
    memcpy(codes + dim / 2, trailer, sizeof trailer);
    return isfinite(scale) && isfinite(bias);
}

static inline bool pack_halves(const float *restrict values, uint32_t dim,
                               uint16_t *restrict halves, uint32_t (*narrow)(float),
                               uint32_t infinity) {
    uint32_t overflows = 0;
    for (size_t i = 0; i < dim; i++) {
        uint32_t half = narrow(values[i]);
        overflows |= (half & 0x7fff) == infinity;
        halves[i] = half;
    }
    return !overflows;
}

bool pack_row(enum packing packing, const float *values, uint32_t dim, void *packed) {
    switch (packing) {
    case PACKING_FP32:
        memcpy(packed, values, dim * sizeof *values);
        break;
    case PACKING_BF16:
        return pack_halves(values, dim, packed, bf16_from_float, 0x7f80);
    case PACKING_FP16:
        return pack_halves(values, dim, packed, half_from_float, 0x7c00);
    case PACKING_INT8:
        return pack_int8(values, dim, packed);
    case PACKING_INT4:
        return pack_int4(values, dim, packed);
    }
    return true;
}

static void unpack_int8(const uint8_t *restrict codes, uint32_t dim, float *restrict values) {
    float trailer[2];
    memcpy(trailer, codes + dim, sizeof trailer);
    for (size_t i = 0; i < dim; i++)
        values[i] = value_of(codes[i], trailer[0], trailer[1]);
}

static void unpack_int4(const uint8_t *restrict codes, uint32_t dim, float *restrict values) {
    uint16_t trailer[2];
    memcpy(trailer, codes + dim / 2, sizeof trailer);
    float scale = float_from_half(trailer[0]), bias = float_from_half(trailer[1]);
    for (size_t i = 0; i < dim / 2; i++) { /* these products are exact */
        values[2 * i] = (float)(codes[i] & 15) * scale + bias;
        values[2 * i + 1] = (float)(codes[i] >> 4) * scale + bias;
    }
}

void unpack_row(enum packing packing, const void *packed, uint32_t dim, float *values) {
    const uint16_t *halves = packed;
    switch (packing) {
    case PACKING_FP32:
        memcpy(values, packed, dim * sizeof *values);
        break;
    case PACKING_BF16:
        for (size_t i = 0; i < dim; i++)
            values[i] = float_from_bf16(halves[i]);
        break;
    case PACKING_FP16:
        for (size_t i = 0; i < dim; i++)
            values[i] = float_from_half(halves[i]);
        break;
    case PACKING_INT8:
        unpack_int8(packed, dim, values);
        break;
    case PACKING_INT4:
        unpack_int4(packed, dim, values);
        break;
    }
}
