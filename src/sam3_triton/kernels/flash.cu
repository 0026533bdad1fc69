// Attention without a bias, in half precision on Hopper.
//
// Each group of four warps has 64 queries. A block's groups share its keys and values, or the L2
// cache could not keep up, and drift apart, so that one's exponentials overlap another's products.
//
// Exponentials are the bottleneck, so little else is done for each score: a row's reference is
// not its running maximum, and is only raised when a share would not fit in FP16.
//
// Defined by the caller: TOKENS, HEADS, KEY_WIDTH and VALUE_WIDTH (of a head), GROUPS, RESIDENT,
// STEP, STAGES, SLOTS, SPLITS and BF16.

#include "hopper.cuh"

constexpr int STEPS = (TOKENS + STEP - 1) / STEP, SLABS = STEP / 64;  // of 64 keys
constexpr int WHOLE_BLOCKS = TOKENS / (64 * GROUPS);
// Keys and values lie in shared memory in boxes of up to 64 columns.
constexpr int KEY_BOX = KEY_WIDTH < 64 ? KEY_WIDTH : 64, KEY_BOXES = KEY_WIDTH / KEY_BOX;
constexpr int VALUE_BOX = VALUE_WIDTH < 64 ? VALUE_WIDTH : 64, VALUE_BOXES = VALUE_WIDTH / VALUE_BOX;
constexpr u32 KEY_BYTES = STEP * KEY_WIDTH * 2, STAGE_BYTES = KEY_BYTES + STEP * VALUE_WIDTH * 2;
// The queries' first box stays in shared memory, and any others are held in registers.
constexpr int HELD = (KEY_WIDTH - KEY_BOX) / 4;
constexpr u32 QUERY_BYTES = 64 * KEY_BOX * 2;
constexpr float MOST_SHARE = 32768;

using Scores = float[1][32];
using Mixed = float[VALUE_BOXES][VALUE_BOX / 2];

struct Shared {
    u32 base;
    __device__ u32 keys(u32 stage) const { return base + stage * STAGE_BYTES; }
    __device__ u32 values(u32 stage) const { return keys(stage) + KEY_BYTES; }
    __device__ u32 queries(u32 group) const { return keys(STAGES) + group * QUERY_BYTES; }
    __device__ u32 filled(u32 stage) const { return queries(GROUPS) + stage * 16; }
    __device__ u32 readers(u32 stage) const { return filled(stage) + 8; }
};

// What one block does. Whole blocks of queries come first, so that the short ones fill the gaps.
struct Task {
    int part, item, head, top, first, steps, home;
    __device__ Task(int parts) {
        int rest = blockIdx.x - parts * WHOLE_BLOCKS;
        part = rest < 0 ? blockIdx.x / max(WHOLE_BLOCKS, 1) : rest;
        top = (rest < 0 ? blockIdx.x % max(WHOLE_BLOCKS, 1) : WHOLE_BLOCKS) * 64 * GROUPS;
        item = part / SPLITS / HEADS, head = part / SPLITS % HEADS;
        first = part % SPLITS * STEPS / SPLITS, steps = (part % SPLITS + 1) * STEPS / SPLITS - first;
        home = min(max(top / STEP - first, 0), steps - 1);
    }
    // It starts among the queries' own places, where the highest scores usually are.
    __device__ int key(int step) const {
        return (first + home + step - (home + step < steps ? 0 : steps)) * STEP;
    }
};

template <int BOX, int BOXES>
__device__ void load(u32 place, const TensorMap& map, int column, int row, int item, u32 barrier) {
#pragma unroll
    for (int box = 0; box < BOXES; ++box) {
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
            " [%0], [%1, {%2, %3, %4}], [%5];"
            :: "r"(place + box * STEP * BOX * 2), "l"(&map), "r"(column + box * BOX), "r"(row),
               "r"(item), "r"(barrier) : "memory");
    }
}

// The left factor is in registers. `ACROSS` says that the right one's rows are what is summed over.
template <bool ACROSS>
__device__ void multiply(float (&sums)[32], const u32* left, u64 right, bool add) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %37, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF "." HALF
        " {" FIRST_32 "}, {%32,%33,%34,%35}, %36, p, 1, 1, %38;}" : SUMS_16(0), SUMS_16(16)
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(+add), "n"(+ACROSS));
}

template <bool ACROSS>
__device__ void multiply(float (&sums)[16], const u32* left, u64 right, bool add) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %21, 0; wgmma.mma_async.sync.aligned.m64n32k16.f32." HALF "." HALF
        " {" FIRST_16 "}, {%16,%17,%18,%19}, %20, p, 1, 1, %22;}" : SUMS_16(0)
        : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "l"(right), "r"(+add), "n"(+ACROSS));
}

__device__ void multiply(float (&sums)[32], u64 left, u64 right, bool add) {
    asm volatile(
        "{.reg .pred p; setp.ne.u32 p, %34, 0; wgmma.mma_async.sync.aligned.m64n64k16.f32." HALF "." HALF
        " {" FIRST_32 "}, %32, %33, p, 1, 1, 0, 0;}"
        : SUMS_16(0), SUMS_16(16) : "l"(left), "l"(right), "r"(+add));
}

__device__ void score(Scores& scores, u64 queries, const u32* held, u64 keys, int slab) {
#pragma unroll
    for (int at = 0; at < KEY_WIDTH; at += 16) {
        u64 right = keys + ((at / KEY_BOX * STEP + slab * 64) * KEY_BOX + at % KEY_BOX) / 8;
        if (at < KEY_BOX) multiply(scores[0], queries + at / 8, right, at > 0);
        else multiply<false>(scores[0], held + (at - KEY_BOX) / 4, right, true);
    }
}

__device__ void mix(Mixed& mixed, const u32 (&shares)[16], u64 values, int slab) {
#pragma unroll
    for (int at = 0; at < 64; at += 16) {
#pragma unroll
        for (int box = 0; box < VALUE_BOXES; ++box) {
            u64 right = values + (box * STEP + slab * 64 + at) * VALUE_BOX / 8;
            multiply<true>(mixed[box], shares + at / 4, right, true);
        }
    }
}

// The softmax of a thread's two rows, of which it has a quarter.
struct Softmax {
    float scale, reference[2] = {-1e30f, -1e30f}, total[2] = {};
    u32 shares[16];

    __device__ void raise(const Scores& scores, Mixed& mixed) {
#pragma unroll
        for (int row = 0; row < 2; ++row) {
            float top = scores[0][2 * row];
#pragma unroll
            for (int at = 1; at < 16; ++at) top = fmaxf(top, scores[0][at / 2 * 4 + 2 * row + at % 2]);
            top = fmaxf(top, __shfl_xor_sync(~0u, top, 1));
            top = fmaxf(reference[row], fmaxf(top, __shfl_xor_sync(~0u, top, 2)) * scale);
            float fade = exp2_of(reference[row] - top);
            reference[row] = top, total[row] *= fade;
#pragma unroll
            for (int at = 0; at < VALUE_WIDTH / 4; ++at)
                mixed[at / 16][at % 16 / 2 * 4 + 2 * row + at % 2] *= fade;
        }
    }

    __device__ void share_out(const Scores& scores, float (&sums)[2]) {
#pragma unroll
        for (int at = 0; at < 16; ++at) {
            float first = exp2_of(fmaf(scores[0][2 * at], scale, -reference[at % 2]));
            float second = exp2_of(fmaf(scores[0][2 * at + 1], scale, -reference[at % 2]));
            sums[at % 2] = at < 2 ? first + second : sums[at % 2] + (first + second);
            shares[at] = narrowed(first, second);
        }
    }

    __device__ void take(const Scores& scores, Mixed& mixed) {
        float sums[2];
        share_out(scores, sums);
        if (__builtin_expect(__any_sync(~0u, fmaxf(sums[0], sums[1]) > MOST_SHARE), 0)) {
            raise(scores, mixed);
            share_out(scores, sums);
        }
        total[0] += sums[0], total[1] += sums[1];
    }
};

__device__ void hide_past_the_end(Scores& scores, int key, u32 lane) {
    if (TOKENS % STEP == 0 || key + 64 <= TOKENS) return;
#pragma unroll
    for (int at = 0; at < 32; ++at) {
        if (key + at / 4 * 8 + lane % 4 * 2 + at % 2 >= TOKENS) scores[0][at] = -1e30f;
    }
}

// One of a thread's two rows. Neighbouring lanes trade halves, so that whole sectors are written.
__device__ void store_narrow(uint2* out, const Mixed& mixed, int half, float gain, bool inside, u32 lane) {
#pragma unroll
    for (int at = 0; at < VALUE_WIDTH / 8; at += 2) {
        const float* own = mixed[at / 8] + at % 8 * 4 + half * 2;
        u32 near = narrowed(own[0] * gain, own[1] * gain), far = narrowed(own[4] * gain, own[5] * gain);
        u32 other = __shfl_xor_sync(~0u, lane % 2 ? near : far, 1);
        uint2 four = lane % 2 ? uint2{other, far} : uint2{near, other};
        if (inside) out[(at + lane % 2) * 2 + lane % 4 / 2] = four;
    }
}

__device__ void store_wide(float2* out, const Mixed& mixed, int half, float gain, u32 lane) {
#pragma unroll
    for (int at = 0; at < VALUE_WIDTH / 8; ++at) {
        const float* two = mixed[at / 8] + at % 8 * 4 + half * 2;
        out[at * 4 + lane % 4] = {two[0] * gain, two[1] * gain};
    }
}

// With SLOTS, an item is one of a track's memories, and each part of the keys gets an answer of its
// own in FP32, with log2 of its softmax sum in `scales`.
extern "C" __global__ void __launch_bounds__(128 * GROUPS, RESIDENT) flash(
    const u32* q, int askers, int item_step, int token_step,
    const __grid_constant__ TensorMap q_map, const __grid_constant__ TensorMap k,
    const __grid_constant__ TensorMap v, int parts, const bool* real, void* out, float* scales
) {
    extern __shared__ __align__(1024) char memory[];
    Shared shared{(u32)__cvta_generic_to_shared(memory)};
    u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
    Task task(parts);
    u32 warps = 4 * min(GROUPS, (TOKENS - task.top + 63) / 64);
    int asker = task.item / max(SLOTS, 1) % askers;
    auto fill = [&](u32 stage, int step, u32 more = 0) {
        u32 filled = shared.filled(stage);
        expect_bytes(filled, STAGE_BYTES + more);
        int key = task.key(step), item = task.item;
        load<KEY_BOX, KEY_BOXES>(shared.keys(stage), k, task.head * KEY_WIDTH, key, item, filled);
        load<VALUE_BOX, VALUE_BOXES>(shared.values(stage), v, task.head * VALUE_WIDTH, key, item, filled);
    };
    if (threadIdx.x < STAGES) {
        make_barrier(shared.filled(threadIdx.x), 1);
        asm volatile("st.shared.u32 [%0], 0;" :: "r"(shared.readers(threadIdx.x)) : "memory");
    }
    __syncthreads();
    await_inputs();
    if (warp >= warps || (SLOTS && !real[task.item])) return;
    if (threadIdx.x == 0) {
        fill(0, 0, warps / 4 * QUERY_BYTES);
        for (int group = 0, top = task.top; group < warps / 4; ++group, top += 64) {
            u32 place = shared.queries(group);
            load<KEY_BOX, 1>(place, q_map, task.head * KEY_WIDTH, top, asker, shared.filled(0));
        }
#pragma unroll 1
        for (int step = 1; step < min(STAGES, task.steps); ++step) fill(step, step);
    }

    int row = task.top + warp * 16 + lane / 4;
    u32 held[HELD + !HELD];
    q += ((u64)asker * item_step + task.head * KEY_WIDTH + KEY_BOX) / 2 + lane % 4;
#pragma unroll
    for (int at = 0; at < HELD; ++at)
        held[at] = q[min(row + at % 2 * 8, TOKENS - 1) * (token_step / 2) + at / 2 * 4];

    Scores scores = {};
    Mixed mixed = {};
    Softmax softmax{1.4426950408889634f / sqrtf(KEY_WIDTH)};
    Ring ring(0);
    u64 queries = describe<KEY_BOX * 2>(shared.queries(warp / 4));
    u64 keys = describe<KEY_BOX * 2>(shared.keys(0));
    u64 values = describe<VALUE_BOX * 2>(shared.values(0));
    wait_for(shared.filled(0), 0);
    pin(scores), begin_products();
    score(scores, queries, held, keys, 0);
    end_products<0>(), pin(scores);
    hide_past_the_end(scores, task.key(0), lane);
    softmax.raise(scores, mixed);
#pragma unroll 1
    for (int step = 0;; ++step) {
        u32 stage = ring.stage, offset = stage * (STAGE_BYTES / 16);
#pragma unroll
        for (int slab = 1; slab < SLABS; ++slab) {
            softmax.take(scores, mixed);
            pin(scores), pin(mixed), begin_products();
            mix(mixed, softmax.shares, values + offset, slab - 1);
            score(scores, queries, held, keys + offset, slab);
            end_products<0>(), pin(scores), pin(mixed);
            hide_past_the_end(scores, task.key(step) + slab * 64, lane);
        }
        softmax.take(scores, mixed);
        if (step + 1 == task.steps) break;
        ring.advance();
        wait_for(shared.filled(ring.stage), ring.lap);
        pin(scores), pin(mixed), begin_products();
        mix(mixed, softmax.shares, values + offset, SLABS - 1);
        score(scores, queries, held, keys + ring.stage * (STAGE_BYTES / 16), 0);
        end_products<0>(), pin(scores), pin(mixed);
        // The last warp to leave a stage fills it again, so no warp is needed for loads alone.
        if (lane == 0 && step + STAGES < task.steps) {
            u32 before;
            asm volatile("atom.shared.inc.u32 %0, [%1], %2;"
                : "=r"(before) : "r"(shared.readers(stage)), "r"(warps - 1) : "memory");
            if (before == warps - 1) fill(stage, step + STAGES);
        }
        __syncwarp();
        hide_past_the_end(scores, task.key(step + 1), lane);
    }
    pin(mixed), begin_products();
    mix(mixed, softmax.shares, values + ring.stage * (STAGE_BYTES / 16), SLABS - 1);
    end_products<0>(), pin(mixed);

#pragma unroll
    for (int half = 0; half < 2; ++half, row += 8) {
        float total = softmax.total[half];
        total += __shfl_xor_sync(~0u, total, 1);
        total += __shfl_xor_sync(~0u, total, 2);
        if (!SLOTS) {
            u64 place = ((u64)task.item * TOKENS + row) * HEADS + task.head;
            store_narrow((uint2*)out + place * (VALUE_WIDTH / 4), mixed, half, 1 / total, row < TOKENS, lane);
        } else if (row < TOKENS) {
            u64 place = (u64)task.part * TOKENS + row;
            store_wide((float2*)out + place * (VALUE_WIDTH / 2), mixed, half, 1 / total, lane);
            if (lane % 4 == 0) scales[place] = softmax.reference[half] + log2f(total);
        }
    }
}
