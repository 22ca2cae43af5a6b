/* Runs a kernel: each CUDA thread on a fiber that yields at shuffles and barriers. A fiber whose
 * thread has ended goes straight on to the next, so threads that never meet cost no switch. Blocks
 * run last to first, because nothing may depend on their order. */
#include "tests/emulator/device_code.h"
#include "tests/emulator/machine.h"

#include <sanitizer/common_interface_defs.h>
#include <sys/mman.h>

uint3 threadIdx, blockIdx, blockDim, gridDim;

/* swapcontext() makes a system call each time, and is twenty times slower. */
extern "C" void emulator_switch_stack(void **save, void *resume);
asm(R"(
    .pushsection .text
    .hidden emulator_switch_stack
    .globl emulator_switch_stack
emulator_switch_stack:
    .irp saved, rbp, rbx, r12, r13, r14, r15
    pushq %\saved
    .endr
    movq %rsp, (%rdi)
    movq %rsi, %rsp
    .irp saved, r15, r14, r13, r12, rbx, rbp
    popq %\saved
    .endr
    ret
    .popsection
)");

namespace emulator {
namespace {

constexpr size_t STACK_BYTES = 256 << 10;
constexpr unsigned WARP = 32;

struct Fiber {
    void *resume;
    const void *stack;
    size_t stack_bytes;
};

struct Thread {
    Fiber *fiber;
    Exchange exchange; /* this and the rest: while it waits for its warp */
    unsigned mask;
    unsigned source;
    uint64_t offered;
    uint64_t received;
};

/* Plain arrays: under TSan this file is not instrumented, so no code may be shared with others. */
Fiber scheduler, fibers[MAX_BLOCK_THREADS], *idle[MAX_BLOCK_THREADS], *running;
unsigned fiber_count, idle_count;
Thread threads[MAX_BLOCK_THREADS];
unsigned ready[MAX_BLOCK_THREADS], ready_count;
unsigned at_barrier[MAX_BLOCK_THREADS], barrier_count;
unsigned lanes_waiting[MAX_BLOCK_THREADS / WARP];
unsigned started, ended;
const std::function<void()> *body;

void arrive([[maybe_unused]] void *fake_stack) {
#ifdef __SANITIZE_ADDRESS__
    bool on_fiber = running != &scheduler;
    __sanitizer_finish_switch_fiber(fake_stack, on_fiber ? &scheduler.stack : nullptr,
                                    on_fiber ? &scheduler.stack_bytes : nullptr);
#endif
}

void switch_to(Fiber *next) {
    Fiber *self = running;
    void *fake_stack = nullptr;
    running = next;
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(&fake_stack, next->stack, next->stack_bytes);
#endif
    emulator_switch_stack(&self->resume, next->resume);
    arrive(fake_stack);
}

void fiber_main() {
    arrive(nullptr);
    for (;;) {
        while (started < blockDim.x && !ready_count) {
            threadIdx.x = started++;
            threads[threadIdx.x].fiber = running;
            (*body)();
            ended++;
        }
        idle[idle_count++] = running;
        switch_to(&scheduler);
    }
}

Fiber *idle_fiber() {
    if (idle_count)
        return idle[--idle_count];
    char *stack = (char *)mmap(nullptr, STACK_BYTES, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_STACK, -1, 0);
    if (stack == MAP_FAILED || mprotect(stack, 4096, PROT_NONE) != 0)
        violation("no memory for a fiber's stack");
    /* Staggered, or the tops of all stacks would compete for the same few cache sets. */
    void **top = (void **)(stack + STACK_BYTES - fiber_count % WARP * 704);
    top[-2] = (void *)fiber_main; /* above it a null return address, below it six registers */
    fibers[fiber_count] = {top - 8, stack, STACK_BYTES};
    return &fibers[fiber_count++];
}

void run_block() {
    started = ended = 0;
    running = &scheduler;
    while (ended < blockDim.x) {
        if (ready_count) {
            threadIdx.x = ready[--ready_count];
            switch_to(threads[threadIdx.x].fiber);
        } else if (started < blockDim.x) {
            switch_to(idle_fiber());
        } else {
            violation("threads wait at a shuffle or a barrier for one that never comes");
        }
    }
}

void complete_exchange(unsigned first, Exchange exchange, unsigned mask) {
    Thread *lanes = threads + first;
    uint64_t largest = 0;
    for (unsigned rest = mask; rest; rest &= rest - 1) {
        const Thread &lane = lanes[__builtin_ctz(rest)];
        if (lane.mask != mask || lane.exchange != exchange)
            violation("the lanes of a warp meet with different masks or operations");
        largest = lane.offered > largest ? lane.offered : largest;
    }
    for (unsigned rest = mask; rest; rest &= rest - 1) {
        unsigned lane = __builtin_ctz(rest);
        lanes[lane].received =
            exchange == Exchange::shuffle ? lanes[lanes[lane].source].offered : largest;
        if (first + lane != threadIdx.x)
            ready[ready_count++] = first + lane;
    }
}

} // namespace

uint64_t meet_warp(Exchange exchange, unsigned mask, uint64_t value, unsigned source) {
    unsigned lane = threadIdx.x % WARP;
    if (!(mask >> lane & 1) || (exchange == Exchange::shuffle && !(mask >> source & 1)))
        violation("a lane takes part in an exchange, or is read by one, but is not in its mask");
    Thread &self = threads[threadIdx.x];
    self = {self.fiber, exchange, mask, source, value, 0};
    unsigned &waiting = lanes_waiting[threadIdx.x / WARP];
    waiting |= 1u << lane;
    if ((waiting & mask) == mask) {
        waiting &= ~mask;
        complete_exchange(threadIdx.x - lane, exchange, mask);
    } else {
        switch_to(&scheduler);
    }
    return self.received;
}

void meet_block() {
    if (barrier_count + 1 < blockDim.x) {
        at_barrier[barrier_count++] = threadIdx.x;
        switch_to(&scheduler);
        return;
    }
    while (barrier_count)
        ready[ready_count++] = at_barrier[--barrier_count];
}

void run_grid(unsigned blocks, unsigned block_threads, const std::function<void()> &kernel) {
    body = &kernel;
    gridDim = {blocks, 1, 1};
    blockDim = {block_threads, 1, 1};
    for (unsigned block = blocks; block-- > 0;) {
        blockIdx.x = block;
        run_block();
    }
}

} // namespace emulator
