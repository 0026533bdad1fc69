// x @ weight.T + bias, then an activation or the rotary embedding, in FP16 on Hopper.
//
// One warp loads. Two groups of four warps take turns on the tensor cores, a tile each, so that
// one group's GELU and stores run during the other's products. Two neighbouring blocks work on the
// same rows and load half of them each for both, or the L2 cache could not keep up.
//
// With MOMENTS, x is a stream whose layer norm residual.cu has begun, and this finishes it.
//
// Defined by the caller: TALL, WIDE, STEP, STAGES, COLUMNS, DEPTH, GELU, RELU, TURNED, TOKENS and
// MOMENTS.

#include "hopper.cuh"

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

struct Tile {
    int top, left;
    __device__ Tile(int pair)
        : top(pair / PAIRS_ACROSS * TALL), left((pair % PAIRS_ACROSS * 2 + blockIdx.x % 2) * WIDE) {}
};

__device__ void multiply(float (&sums)[64], u64 x, u64 weight) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n128k16.f32.f16.f16 {" FIRST_64 "}, %64, %65, 1, 1, 1, 0, 0;"
        : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48) : "l"(x), "l"(weight));
}

// GELU is as in matmul.py. The polynomial keeps falling beyond the range of its fit.
__device__ float activate(float x) {
    float t = fabsf(x), positive;
    float power = (-0.00047885428f * t + 0.00712695106f) * t - 0.0519446527f;
    power = ((power * t - 0.459848641f) * t - 1.15086374f) * t - 1.00002448f;
    asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(positive) : "f"(x));
    return GELU ? positive - t * exp2_of(power) : RELU ? positive : x;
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
            expect_bytes(filled, STAGE_BYTES);
            u32 place = shared.x(ring.stage) + half * X_BYTES / 2;
            load_for_both(place, x, start, tile.top + half * TALL / 2, filled);
            asm volatile(
                "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                " [%0], [%1, {%2, %3}], [%4];"
                :: "r"(shared.weight(ring.stage)), "l"(&weight), "r"(start), "r"(tile.left),
                   "r"(filled) : "memory");
        }
    }
}

__device__ void start_from_bias(float (&sums)[SLABS][64], const u32* bias, int left, u32 lane) {
#pragma unroll
    for (int group = 0; group < WIDE / 8; ++group) {
        int column = left + group * 8 + lane % 4 * 2;
        float2 two = widened(column < COLUMNS ? bias[column / 2] : 0);
#pragma unroll
        for (int at = 0; at < SLABS * 4; ++at) sums[at / 4][group * 4 + at % 4] = at % 2 ? two.y : two.x;
    }
}

struct Norm {
    const float2* moments;  // [rows, MOMENTS]: sums, and sums of squares
    const float4* columns;  // of each: what the gains give, then what the shifts and the bias give
    float eps;
};

// A row's mean and variance. Rows past the end get the last one's.
__device__ float2 spread(Norm norm, int row, int rows) {
    float sum = 0, squares = 0;
#pragma unroll
    for (int at = 0; at < MOMENTS; ++at) {
        float2 part = norm.moments[min(row, rows - 1) * MOMENTS + at];
        sum += part.x, squares += part.y;
    }
    float mean = sum / DEPTH, variance = squares / DEPTH - mean * mean;
    return {mean, (variance < 0 ? 0 : variance) + norm.eps};
}

// So that the sums need only be divided by their rows' deviations. Each of the four lanes that
// share some rows returns one slab's two divisors, inverted.
__device__ float2 start_from_norm(
    float (&sums)[SLABS][64], Norm norm, int top, int left, u32 lane, int rows
) {
    float2 upper = spread(norm, top + lane % 4 * 64 + lane / 4, rows);
    float2 lower = spread(norm, top + lane % 4 * 64 + lane / 4 + 8, rows);
    float2 inverse = {rsqrtf(upper.y), rsqrtf(lower.y)};
    float means[2 * SLABS], deviations[2 * SLABS];
#pragma unroll
    for (int at = 0; at < 2 * SLABS; ++at) {
        means[at] = __shfl_sync(~0u, at % 2 ? lower.x : upper.x, at / 2, 4);
        deviations[at] = __shfl_sync(~0u, at % 2 ? lower.y * inverse.y : upper.y * inverse.x, at / 2, 4);
    }
#pragma unroll
    for (int group = 0; group < WIDE / 8; ++group) {
        float4 two = __ldg(norm.columns + min(left + group * 8 + lane % 4 * 2, COLUMNS - 2) / 2);
#pragma unroll
        for (int at = 0; at < 2 * SLABS; ++at) {
            float* pair = sums[at / 2] + group * 4 + at % 2 * 2;
            pair[0] = deviations[at] * two.y - means[at] * two.x;
            pair[1] = deviations[at] * two.w - means[at] * two.z;
        }
    }
    return inverse;
}

// Returns the last stage, which is still being read.
__device__ u32 add_products(float (&sums)[SLABS][64], Shared shared, Ring ring, u32 lane) {
    u32 previous = 0;
#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, previous = ring.stage, ring.advance()) {
        u64 x = describe(shared.x(ring.stage)), weight = describe(shared.weight(ring.stage));
        wait_for(shared.filled(ring.stage), ring.lap);
        begin_products();
#pragma unroll
        for (int part = 0; part < STEP / 16; ++part) {
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab)
                multiply(sums[slab], x + slab * 512 + part * 2, weight + part * 2);
        }
        end_products<1>();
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
    float2 inverse, const float4 (&angles)[8], uint4* out, int rows
) {
    u32 narrow[16];
#pragma unroll
    for (int at = 0; at < 16; ++at) {
        float gain = !MOMENTS ? 1 : at % 2 ? inverse.y : inverse.x;
        float even = activate(sums[2 * at] * gain), odd = activate(sums[2 * at + 1] * gain);
        if (TURNED && left < TURNED) {
            float4 two = angles[at / 4 * 2 + at % 2];
            float c = at & 2 ? two.z : two.x, s = at & 2 ? two.w : two.y;
            float first = even * c - odd * s;
            odd = odd * c + even * s, even = first;
        }
        narrow[at] = narrowed(even, odd);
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
    const u32* bias, const float4* table, uint4* out, int rows,
    const float2* moments, const float4* columns, float eps
) {
    extern __shared__ __align__(1024) char memory[];
    Shared shared{(u32)__cvta_generic_to_shared(memory)};
    u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    int pairs = (rows + TALL - 1) / TALL * PAIRS_ACROSS, stride = gridDim.x / 2;
    if (threadIdx.x < STAGES) {
        make_barrier(shared.filled(threadIdx.x), 1);
        make_barrier(shared.emptied(threadIdx.x), 8);
    }
    meet_neighbour();
    await_inputs();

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
            float2 inverses = {};
            int first = tile.top + warp % 4 * 16;
            if (MOMENTS) inverses = start_from_norm(sums, {moments, columns, eps}, first, tile.left, lane, rows);
            else start_from_bias(sums, bias, tile.left, lane);
            pin(sums);
            if (turn) asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory");
            u32 last = add_products(sums, shared, Ring(turn * STEPS), lane);
            if (pair + stride < pairs) asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory");
            await_products(), pin(sums);
            release(shared.emptied(last), lane);
#pragma unroll
            for (int slab = 0; slab < SLABS; ++slab) {
                int top = first + slab * 64;
                float2 inverse = {
                    __shfl_sync(~0u, inverses.x, slab, 4), __shfl_sync(~0u, inverses.y, slab, 4)};
                float4 angles[8];
                if (TURNED && tile.left < TURNED) load_angles(angles, table, top, lane);
#pragma unroll
                for (int side = 0; side < 2; ++side) {
                    u32 left = tile.left + side * 64, outbox = shared.outbox(warp);
                    finish(sums[slab] + side * 32, top, left, outbox, lane, inverse, angles, out, rows);
                }
            }
        }
        meet_neighbour();  // which may still be releasing our stages
    }
}
