// Runs a grid on one thread of the host. Each CUDA thread is a fiber, which yields at an MMA, at a barrier and at its end.
// A warp runs on until the next barrier before the next warp starts, so a missing barrier gives wrong results.
#undef _FORTIFY_SOURCE  // its longjmp refuses to change stacks
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>

#include "primitives.cuh"

constexpr int WARP = 32;
constexpr int MOST_THREADS = 1024;
constexpr int STACK_BYTES = 64 << 10;

enum Wait { MMA, BARRIER, END };

struct Fiber {
    jmp_buf resume;
    Wait wait;
    float* sums;  // its arguments, while it waits at an MMA
    const u32* a;
    const u32* b;
};

struct Range { u64 start, bytes; };

uint2 threadIdx, blockIdx;
static Fiber fibers[MOST_THREADS];
static int fiber_count;
static jmp_buf host;
static const char* failure;
static void (*entry)(const void*);
static const void* argument;
static const Range* ranges;
static int range_count;
static u32 block_threads;

static float half_of(u32 pair, int high) { return __int_as_float(high ? pair & 0xFFFF0000 : pair << 16); }

static u32 rounded(float value) {
    const u32 bits = __builtin_bit_cast(u32, value);
    return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

u32 to_pair(float low, float high) { return rounded(low) | rounded(high) << 16; }

// In double, as a subnormal bfloat16 is a subnormal float, and a host multiplies those slowly.
u32 fma_pair(u32 a, u32 b, u32 c) {
    const double low = (double)half_of(a, 0) * half_of(b, 0) + half_of(c, 0);
    const double high = (double)half_of(a, 1) * half_of(b, 1) + half_of(c, 1);
    return to_pair(low, high);
}

float from_float16(u32 bits) {
    const int exponent = bits >> 10 & 31;
    const int fraction = bits & 1023;
    const float finite = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    const float magnitude = exponent < 31 ? finite : fraction ? NAN : INFINITY;
    return bits & 0x8000 ? -magnitude : magnitude;
}

u32 __byte_perm(u32 a, u32 b, u32 picks) {
    const u64 bytes = (u64)b << 32 | a;
    u32 result = 0;
    for (int n = 0; n < 4; n++) result |= (bytes >> 8 * (picks >> 4 * n & 7) & 255) << 8 * n;
    return result;
}

[[noreturn]] static void fail(const char* why) {
    failure = why;
    _longjmp(host, 1);
}

void check_access(const void* at, u64 bytes) {
    if ((u64)at % bytes) fail("misaligned address");
    for (int n = 0; n < range_count; n++)
        if ((u64)at >= ranges[n].start && (u64)at + bytes <= ranges[n].start + ranges[n].bytes) return;
    fail("address outside the launch's tensors");
}

// The fragments' layout is that of mma.m16n8k16 in the PTX manual.
static void multiply(const Fiber* lanes) {
    float a[16][16], b[16][8], product[16][8] = {};
    for (int lane = 0; lane < WARP; lane++)
        for (int high = 0; high < 2; high++) {
            const int k = lane % 4 * 2 + high;
            for (int n = 0; n < 4; n++) a[lane / 4 + n % 2 * 8][k + n / 2 * 8] = half_of(lanes[lane].a[n], high);
            for (int n = 0; n < 2; n++) b[k + n * 8][lane / 4] = half_of(lanes[lane].b[n], high);
        }
    for (int row = 0; row < 16; row++)
        for (int k = 0; k < 16; k++)
            for (int column = 0; column < 8; column++) product[row][column] += a[row][k] * b[k][column];
    for (int lane = 0; lane < WARP; lane++)
        for (int n = 0; n < 4; n++) lanes[lane].sums[n] += product[lane / 4 + n / 2 * 8][lane % 4 * 2 + n % 2];
}

static void yield(Wait wait) {
    const u32 own = threadIdx.x;
    fibers[own].wait = wait;
    if (own % WARP && fibers[own - 1].wait != wait) fail("the lanes of a warp diverge");
    if (wait != MMA && own && fibers[own - 1].wait != wait) fail("some threads miss a barrier");
    u32 next = own + 1;
    if (wait == MMA && next % WARP == 0) {
        next -= WARP;
        multiply(fibers + next);
    }
    if (_setjmp(fibers[own].resume)) return;
    if (next == block_threads && wait == END) _longjmp(host, 1);
    threadIdx.x = next % block_threads;
    _longjmp(fibers[threadIdx.x].resume, 1);
}

void __syncthreads() { yield(BARRIER); }

void warp_mma(float* sums, const u32* a, const u32* b) {
    Fiber& own = fibers[threadIdx.x];
    own.sums = sums;
    own.a = a;
    own.b = b;
    yield(MMA);
}

static void fiber_main() {
    if (!_setjmp(fibers[fiber_count].resume)) _longjmp(host, 1);
    for (;;) {
        entry(argument);
        yield(END);
    }
}

// Fibers are kept from launch to launch, since making one takes a system call.
static void add_fiber() {
    static char* stacks = (char*)malloc((u64)MOST_THREADS * STACK_BYTES);
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = stacks + (u64)fiber_count * STACK_BYTES;
    context.uc_stack.ss_size = STACK_BYTES;
    makecontext(&context, fiber_main, 0);
    if (!_setjmp(host)) setcontext(&context);
    fiber_count++;
}

static void run_block() {
    threadIdx.x = 0;
    if (!_setjmp(host)) _longjmp(fibers[0].resume, 1);
}

// Null, or why the kernel was aborted.
extern "C" const char* run_grid(
    void (*kernel)(const void*), const void* kernel_argument, u32 blocks, u32 threads, const Range* allowed, int count
) {
    if (!blocks || !threads || threads % WARP || threads > MOST_THREADS) return "invalid grid";
    entry = kernel;
    argument = kernel_argument;
    ranges = allowed;
    range_count = count;
    block_threads = threads;
    failure = nullptr;
    while (fiber_count < (int)threads) add_fiber();
    for (blockIdx.x = 0; blockIdx.x < blocks && !failure; blockIdx.x++) run_block();
    if (failure) fiber_count = 0;  // they were left in mid-kernel
    return failure;
}
