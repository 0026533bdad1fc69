// Enough of CUDA to run simple kernels on a CPU: one block after another, its threads as coroutines.
#include <ucontext.h>

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <utility>
#include <vector>
using std::abs;
using std::max;
using std::min;

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(threads)
#define __shared__ static
#define __popcll __builtin_popcountll
#define __ffsll __builtin_ffsll

static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, threads[1024];
static char stacks[1024][32768];
static bool finished[1024], voted, vote;
static std::function<void()> body;

static bool __syncthreads_or(bool mine) {
    vote |= mine;
    swapcontext(&threads[threadIdx.x], &scheduler);
    return voted;
}
static void __syncthreads() { __syncthreads_or(false); }
static void __threadfence() {}
static unsigned atomicAdd(unsigned* at, unsigned more) { return std::exchange(*at, *at + more); }
static unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return ((unsigned long long)high << 32 | low) << shift % 32 >> 32;
}

static void run_block(unsigned count) {
    for (unsigned n = 0; n < count; ++n) {
        getcontext(&threads[n]);
        threads[n].uc_stack = {stacks[n], 0, sizeof stacks[n]};
        threads[n].uc_link = &scheduler;
        makecontext(&threads[n], [] { body(), finished[threadIdx.x] = true; }, 0);
        finished[n] = false;
    }
    while (std::count(finished, finished + count, false)) {
        voted = std::exchange(vote, false);
        for (threadIdx.x = 0; threadIdx.x < count; ++threadIdx.x)
            if (!finished[threadIdx.x]) swapcontext(&scheduler, &threads[threadIdx.x]);
    }
}

template <class... Types, size_t... N>
void call(void (*kernel)(Types...), void** arguments, std::index_sequence<N...>) {
    kernel(*static_cast<Types*>(arguments[N])...);
}

template <class... Types>
void run(void (*kernel)(Types...), unsigned blocks, unsigned count, void** arguments) {
    body = [=] { call(kernel, arguments, std::index_sequence_for<Types...>()); };
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) run_block(count);
}
