// Runs the programs one by one, and a program's warps in turn from one barrier to the next.

#include <stdlib.h>

#include "machine.h"

static const Lanes ALL = ~(Lanes)0;
enum { GARBAGE = 0xAB, EXITED = -1 };

void fail(Warp *warp, const Instruction *instruction, int lane, const char *fault) {
    Launch *launch = warp->launch;
    if (launch->fault) return;
    launch->fault = fault;
    launch->position = instruction - launch->code;
    launch->thread = warp->number * LANES + lane;
}

static Lanes guarded(const Warp *warp, const Instruction *instruction) {
    Lanes lanes = 0;
    for (int lane = 0; lane < LANES; lane++) lanes |= (warp->registers[instruction->guard][lane] & 1) << lane;
    return instruction->is_guard_negated ? ~lanes : lanes;
}

static void move(Warp *warp, Lanes active, int position) { EACH_LANE warp->positions[lane] = position; }

static Lanes lanes_at(const Warp *warp, int position) {
    Lanes lanes = 0;
    for (int lane = 0; lane < LANES; lane++) lanes |= (Lanes)(warp->positions[lane] == position) << lane;
    return lanes;
}

// Lanes that have parted meet again because the hindmost go first, and all wait at instructions of the whole warp.
static int next_position(const Warp *warp) {
    if (lanes_at(warp, warp->positions[0]) == ALL) return warp->positions[0];
    int earliest = EXITED, waiting = EXITED;
    for (int lane = 0; lane < LANES; lane++) {
        int position = warp->positions[lane];
        if (position == EXITED) continue;
        int flow = warp->launch->code[position].flow;
        if (flow == WHOLE_WARP || flow == BARRIER) waiting = position;
        else if (earliest == EXITED || position < earliest) earliest = position;
    }
    return earliest == EXITED ? waiting : earliest;
}

// Returns the position of the barrier that the warp has passed, or EXITED.
static int run_to_barrier(Warp *warp) {
    const Launch *launch = warp->launch;
    int position;
    while (!launch->fault && (position = next_position(warp)) != EXITED) {
        Lanes present = lanes_at(warp, position);
        const Instruction *instruction = launch->code + position;
        while (present == ALL && instruction->flow <= WHOLE_WARP && !launch->fault) {
            if (instruction->handler)
                instruction->handler(warp, instruction, instruction->guard ? guarded(warp, instruction) : ALL);
            instruction = launch->code + ++position;
        }
        Lanes active = instruction->guard ? present & guarded(warp, instruction) : present;
        move(warp, present, position + 1);
        if (instruction->flow == PLAIN) instruction->handler(warp, instruction, active);
        else if (instruction->flow == BRANCH) move(warp, active, instruction->target);
        else if (instruction->flow == EXIT) move(warp, active, EXITED);
        else if (present != ALL) fail(warp, instruction, __builtin_ctz(~present), "a barrier that lanes miss");
        else if (instruction->flow == BARRIER) return position;
    }
    return EXITED;
}

static void run_program(Launch *launch, Warp *warps) {
    int barrier;
    do {
        barrier = run_to_barrier(warps);
        for (int number = 1; number < launch->warps; number++) {
            int other = run_to_barrier(warps + number);
            int missed = barrier == EXITED ? other : barrier;
            if (other != barrier) fail(warps + number, launch->code + missed, 0, "a barrier that warps miss");
        }
    } while (barrier != EXITED && !launch->fault);
}

static void set(Warp *warp, int number, Word value) {
    for (int lane = 0; lane < LANES; lane++) warp->registers[number][lane] = value;
}

static void set_all(Warp *warp, Pairs values) {
    for (int pair = 0; pair < values.count; pair++) set(warp, values.words[pair][0], values.words[pair][1]);
}

static void *garbage(size_t bytes) { return memset(malloc(bytes + 1), GARBAGE, bytes); }

static Warp new_warp(Launch *launch, char *shared, int number) {
    Warp warp = {.launch = launch, .shared = shared, .number = number};
    warp.registers = garbage(sizeof(Word[LANES]) * launch->registers);
    warp.local = garbage(LANES * launch->local_bytes);
    set_all(&warp, launch->constants);
    set_all(&warp, launch->parameters);
    for (int dim = 0; dim < 3; dim++) set(&warp, PROGRAM_COUNT + dim, launch->grid[dim]);
    for (int lane = 0; lane < LANES; lane++) {
        warp.registers[THREAD_ID][lane] = number * LANES + lane;
        warp.registers[LANE_ID][lane] = lane;
    }
    return warp;
}

void run(Launch *launch) {
    const int *grid = launch->grid;
    char *shared = garbage(launch->shared_bytes);
    Warp warps[launch->warps];
    for (int number = 0; number < launch->warps; number++) warps[number] = new_warp(launch, shared, number);
    for (int64_t program = 0; program < (int64_t)grid[0] * grid[1] * grid[2] && !launch->fault; program++) {
        launch->program = program;
        memset(shared, GARBAGE, launch->shared_bytes);
        for (Warp *warp = warps; warp < warps + launch->warps; warp++) {
            set(warp, PROGRAM_ID, program % grid[0]);
            set(warp, PROGRAM_ID + 1, program / grid[0] % grid[1]);
            set(warp, PROGRAM_ID + 2, program / grid[0] / grid[1]);
            move(warp, ALL, 0);
        }
        run_program(launch, warps);
    }
    for (int number = 0; number < launch->warps; number++) {
        free(warps[number].registers);
        free(warps[number].local);
    }
    free(shared);
}
