// Loads and stores. Their operands are a base, an offset, and then the values.

#include "machine.h"

typedef enum { GLOBAL, SHARED, LOCAL, GENERIC } Space;

// A generic address is a global one, or has this bit and lies in the thread's local memory.
static const Word LOCAL_WINDOW = (Word)1 << 62;

HANDLER(integer_cvta_global) { EACH_LANE OPERAND(0) = OPERAND(1); }
HANDLER(integer_cvta_to_global) { EACH_LANE OPERAND(0) = OPERAND(1); }
HANDLER(integer_cvta_local) { EACH_LANE OPERAND(0) = OPERAND(1) + LOCAL_WINDOW; }
HANDLER(integer_cvta_to_local) { EACH_LANE OPERAND(0) = OPERAND(1) - LOCAL_WINDOW; }

// Returns where an access lies on the host, or NULL after a fault.
static inline char *located(Warp *warp, const Instruction *place, int lane, Space space, int bytes) {
    const Launch *launch = warp->launch;
    Word address = warp->registers[place->operands[0]][lane] + warp->registers[place->operands[1]][lane];
    if (address & (bytes - 1)) {
        fail(warp, place, lane, "a misaligned access");
        return NULL;
    }
    if (space == GENERIC) space = address >> 32 == LOCAL_WINDOW >> 32 ? LOCAL : GLOBAL;
    if (space == GLOBAL) {
        for (int region = 0; region < launch->regions.count; region++) {
            const Word *range = launch->regions.words[region];
            if (range[0] <= address && address < range[1] && bytes <= range[1] - address) return (char *)address;
        }
    } else {
        Word offset = (uint32_t)address;
        if (space == SHARED && offset + bytes <= launch->shared_bytes) return warp->shared + offset;
        if (space == LOCAL && offset + bytes <= launch->local_bytes)
            return warp->local + lane * launch->local_bytes + offset;
    }
    fail(warp, place, lane, "an access out of bounds");
    return NULL;
}

// The host is little-endian, as the GPU is. Constant sizes spare a call for each value.
static inline void copy(void *target, const void *source, int bytes) {
    if (bytes == 8) memcpy(target, source, 8);
    else if (bytes == 4) memcpy(target, source, 4);
    else if (bytes == 2) memcpy(target, source, 2);
    else memcpy(target, source, 1);
}

#define ACCESS(name, space, is_store)                                                                                 \
    HANDLER(name) {                                                                                                   \
        int bytes = instruction.source.bits / 8, values = instruction.count - 2;                                      \
        EACH_LANE {                                                                                                   \
            char *memory = located(warp, place, lane, space, bytes * values);                                         \
            for (int value = 0; memory && value < values; value++) {                                                  \
                Word *word = &OPERAND(2 + value);                                                                     \
                if (is_store) copy(memory + value * bytes, word, bytes);                                              \
                else {                                                                                                \
                    Word loaded = 0;                                                                                  \
                    copy(&loaded, memory + value * bytes, bytes);                                                     \
                    *word = extended(loaded, instruction.source);                                                     \
                }                                                                                                     \
            }                                                                                                         \
        }                                                                                                             \
    }

ACCESS(integer_ld, GENERIC, 0)
ACCESS(integer_st, GENERIC, 1)
ACCESS(integer_ld_global, GLOBAL, 0)
ACCESS(integer_st_global, GLOBAL, 1)
ACCESS(integer_ld_shared, SHARED, 0)
ACCESS(integer_st_shared, SHARED, 1)
ACCESS(integer_ld_local, LOCAL, 0)
ACCESS(integer_st_local, LOCAL, 1)

// Each of up to four matrices has 8 x 8 halves. Eight lanes name its rows, and each lane holds two of its values.
static void move_matrices(Warp *warp, const Instruction *place, int is_store, int is_transposed) {
    int matrices = place->count - 2;
    uint16_t *rows[LANES];
    for (int lane = 0; lane < 8 * matrices; lane++)
        if (!(rows[lane] = (uint16_t *)located(warp, place, lane, SHARED, 16))) return;
    for (int matrix = 0; matrix < matrices; matrix++)
        for (int lane = 0; lane < LANES; lane++)
            for (int half = 0; half < 2; half++) {
                int row = lane / 4, column = lane % 4 * 2 + half;
                uint16_t *cell = is_transposed ? rows[8 * matrix + column] + row : rows[8 * matrix + row] + column;
                char *value = (char *)&warp->registers[place->operands[2 + matrix]][lane] + 2 * half;
                memcpy(is_store ? (char *)cell : value, is_store ? value : (char *)cell, 2);
            }
}

HANDLER(integer_ldmatrix_shared) { move_matrices(warp, place, 0, 0); }
HANDLER(integer_stmatrix_shared) { move_matrices(warp, place, 1, 0); }
HANDLER(integer_ldmatrix_trans_shared) { move_matrices(warp, place, 0, 1); }
HANDLER(integer_stmatrix_trans_shared) { move_matrices(warp, place, 1, 1); }
