// Instructions on integers, predicates and plain bits.

#include "machine.h"

typedef __int128 Wide;

static inline Wide widened(Word word, int is_signed) { return is_signed ? (Wide)(int64_t)word : (Wide)word; }
static inline Word at_most(Word word, Word limit) { return word < limit ? word : limit; }

// An expression sees the sources as `a`, `b` and `c`, extended to 64 bits, and as the numbers `x` and `y`.
#define OPERATION(name, expression)                                                                                   \
    HANDLER(integer_##name) {                                                                                         \
        Type type = instruction.source;                                                                               \
        int bits = type.bits, is_signed = type.kind == 's';                                                           \
        EACH_LANE {                                                                                                   \
            Word a = extended(OPERAND(1), type), b = extended(OPERAND(2), type), c = extended(OPERAND(3), type);      \
            Wide x = widened(a, is_signed), y = widened(b, is_signed);                                                \
            OPERAND(0) = expression;                                                                                  \
        }                                                                                                             \
    }

OPERATION(mov, a)
OPERATION(selp, OPERAND(3) & 1 ? a : b)
OPERATION(add, a + b)
OPERATION(sub, a - b)
OPERATION(neg, -a)
OPERATION(abs, x < 0 ? -a : a)
OPERATION(min, x < y ? a : b)
OPERATION(max, x > y ? a : b)
OPERATION(mul_lo, a * b)
OPERATION(mul_wide, a * b)
OPERATION(mul_hi, x * y >> bits)
OPERATION(mad_lo, a * b + c)
OPERATION(mad_wide, a * b + OPERAND(3))
OPERATION(mad_hi, (x * y >> bits) + c)
// A GPU does not trap on division by zero, and lanes beyond a tile's end may divide by anything.
OPERATION(div, b ? x / y : -1)
OPERATION(rem, b ? x % y : -1)

OPERATION(setp_eq, a == b)
OPERATION(setp_ne, a != b)
OPERATION(setp_lt, x < y)
OPERATION(setp_le, x <= y)
OPERATION(setp_gt, x > y)
OPERATION(setp_ge, x >= y)
OPERATION(setp_lo, a < b)
OPERATION(setp_ls, a <= b)
OPERATION(setp_hi, a > b)
OPERATION(setp_hs, a >= b)

OPERATION(and, a & b)
OPERATION(or, a | b)
OPERATION(xor, a ^ b)
OPERATION(not, ~a)
OPERATION(shl, x << at_most((uint32_t)OPERAND(2), bits))
OPERATION(shr, x >> at_most((uint32_t)OPERAND(2), bits))
OPERATION(shf_l_wrap, (b << 32 | a) << (c & 31) >> 32)
OPERATION(shf_r_wrap, (b << 32 | a) >> (c & 31))
OPERATION(shf_l_clamp, (b << 32 | a) << at_most(c, 32) >> 32)
OPERATION(shf_r_clamp, (b << 32 | a) >> at_most(c, 32))
OPERATION(popc, __builtin_popcountll(a))
OPERATION(clz, a ? __builtin_clzll(a) - (64 - bits) : bits)

static inline Word field(Wide number, int start, int length, Type type) {
    return length ? extended(number >> at_most(start, 64), (Type){type.kind, at_most(length, 64)}) : 0;
}

static inline Word with_field(Word word, Word value, int start, int length) {
    return start < 64 ? (word & ~(ones(length) << start)) | (value & ones(length)) << start : word;
}

static inline Word permuted(Word bytes, Word selectors) {
    Word result = 0;
    for (int place = 0; place < 4; place++) {
        int selector = selectors >> 4 * place & 15;
        Word byte = bytes >> 8 * (selector & 7) & 255;
        result |= (selector & 8 ? (byte >> 7) * 255 : byte) << 8 * place;
    }
    return result;
}

OPERATION(bfe, field(x, b & 255, c & 255, type))
OPERATION(bfi, with_field(b, a, c & 255, OPERAND(4) & 255))
OPERATION(prmt, permuted(b << 32 | a, c))

// Multiword arithmetic. In a subtraction the carry is the borrow.
static inline Word carrying(Wide total, int bits, Word *carry) {
    *carry = total >> bits & 1;
    return total;
}

#define CARRIED (registers[CARRY][lane] & 1)
#define WITH_CARRY(name, total) OPERATION(name, total) OPERATION(name##_cc, CARRYING(total))
#define CARRYING(total) carrying(total, bits, &registers[CARRY][lane])
#define UNSIGNED(word) ((Wide)((Word)(word) & ones(bits)))

OPERATION(add_cc, CARRYING(UNSIGNED(a) + UNSIGNED(b)))
OPERATION(sub_cc, CARRYING(UNSIGNED(a) - UNSIGNED(b)))
OPERATION(mad_lo_cc, CARRYING(UNSIGNED(a * b) + UNSIGNED(c)))
OPERATION(mad_hi_cc, CARRYING(UNSIGNED(x * y >> bits) + UNSIGNED(c)))
WITH_CARRY(addc, UNSIGNED(a) + UNSIGNED(b) + CARRIED)
WITH_CARRY(subc, UNSIGNED(a) - UNSIGNED(b) - CARRIED)
WITH_CARRY(madc_lo, UNSIGNED(a * b) + UNSIGNED(c) + CARRIED)
WITH_CARRY(madc_hi, UNSIGNED(x * y >> bits) + UNSIGNED(c) + CARRIED)

// These two stand for `mov` with a vector. The first operand is the whole, and the type is that of a part.
HANDLER(integer_pack) {
    EACH_LANE {
        Word whole = 0;
        for (int part = 1; part < instruction.count; part++)
            whole |= extended(OPERAND(part), instruction.source) << (part - 1) * instruction.source.bits;
        OPERAND(0) = whole;
    }
}

HANDLER(integer_unpack) {
    EACH_LANE {
        Word whole = OPERAND(0);
        for (int part = 1; part < instruction.count; part++)
            OPERAND(part) = whole >> (part - 1) * instruction.source.bits;
    }
}
