// Instructions on floats, and conversions.
//
// They compute in double and round once more. For the basic operations on narrower floats, that gives the same bits.

#include <fenv.h>
#include <float.h>
#include <math.h>

#include "machine.h"

static const int ROUNDINGS[] = {FE_TONEAREST, FE_TOWARDZERO, FE_DOWNWARD, FE_UPWARD};

// The bits after the point in a 16-bit float, and the exponent of its least normal number.
static int fraction_bits(Type type) { return type.kind == 'B' ? 7 : 10; }
static int least_exponent(Type type) { return type.kind == 'B' ? -126 : -14; }

static double from_half(Word word, Type type) {
    int bits = fraction_bits(type), exponent = (word & 0x7FFF) >> bits;
    Word fraction = word & ones(bits);
    double size;
    if (exponent == ones(15 - bits)) size = fraction ? NAN : INFINITY;
    else if (exponent) size = ldexp(fraction + (1 << bits), exponent - 1 + least_exponent(type) - bits);
    else size = ldexp(fraction, least_exponent(type) - bits);
    return word & 0x8000 ? -size : size;
}

static Word to_half(double number, Type type) {
    int bits = fraction_bits(type), least = least_exponent(type);
    Word sign = signbit(number) ? 0x8000 : 0, infinity = ones(15 - bits) << bits;
    if (isnan(number)) return 0x7FFF;
    if (isinf(number)) return sign | infinity;
    int exponent = number && ilogb(number) > least ? ilogb(number) : least;
    // The leading 1 of the significand adds to the exponent's field, and so does a carry from rounding.
    Word word = ((Word)(exponent - least) << bits) + (Word)fabs(nearbyint(ldexp(number, bits - exponent)));
    return sign | (word < infinity ? word : infinity);
}

static inline float flushed(float number, int flushes) {
    return flushes && fabsf(number) < FLT_MIN ? copysignf(0, number) : number;
}

static inline double number_of(Word word, Type type, int flushes) {
    union { Word word; double wide; float single; } value = {word};
    if (type.bits == 32) return flushed(value.single, flushes);
    return type.bits == 64 ? value.wide : from_half(word, type);
}

static inline Word word_of(double number, const Instruction instruction) {
    union { Word word; double wide; float single; } value = {0};
    if (instruction.saturates) number = number > 0 ? fmin(number, 1) : 0;
    if (instruction.result.bits == 32) value.single = flushed(number, instruction.flushes);
    else if (instruction.result.bits == 64) value.wide = number;
    else return to_half(number, instruction.result);
    return value.word;
}

#define SOURCE(number) number_of(OPERAND(number), instruction.source, instruction.flushes)

// An expression sees the sources as `a`, `b` and `c`.
#define WORD_OPERATION(name, expression)                                                                              \
    HANDLER(name) {                                                                                                   \
        if (instruction.rounding) fesetround(ROUNDINGS[instruction.rounding]);                                        \
        EACH_LANE OPERAND(0) = expression;                                                                            \
        if (instruction.rounding) fesetround(FE_TONEAREST);                                                           \
    }
#define OPERATION(name, expression) WORD_OPERATION(float_##name, word_of(expression, instruction))
#define a SOURCE(1)
#define b SOURCE(2)
#define c SOURCE(3)

// These pass over NaN, and order the two zeros.
static inline double smaller(double x, double y) { return isnan(y) || x < y || (x == y && signbit(x)) ? x : y; }
static inline double larger(double x, double y) { return isnan(y) || x > y || (x == y && signbit(y)) ? x : y; }

OPERATION(add, a + b)
OPERATION(sub, a - b)
OPERATION(mul, a * b)
OPERATION(div, a / b)
OPERATION(fma, instruction.source.bits == 32 ? fmaf(a, b, c) : fma(a, b, c))
OPERATION(neg, -a)
OPERATION(abs, fabs(a))
OPERATION(copysign, copysign(b, a))
OPERATION(min, smaller(a, b))
OPERATION(max, larger(a, b))
OPERATION(min_NaN, isunordered(a, b) ? NAN : smaller(a, b))
OPERATION(max_NaN, isunordered(a, b) ? NAN : larger(a, b))
OPERATION(rcp, 1 / a)
OPERATION(sqrt, sqrt(a))
OPERATION(rsqrt, 1 / sqrt(a))
OPERATION(ex2, exp2(a))
OPERATION(lg2, log2(a))
OPERATION(sin, sin(a))
OPERATION(cos, cos(a))
OPERATION(tanh, tanh(a))

#define COMPARISON(name, expression)                                                                                  \
    WORD_OPERATION(float_setp_##name, expression)                                                                     \
    WORD_OPERATION(float_setp_##name##u, isunordered(a, b) || (expression))

COMPARISON(eq, a == b)
COMPARISON(ne, islessgreater(a, b))
COMPARISON(lt, a < b)
COMPARISON(le, a <= b)
COMPARISON(gt, a > b)
COMPARISON(ge, a >= b)
WORD_OPERATION(float_setp_nan, isunordered(a, b))
WORD_OPERATION(float_setp_num, !isunordered(a, b))
WORD_OPERATION(float_testp_finite, isfinite(a))

static inline int is_float(Type type) { return type.kind == 'f' || type.kind == 'B'; }

static Word clamped(double number, Type type) {
    int is_signed = type.kind == 's';
    double limit = ldexp(1, type.bits - is_signed);
    if (isnan(number)) return type.bits == 64 ? (Word)1 << 63 : 0;
    if (number >= limit) return ones(type.bits - is_signed);
    return is_signed ? (Word)(int64_t)fmax(number, -limit) : (Word)fmax(number, 0);
}

static inline Word from_integer(Word word, const Instruction instruction) {
    word = extended(word, instruction.source);
    if (!is_float(instruction.result)) return extended(word, instruction.result);
    int is_signed = instruction.source.kind == 's';
    // By way of double, a 64-bit integer would be rounded twice.
    if (instruction.result.bits == 32) return word_of(is_signed ? (float)(int64_t)word : (float)word, instruction);
    return word_of(is_signed ? (double)(int64_t)word : (double)word, instruction);
}

OPERATION(cvt, a)
WORD_OPERATION(float_cvt_whole, is_float(instruction.result) ? word_of(nearbyint(a), instruction)
                                                             : clamped(nearbyint(a), instruction.result))
WORD_OPERATION(integer_cvt, from_integer(OPERAND(1), instruction))
