// The machine's state. `machine.py` mirrors the structures that it fills in.
//
// A handler runs one instruction for the active lanes of a warp. Its name is that of the instruction with its
// modifiers, after `integer_` or `float_` for the type of its operands: `mul.hi.s32` is `integer_mul_hi`.

#include <stdint.h>
#include <string.h>

enum { LANES = 32 };
enum { THREAD_ID, LANE_ID, CARRY, PROGRAM_ID, PROGRAM_COUNT = PROGRAM_ID + 3 };
enum { PLAIN, WHOLE_WARP, BARRIER, BRANCH, EXIT };

typedef uint64_t Word;
// One bit for each lane.
typedef uint32_t Lanes;
typedef struct Warp Warp;
typedef struct Instruction Instruction;

typedef struct {
    // 'u', 's', 'f', or 'B' for bfloat16.
    char kind;
    uint8_t bits;
} Type;

struct Instruction {
    void (*handler)(Warp *, const Instruction *, Lanes);
    Type result, source;
    // A guard of 0 is none.
    int flow, target, guard, is_guard_negated;
    int rounding, flushes, saturates, count;
    int operands[6];
};

typedef struct {
    const Word (*words)[2];
    int count;
} Pairs;

typedef struct {
    const Instruction *code;
    // Registers with their values, twice, and then the ranges of global memory.
    Pairs constants, parameters, regions;
    int grid[3];
    int warps, registers, shared_bytes, local_bytes;
    // The first fault, and where it happened.
    const char *fault;
    int position, program, thread;
} Launch;

struct Warp {
    Launch *launch;
    Word (*registers)[LANES];
    char *shared, *local;
    // Each lane's next instruction, while the warp is not running or its lanes have parted.
    int positions[LANES];
    int number;
};

void fail(Warp *warp, const Instruction *instruction, int lane, const char *fault);

// The instruction is copied, so that the compiler need not read it again after each store.
#define HANDLER(name)                                                                                                 \
    static inline void name##_body(Warp *, Word (*)[LANES], const Instruction *, const Instruction, Lanes);           \
    void name(Warp *warp, const Instruction *place, Lanes active) {                                                   \
        name##_body(warp, warp->registers, place, *place, active);                                                    \
    }                                                                                                                 \
    static inline void name##_body(Warp *warp, Word (*registers)[LANES], const Instruction *place,                    \
                                   const Instruction instruction, Lanes active)

#define EACH_LANE for (int lane = 0; lane < LANES; lane++) if (active >> lane & 1)
#define OPERAND_OF(number, lane) registers[instruction.operands[number]][lane]
#define OPERAND(number) OPERAND_OF(number, lane)

static inline Word ones(int bits) { return bits < 64 ? ((Word)1 << bits) - 1 : ~(Word)0; }

// A register's bits above the width of its type mean nothing, so each reader extends what it reads.
static inline Word extended(Word word, Type type) {
    Word sign = (Word)(type.kind == 's') << (type.bits - 1);
    return ((word & ones(type.bits)) ^ sign) - sign;
}
