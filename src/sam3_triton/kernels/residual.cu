// stream += x @ weight.T + bias, and the first half of the layer norm after it, on Hopper.
//
// The stream is FP32. It also leaves as FP16, times the norm's gains, and each tile leaves its
// tokens' sums and sums of squares, with which ping_pong.cu finishes the norm.
//
// The product is transposed, since tiles of 160 tokens by 256 features fill 132 multiprocessors
// exactly once at 1008 px. Two neighbouring blocks load half of their tokens each, for both.
//
// Defined by the caller: TALL, WIDE, STEP, STAGES, COLUMNS and DEPTH.

#include "hopper.cuh"

static_assert(TALL == 160 && WIDE == 256 && STEP == 64, "the shape in `multiply`, and rows of 128 bytes");
constexpr int STEPS = DEPTH / STEP, ACROSS = COLUMNS / WIDE;
constexpr int OWN = TALL / 4;  // tokens, of each of which a thread has four neighbouring features
constexpr int ROUNDS = 8, AT_ONCE = OWN / ROUNDS;  // the stream arrives in rounds, during the products
constexpr u32 X_BYTES = TALL * 128, STAGE_BYTES = X_BYTES + WIDE * 128;

using Sums = float[2][TALL / 2];

struct Shared {
    u32 base;
    __device__ u32 x(u32 stage) const { return base + stage * STAGE_BYTES; }
    __device__ u32 weight(u32 stage) const { return x(stage) + X_BYTES; }
    __device__ u32 filled(u32 stage) const { return x(STAGES) + stage * 8; }
    __device__ u32 emptied(u32 stage) const { return filled(STAGES + stage); }
};

__device__ void multiply(float (&sums)[80], u64 weight, u64 x) {
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n160k16.f32.f16.f16 {" FIRST_64
        ",%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79}, %80, %81, 1, 1, 1, 0, 0;"
        : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48), SUMS_16(64) : "l"(weight), "l"(x));
}

// The weight's map deals each 32 rows out into four eights, so that a thread's features are neighbours.
__device__ float& sum_of(Sums& sums, int token, int feature) {
    return sums[feature % 2][token / 2 * 4 + feature / 2 * 2 + token % 2];
}

// Spelled out, or the compiler would make a second copy of all the sums.
__device__ void add(float& sum, float more) { asm volatile("add.f32 %0, %0, %1;" : "+f"(sum) : "f"(more)); }

__device__ void load_tiles(Shared shared, const TensorMap& x, const TensorMap& weight, int top, int left) {
    Ring ring(0);
    u32 half = blockIdx.x % 2;
#pragma unroll 1
    for (int start = 0; start < DEPTH; start += STEP, ring.advance()) {
        u32 filled = shared.filled(ring.stage);
        wait_for(shared.emptied(ring.stage), ring.lap ^ 1);
        expect_bytes(filled, STAGE_BYTES);
        load_for_both(shared.x(ring.stage) + half * X_BYTES / 2, x, start, top + half * TALL / 2, filled);
        asm volatile(
            "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [%0], [%1, {%2, %3, %3, %4}], [%5];"
            :: "r"(shared.weight(ring.stage)), "l"(&weight), "r"(start), "r"(0), "r"(left / 32),
               "r"(filled) : "memory");
    }
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1) residual(
    const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
    const uint2* bias, const float4* gains, float4* stream, uint2* scaled, float2* moments, int rows
) {
    extern __shared__ __align__(1024) char memory[];
    Shared shared{(u32)__cvta_generic_to_shared(memory)};
    u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    int top = blockIdx.x / ACROSS * TALL, left = blockIdx.x % ACROSS * WIDE;
    if (threadIdx.x < STAGES) {
        make_barrier(shared.filled(threadIdx.x), 1);
        make_barrier(shared.emptied(threadIdx.x), 16);
    }
    meet_neighbour();
    await_inputs();

    if (warp >= 8) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        if (threadIdx.x == 256) load_tiles(shared, x, weight, top, left);
        __syncwarp();
        meet_neighbour();
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 240;");
        int four = left / 4 + threadIdx.x / 4, first = top + lane % 4 * 2;
        auto further = [](int token) { return token / 2 * 8 + token % 2; };
        stream += (u64)first * (COLUMNS / 4) + four, scaled += (u64)first * (COLUMNS / 4) + four;
        Sums sums;
        float2 low = widened(bias[four].x), high = widened(bias[four].y);
#pragma unroll
        for (int token = 0; token < OWN; ++token) {
            sum_of(sums, token, 0) = low.x, sum_of(sums, token, 1) = low.y;
            sum_of(sums, token, 2) = high.x, sum_of(sums, token, 3) = high.y;
        }

        Ring ring(0);
        u32 previous = 0;
#pragma unroll
        for (int round = 0; round < ROUNDS; ++round) {
            float4 old[AT_ONCE] = {};
#pragma unroll
            for (int at = 0; at < AT_ONCE; ++at) {
                int down = further(round * AT_ONCE + at);
                if (first + down < rows) old[at] = __ldcg(stream + down * (COLUMNS / 4));
            }
            pin(sums);
#pragma unroll 1
            for (int step = round * STEPS / ROUNDS; step < (round + 1) * STEPS / ROUNDS; ++step) {
                u64 tokens = describe(shared.x(ring.stage));
                u64 features = describe<128, 2048>(shared.weight(ring.stage) + warp / 4 * 128 * 128);
                wait_for(shared.filled(ring.stage), ring.lap);
                begin_products();
#pragma unroll
                for (int part = 0; part < STEP / 16; ++part) {
                    multiply(sums[0], features + part * 2, tokens + part * 2);
                    multiply(sums[1], features + 64 + part * 2, tokens + part * 2);
                }
                end_products<1>();
                release(shared.emptied(previous), step ? lane : 2);
                previous = ring.stage, ring.advance();
            }
            await_products(), pin(sums);
#pragma unroll
            for (int at = 0, token = round * AT_ONCE; at < AT_ONCE; ++at, ++token) {
                add(sum_of(sums, token, 0), old[at].x), add(sum_of(sums, token, 1), old[at].y);
                add(sum_of(sums, token, 2), old[at].z), add(sum_of(sums, token, 3), old[at].w);
            }
        }

        // Once every warp has done with the stages, the threads' moments are gathered there.
        float4 gain = gains[four];
        auto gathered = reinterpret_cast<float2 (*)[TALL + 8]>(memory);
        asm volatile("bar.sync 1, 256;" ::: "memory");
#pragma unroll
        for (int token = 0; token < OWN; ++token) {
            float a = sum_of(sums, token, 0), b = sum_of(sums, token, 1);
            float c = sum_of(sums, token, 2), d = sum_of(sums, token, 3);
            int down = further(token);
            gathered[threadIdx.x / 4][lane % 4 * 2 + down] = {a + b + c + d, a * a + b * b + c * c + d * d};
            if (first + down < rows) {
                stream[down * (COLUMNS / 4)] = {a, b, c, d};
                scaled[down * (COLUMNS / 4)] = {
                    narrowed(a * gain.x, b * gain.y), narrowed(c * gain.z, d * gain.w)};
            }
        }
        asm volatile("bar.sync 1, 256;" ::: "memory");
        if (threadIdx.x < TALL && top + threadIdx.x < rows) {
            float2 total = {};
#pragma unroll 16
            for (int at = 0; at < WIDE / 4; ++at)
                total.x += gathered[at][threadIdx.x].x, total.y += gathered[at][threadIdx.x].y;
            moments[(top + threadIdx.x) * ACROSS + blockIdx.x % ACROSS] = total;
        }
        __syncwarp();
        meet_neighbour();  // which may still be releasing our stages
    }
}
