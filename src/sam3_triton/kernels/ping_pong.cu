// x @ weight.T + bias, then an activation or the rotary embedding, in FP16 on Hopper.
//
// One warp loads. Two groups of four warps take turns on the tensor cores, a tile each, so that
// one group's GELU and stores run during the other's products. Two neighbouring blocks work on the
// same rows and load half of them each for both, or the L2 cache could not keep up.
//
// Defined by the caller: TALL, WIDE, STEP, STAGES, COLUMNS, DEPTH, GELU, RELU, TURNED and TOKENS.

using u32 = unsigned;
using u64 = unsigned long long;
struct alignas(64) TensorMap { u64 opaque[16]; };

static_assert(WIDE == 128 && STEP == 64, "the shape in `multiply`, and rows of 128 bytes");
constexpr int SLABS = TALL / 64;  // one instruction takes 64 rows
constexpr int STEPS = (DEPTH + STEP - 1) / STEP;
constexpr int PAIRS_ACROSS = (COLUMNS + 2 * WIDE - 1) / (2 * WIDE);
constexpr u32 X_BYTES = TALL * 128, STAGE_BYTES = X_BYTES + WIDE * 128;
constexpr u32 OUTBOX_BYTES = 16 * 128;  // for each multiplying warp

struct Shared {
    u32 base;
    __device__ u32 x(u32 stage) const { return base + stage * STAGE_BYTES; }
    __device__ u32 weight(u32 stage) const { return x(stage) + X_BYTES; }
    __device__ u32 outbox(u32 warp) const { return x(STAGES) + warp * OUTBOX_BYTES; }
    __device__ u32 filled(u32 stage) const { return outbox(8) + stage * 8; }
    __device__ u32 emptied(u32 stage) const { return filled(STAGES + stage); }
};

// A place in the ring of stages.
struct Ring {
    u32 stage, lap;
    __device__ Ring(u32 steps) : stage(steps % STAGES), lap(steps / STAGES % 2) {}
    __device__ void advance() {
        if (++stage == STAGES) stage = 0, lap ^= 1;
    }
};

struct Tile {
    int top, left;
    __device__ Tile(int pair)
        : top(pair / PAIRS_ACROSS * TALL), left((pair % PAIRS_ACROSS * 2 + blockIdx.x % 2) * WIDE) {}
};

__device__ void wait_for(u32 barrier, u32 lap) {
    u32 done;
    do {
        asm volatile(
            "{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p;}"
            : "=r"(done) : "r"(barrier), "r"(lap) : "memory");
    } while (!done);
}

// Lanes 0 and 1 tell one block each.
__device__ void release(u32 barrier, u32 lane) {
    asm volatile(
        "{.reg .pred p; .reg .b32 there; setp.lt.u32 p, %1, 2;"
        "@p mapa.shared::cluster.u32 there, %0, %1;"
        "@p mbarrier.arrive.shared::cluster.b64 _, [there];}" :: "r"(barrier), "r"(lane) : "memory");
}

__device__ void meet_neighbour() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// A matrix in shared memory, swizzled by 128 bytes. An address's high bits name its block.
__device__ u64 describe(u32 address) {
    return (address & 0x3FFFF) >> 4 | 1ull << 16 | 64ull << 32 | 1ull << 62;
}

#define SUMS_4(at) "+f"(sums[at]), "+f"(sums[at + 1]), "+f"(sums[at + 2]), "+f"(sums[at + 3])
#define SUMS_16(at) SUMS_4(at), SUMS_4(at + 4), SUMS_4(at + 8), SUMS_4(at + 12)
#define SUMS SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)

__device__ void multiply(float (&sums)[64], u64 x, u64 weight) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {"
        "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23,"
        "%24,%25,%26,%27,%28,%29,%30,%31,%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,"
        "%46,%47,%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
        "}, %64, %65, 1, 1, 1, 0, 0;" : SUMS : "l"(x), "l"(weight));
}

// Keeps the compiler from moving a use of the sums across the start or the end of the products.
__device__ void pin(float (&slabs)[SLABS][64]) {
#pragma unroll
    for (auto& sums : slabs) asm volatile("" : SUMS :: "memory");
}

// GELU is as in matmul.py.
__device__ float activate(float x) {
    float t = fminf(fabsf(x), 6.0f), positive, tail;
    float power = (-0.00047885428f * t + 0.00712695106f) * t - 0.0519446527f;
    power = ((power * t - 0.459848641f) * t - 1.15086374f) * t - 1.00002448f;
    asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(positive) : "f"(x));
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(tail) : "f"(power));
    return GELU ? positive - t * tail : RELU ? positive : x;
}

__device__ void load_tiles(Shared shared, const TensorMap& x, const TensorMap& weight, int pairs) {
    Ring ring(0);
    u32 half = blockIdx.x % 2;
    for (int pair = blockIdx.x / 2; pair < pairs; pair += gridDim.x / 2) {
        Tile tile(pair);
#pragma unroll 1
        for (int start = 0; start < DEPTH; start += STEP, ring.advance()) {
            u32 filled = shared.filled(ring.stage);
            wait_for(shared.emptied(ring.stage), ring.lap ^ 1);
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                :: "r"(filled), "n"(STAGE_BYTES) : "memory");
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;"
                :: "r"(shared.x(ring.stage) + half * X_BYTES / 2), "l"(&x), "r"(start),
                   "r"(tile.top + half * TALL / 2), "r"(filled), "h"((unsigned short)3) : "memory");
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                " [%0], [%1, {%2, %3}], [%4];"
                :: "r"(shared.weight(ring.stage)), "l"(&weight), "r"(start), "r"(tile.left),
                   "r"(filled) : "memory");
        }
    }
}

// Of every 16 x 8 sums, a thread has two neighbours in one row and the two that lie 8 rows lower.
__device__ void start_from_bias(float (&sums)[SLABS][64], const u32* bias, int left, u32 lane) {
#pragma unroll
    for (int group = 0; group < WIDE / 8; ++group) {
        int column = left + group * 8 + lane % 4 * 2;
        float two[2];
        asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
            : "=f"(two[0]), "=f"(two[1]) : "r"(column < COLUMNS ? bias[column / 2] : 0));
#pragma unroll
        for (int at = 0; at < SLABS * 4; ++at) sums[at / 4][group * 4 + at % 4] = two[at % 2];
    }
}

// Returns the last stage, which is still being read.
__device__ u32 add_products(float (&sums)[SLABS][64], Shared shared, Ring ring, u32 lane) {
    u32 previous = 0;
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, previous = ring.stage, ring.advance()) {
        u64 x = describe(shared.x(ring.stage)), weight = describe(shared.weight(ring.stage));
        wait_for(shared.filled(ring.stage), ring.lap);
        asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
        for (int part = 0; part < STEP / 16; ++part) {
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab)  // descriptors count in 16 bytes
                multiply(sums[slab], x + slab * 512 + part * 2, weight + part * 2);
        }
        asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
        release(shared.emptied(previous), step ? lane : 2);
    }
    return previous;
}

// The cosines and sines of a thread's 16 pairs in 16 x 64 sums. `_arranged` lays them out.
__device__ void load_angles(float4 (&angles)[8], const float4* table, int top, u32 lane) {
#pragma unroll
    for (int at = 0; at < 8; ++at) {
        u32 token = (top + at % 2 * 8 + lane / 4) % TOKENS;
        angles[at] = __ldg(table + (at / 2 * TOKENS + token) * 4 + lane % 4);
    }
}

// One warp's 16 x 64 sums, from `top` and `left`.
__device__ void finish(
    const float* sums, int top, int left, u32 outbox, u32 lane,
    const float4 (&angles)[8], uint4* out, int rows
) {
    u32 narrow[16];
#pragma unroll
    for (int at = 0; at < 16; ++at) {
        float even = sums[2 * at], odd = sums[2 * at + 1];
        even = activate(even), odd = activate(odd);
        if (TURNED && left < TURNED) {
            float4 two = angles[at / 4 * 2 + at % 2];
            float c = at & 2 ? two.z : two.x, s = at & 2 ? two.w : two.y;
            float first = even * c - odd * s;
            odd = odd * c + even * s, even = first;
        }
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(narrow[at]) : "f"(odd), "f"(even));
    }
    // Through shared memory, so that whole lines are written. This is faster than a bulk store.
    __syncwarp();
#pragma unroll
    for (int at = 0; at < 16; at += 4) {
        u32 place = outbox + lane % 16 * 128 + ((at / 2 + lane / 16) ^ lane % 8) * 16;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
            :: "r"(place), "r"(narrow[at]), "r"(narrow[at + 1]), "r"(narrow[at + 2]),
               "r"(narrow[at + 3]) : "memory");
    }
    __syncwarp();
#pragma unroll
    for (int at = 0; at < 4; ++at) {
        u32 row = at * 4 + lane / 8, column = left + lane % 8 * 8;
        uint4 eight;
        asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
            : "=r"(eight.x), "=r"(eight.y), "=r"(eight.z), "=r"(eight.w)
            : "r"(outbox + row * 128 + (lane % 8 ^ row % 8) * 16) : "memory");
        if (top + row < rows && column < COLUMNS) out[(top + row) * (COLUMNS / 8) + column / 8] = eight;
    }
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1) ping_pong(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
    const u32* bias, const float4* table, uint4* out, int rows
) {
    extern __shared__ __align__(1024) char memory[];
    Shared shared{(u32)__cvta_generic_to_shared(memory)};
    u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    int pairs = (rows + TALL - 1) / TALL * PAIRS_ACROSS, stride = gridDim.x / 2;
    if (threadIdx.x < STAGES) {
        asm volatile(
            "mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%1], 8;"
            "fence.mbarrier_init.release.cluster;"
            :: "r"(shared.filled(threadIdx.x)), "r"(shared.emptied(threadIdx.x)) : "memory");
    }
    meet_neighbour();

    if (warp >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == 256) load_tiles(shared, x, weight, pairs);
        __syncwarp();
        meet_neighbour();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        u32 group = warp / 4, turn = group;
        for (int pair = blockIdx.x / 2 + group * stride; pair < pairs; pair += 2 * stride, turn += 2) {
            Tile tile(pair);
            float sums[SLABS][64];
            start_from_bias(sums, bias, tile.left, lane);
            pin(sums);
            if (turn) asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory");
            u32 last = add_products(sums, shared, Ring(turn * STEPS), lane);
            if (pair + stride < pairs) asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory");
            asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
            pin(sums);
            release(shared.emptied(last), lane);
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab) {
                int top = tile.top + slab * 64 + warp % 4 * 16;
                float4 angles[8];
                if (TURNED && tile.left < TURNED) load_angles(angles, table, top, lane);
#pragma unroll
                for (int side = 0; side < 2; ++side) {
                    int left = tile.left + side * 64;
                    finish(sums[slab] + side * 32, top, left, shared.outbox(warp), lane, angles, out, rows);
                }
            }
        }
        meet_neighbour();  // which may still be releasing our stages
    }
}
