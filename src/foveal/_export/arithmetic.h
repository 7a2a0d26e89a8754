/* Checked arithmetic and the reading of arguments. A result that does not fit is undefined, and stays so. */

#include <stddef.h>
#include <string.h>

#define FOVEAL_HELPER static inline __attribute__((unused))
#define FOVEAL_UNDEFINED INT64_MIN
#define FOVEAL_EITHER_UNDEFINED(a, b) ((a) == FOVEAL_UNDEFINED || (b) == FOVEAL_UNDEFINED)

FOVEAL_HELPER int64_t foveal_add(int64_t a, int64_t b) {
    int64_t sum;
    return FOVEAL_EITHER_UNDEFINED(a, b) || __builtin_add_overflow(a, b, &sum) ? FOVEAL_UNDEFINED : sum;
}

FOVEAL_HELPER int64_t foveal_subtract(int64_t a, int64_t b) {
    return b == FOVEAL_UNDEFINED ? b : foveal_add(a, -b);
}

FOVEAL_HELPER int64_t foveal_multiply(int64_t a, int64_t b) {
    int64_t product;
    return FOVEAL_EITHER_UNDEFINED(a, b) || __builtin_mul_overflow(a, b, &product) ? FOVEAL_UNDEFINED : product;
}

/* Rounds down. */
FOVEAL_HELPER int64_t foveal_divide(int64_t a, int64_t b) {
    if (FOVEAL_EITHER_UNDEFINED(a, b) || b == 0) return FOVEAL_UNDEFINED;
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

/* Has the sign of `b`. */
FOVEAL_HELPER int64_t foveal_modulo(int64_t a, int64_t b) {
    if (FOVEAL_EITHER_UNDEFINED(a, b) || b == 0) return FOVEAL_UNDEFINED;
    return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

FOVEAL_HELPER int64_t foveal_less(int64_t a, int64_t b) {
    return FOVEAL_EITHER_UNDEFINED(a, b) ? FOVEAL_UNDEFINED : a < b;
}

FOVEAL_HELPER int64_t foveal_at_most(int64_t a, int64_t b) {
    return FOVEAL_EITHER_UNDEFINED(a, b) ? FOVEAL_UNDEFINED : a <= b;
}

FOVEAL_HELPER int64_t foveal_equal(int64_t a, int64_t b) {
    return FOVEAL_EITHER_UNDEFINED(a, b) ? FOVEAL_UNDEFINED : a == b;
}

FOVEAL_HELPER int64_t foveal_bitwise_and(int64_t a, int64_t b) {
    return FOVEAL_EITHER_UNDEFINED(a, b) ? FOVEAL_UNDEFINED : a & b;
}

FOVEAL_HELPER int64_t foveal_minimum(int64_t a, int64_t b) {
    return a < b ? a : b;
}

FOVEAL_HELPER int64_t foveal_maximum(int64_t a, int64_t b) {
    return FOVEAL_EITHER_UNDEFINED(a, b) ? FOVEAL_UNDEFINED : a > b ? a : b;
}

FOVEAL_HELPER int64_t foveal_magnitude(int64_t a) {
    return a < 0 ? foveal_subtract(0, a) : a;
}

FOVEAL_HELPER int64_t foveal_gcd(int64_t a, int64_t b) {
    if (FOVEAL_EITHER_UNDEFINED(a, b)) return FOVEAL_UNDEFINED;
    while (b != 0) {
        const int64_t rest = a % b;
        a = b;
        b = rest;
    }
    return foveal_magnitude(a);
}

FOVEAL_HELPER int64_t foveal_where(int64_t condition, int64_t chosen, int64_t otherwise) {
    return condition == FOVEAL_UNDEFINED ? condition : condition ? chosen : otherwise;
}

FOVEAL_HELPER int foveal_holds(int64_t condition) {
    return condition != FOVEAL_UNDEFINED && condition != 0;
}

FOVEAL_HELPER int foveal_fits(int64_t value, int64_t least, int64_t most, int64_t multiple) {
    return value != FOVEAL_UNDEFINED && least <= value && value <= most && value % multiple == 0;
}

/* Fills `fields` with the address, the sizes and the strides, and says whether such a tensor can exist. */
FOVEAL_HELPER int foveal_read_tensor(NineToothedTensor tensor, int rank, int itemsize, int optional, int64_t *fields) {
    int64_t last = 0;
    int is_empty = 0;
    memset(fields, 0, (size_t)(1 + 2 * rank) * sizeof *fields);
    if (optional && !tensor.data) return 1;
    if (rank > 0 && !(tensor.shape && tensor.strides)) return 0;
    fields[0] = (int64_t)(uintptr_t)tensor.data;
    for (int axis = 0; axis < rank; axis++) {
        if (tensor.shape[axis] > (uint64_t)INT64_MAX) return 0;
        const int64_t size = fields[1 + axis] = (int64_t)tensor.shape[axis];
        const int64_t stride = fields[1 + rank + axis] = tensor.strides[axis];
        is_empty |= size == 0;
        last = foveal_add(last, foveal_multiply(size - 1, foveal_magnitude(stride)));
    }
    last = foveal_add(fields[0], foveal_multiply(last, itemsize));
    return is_empty || (foveal_fits(fields[0], 1, INT64_MAX, itemsize) && last != FOVEAL_UNDEFINED);
}

FOVEAL_HELPER int foveal_read_scalar(NineToothedTensor scalar, void *value, size_t size) {
    if (scalar.data) memcpy(value, scalar.data, size);
    return scalar.data != NULL;
}

FOVEAL_HELPER float foveal_float_of(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

FOVEAL_HELPER float foveal_widen_bf16(uint16_t bits) {
    return foveal_float_of((uint32_t)bits << 16);
}

FOVEAL_HELPER float foveal_widen_fp16(uint16_t bits) {
    const uint32_t exponent = bits >> 10 & 31u, fraction = bits & 1023u;
    const uint32_t rebiased = exponent == 31 ? 255 : exponent + 112;
    const float size = exponent ? foveal_float_of(rebiased << 23 | fraction << 13) : (float)fraction / 16777216.0f;
    return bits >> 15 ? -size : size;
}
