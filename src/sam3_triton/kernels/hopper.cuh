// Hopper's own instructions: bulk copies, barriers in shared memory, and products by four warps.
//
// Defined by the caller: STAGES, and perhaps BF16.

using u32 = unsigned;
using u64 = unsigned long long;
struct alignas(64) TensorMap { u64 opaque[16]; };

#if BF16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

// As in early.py.
__device__ void await_inputs() {
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}

// A place in a ring of stages.
struct Ring {
    u32 stage, lap;
    __device__ Ring(u32 steps) : stage(steps % STAGES), lap(steps / STAGES % 2) {}
    __device__ void advance() {
        if (++stage == STAGES) stage = 0, lap ^= 1;
    }
};

__device__ void make_barrier(u32 barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
        :: "r"(barrier), "r"(arrivals) : "memory");
}

__device__ void expect_bytes(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
        :: "r"(barrier), "r"(bytes) : "memory");
}

__device__ void wait_for(u32 barrier, u32 lap) {
    u32 done;
    do {
        asm volatile(
            "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
            : "=r"(done) : "r"(barrier), "r"(lap) : "memory");
    } while (!done);
}

// In a pair of blocks. Lanes 0 and 1 tell one block each.
__device__ void release(u32 barrier, u32 lane) {
    asm volatile(
        "{.reg .pred p; .reg .b32 there; setp.lt.u32 p, %1, 2;"
        "@p mapa.shared::cluster.u32 there, %0, %1;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [there];}" :: "r"(barrier), "r"(lane) : "memory");
}

__device__ void meet_neighbour() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Into the same place in both blocks of a pair.
__device__ void load_for_both(u32 place, const TensorMap& map, int column, int row, u32 barrier) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
        :: "r"(place), "l"(&map), "r"(column), "r"(row), "r"(barrier), "h"((unsigned short)3)
        : "memory");
}

// A matrix in shared memory, swizzled by its rows' 64 or 128 bytes, with so many bytes from one
// eight rows to the next. An address's high bits name its block. Descriptors count in 16 bytes.
template <u32 ROW_BYTES = 128, u64 EIGHT_ROWS = 8 * ROW_BYTES>
__device__ u64 describe(u32 address) {
    return (address & 0x3FFFF) >> 4 | 1ull << 16 | EIGHT_ROWS / 16 << 32 | 128ull / ROW_BYTES << 62;
}

__device__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Ends a group of products, and waits until at most `PENDING` groups are running.
template <int PENDING>
__device__ void end_products() {
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;"
        :: "n"(PENDING) : "memory");
}

__device__ void await_products() { asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory"); }

// Of every 16 x 8 sums, a thread has two neighbours in one row and the two that lie 8 rows lower.
#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define FIRST_16 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15"
#define FIRST_32 FIRST_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define FIRST_64 FIRST_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
    ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// Keeps the compiler from moving a use of the sums across the start or the end of the products.
template <int SLABS, int COUNT>
__device__ void pin(float (&slabs)[SLABS][COUNT]) {
#pragma unroll
    for (auto& sums : slabs) {
#pragma unroll
        for (int at = 0; at < COUNT; at += 16) asm volatile("" : SUMS_16(at) :: "memory");
    }
}

__device__ float exp2_of(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ u32 narrowed(float first, float second) {
    u32 both;
    asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(second), "f"(first));
    return both;
}

__device__ float2 widened(u32 both) {
    float2 two;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(two.x), "=f"(two.y) : "r"(both));
    return two;
}
