// Instructions that exchange values between the lanes of a warp.

#include "machine.h"

// The third operand holds the mask of a lane's segment, and a bound on the lanes to read.
#define SHUFFLE(mode, source_lane, is_valid)                                                                          \
    HANDLER(integer_shfl_##mode) {                                                                                    \
        Word values[LANES];                                                                                           \
        memcpy(values, &OPERAND_OF(1, 0), sizeof values);                                                             \
        EACH_LANE {                                                                                                   \
            int step = OPERAND(2) & 31, segment = OPERAND(3) >> 8 & 31;                                               \
            int bound = (lane & segment) | (OPERAND(3) & 31 & ~segment), source = source_lane;                        \
            OPERAND(0) = values[is_valid ? source : lane];                                                            \
        }                                                                                                             \
    }

SHUFFLE(bfly, lane ^ step, source <= bound)
SHUFFLE(idx, (lane & segment) | (step & ~segment), source <= bound)
SHUFFLE(down, lane + step, source <= bound)
SHUFFLE(up, lane - step, source >= bound)

// Each lane gets the result over those that its mask names.
#define REDUCTION(name, start, expression)                                                                            \
    HANDLER(name) {                                                                                                   \
        int64_t results[LANES];                                                                                       \
        EACH_LANE {                                                                                                   \
            Lanes members = OPERAND(2);                                                                               \
            int64_t total = start;                                                                                    \
            if (lane && active >> (lane - 1) & 1 && members == (Lanes)OPERAND_OF(2, lane - 1))                        \
                total = results[lane - 1];                                                                            \
            else                                                                                                      \
                for (int other = 0; other < LANES; other++) {                                                         \
                    int64_t value = extended(OPERAND_OF(1, other), instruction.source);                               \
                    if (members >> other & 1) total = expression;                                                     \
                }                                                                                                     \
            results[lane] = total;                                                                                    \
        }                                                                                                             \
        EACH_LANE OPERAND(0) = results[lane];                                                                         \
    }

REDUCTION(integer_redux_add, 0, total + value)
REDUCTION(integer_redux_max, INT64_MIN, value > total ? value : total)
REDUCTION(integer_redux_min, INT64_MAX, value < total ? value : total)
REDUCTION(integer_redux_and, -1, total & value)
REDUCTION(integer_redux_or, 0, total | value)
REDUCTION(integer_redux_xor, 0, total ^ value)
REDUCTION(integer_vote_all, 1, total & value)
REDUCTION(integer_vote_any, 0, total | value)
REDUCTION(integer_vote_ballot, 0, total | (value & 1) << other)
