// From a JPEG's coefficients to RGB, in the integer arithmetic that makes the result libjpeg's.
//
// Defined by the caller: THREADS.

using u8 = unsigned char;
using u32 = unsigned;

struct Frame {  // as in jpeg_headers.py
    int width, height, across, down, mcu_blocks, quantisation[3];
};

__device__ int to_byte(int value) { return min(max(value, 0), 255); }

// Loeffler, Ligtenberg and Moschytz's 8-point inverse DCT, with factors of 13 bits.
// Returns the largest magnitude.
template <int STRIDE, int SHIFT>
__device__ int transform(int* values) {
    int x[8], largest = 0;
#pragma unroll
    for (int at = 0; at < 8; ++at) x[at] = values[at * STRIDE];
    int turn = (x[2] + x[6]) * 4433, near = turn + x[2] * 6270, far = turn - x[6] * 15137;
    int sum = (x[0] + x[4]) * 8192, difference = (x[0] - x[4]) * 8192;
    int even[4] = {sum + near, difference + far, difference - far, sum - near};
    int all = (x[1] + x[3] + x[5] + x[7]) * 9633;
    int x17 = (x[1] + x[7]) * -7373, x35 = (x[3] + x[5]) * -20995;
    int x37 = all - (x[3] + x[7]) * 16069, x15 = all - (x[1] + x[5]) * 3196;
    int odd[4] = {x[1] * 12299 + x17 + x15, x[3] * 25172 + x35 + x37,
                  x[5] * 16819 + x35 + x15, x[7] * 2446 + x17 + x37};
#pragma unroll
    for (int at = 0; at < 8; ++at) {
        int whole = at < 4 ? even[at] + odd[at] : even[7 - at] - odd[7 - at];
        values[at * STRIDE] = (whole + (1 << (SHIFT - 1))) >> SHIFT;
        largest = max(largest, abs(values[at * STRIDE]));
    }
    return largest;
}

// One thread for each block.
extern "C" __global__ void __launch_bounds__(THREADS) inverse_dct(
    const u8* __restrict__ file, const __grid_constant__ Frame frame, int blocks,
    const short* __restrict__ coefficients, u32* unsound, u8* samples  // [blocks, 8, 8]
) {
    constexpr u8 ZIGZAG[64] = {
        0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
        41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
        30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63};
    struct alignas(16) Coefficients { short at[64]; };
    struct alignas(16) Samples { u8 at[64]; };
    int block = blockIdx.x * THREADS + threadIdx.x, luma = frame.across * frame.down;
    if (block >= blocks) return;
    const u8* steps = file + frame.quantisation[max(block % frame.mcu_blocks + 1 - luma, 0)];
    Coefficients given = reinterpret_cast<const Coefficients*>(coefficients)[block];

    // No picture reaches these bounds. Beyond them, libjpeg's own versions overflow differently.
    int values[64];
    bool sound = true;
#pragma unroll
    for (int at = 0; at < 64; ++at) sound &= abs(values[ZIGZAG[at]] = given.at[at] * steps[at]) < 4096;
#pragma unroll
    for (int column = 0; column < 8; ++column) sound &= transform<8, 11>(values + column) < 16384;
#pragma unroll
    for (int row = 0; row < 8; ++row) sound &= transform<1, 18>(values + row * 8) < 512;
    if (!sound) *unsound = 1;

    Samples result;
#pragma unroll
    for (int at = 0; at < 64; ++at) result.at[at] = to_byte(values[at] + 128);
    reinterpret_cast<Samples*>(samples)[block] = result;
}

// One thread for each pixel. Chroma has 1 or 2 pixels to a sample, along each axis.
extern "C" __global__ void __launch_bounds__(THREADS) to_rgb(
    Frame frame, const u8* __restrict__ samples, u8* rgb  // [3, height, width]
) {
    u32 pixels = frame.width * frame.height, pixel = blockIdx.x * THREADS + threadIdx.x;
    if (pixel >= pixels) return;
    int x = pixel % frame.width, y = pixel / frame.width;
    int wide = frame.across - 1, tall = frame.down - 1, luma = frame.across * frame.down;
    int last_column = (frame.width - 1) >> wide, last_row = (frame.height - 1) >> tall;
    auto sample = [&](int block, int mcu_x, int mcu_y, int column, int row) -> int {
        size_t mcu = mcu_y * ((last_column >> 3) + 1) + mcu_x;
        return samples[(mcu * frame.mcu_blocks + block) * 64 + (row & 7) * 8 + (column & 7)];
    };
    int column = x >> wide, row = y >> tall;
    int beside = min(max(column + (x & 1) * 2 - 1, 0), last_column);
    int above = min(max(row + (y & 1) * 2 - 1, 0), last_row);
    // Three parts of the nearer sample to one of the further, rounded up and down in turn.
    auto chroma = [&](int block) {
        auto at = [&](int column, int row) { return sample(block, column >> 3, row >> 3, column, row); };
        if (!wide) return at(column, row);
        int near = 3 * at(column, row) + at(beside, row);
        if (!tall) return (near + 1 + (x & 1)) >> 2;
        return (3 * near + 3 * at(column, above) + at(beside, above) + 8 - (x & 1)) >> 4;
    };
    int grey = sample((y >> 3 & tall) * frame.across + (x >> 3 & wide), column >> 3, row >> 3, x, y);
    bool colour = frame.mcu_blocks > luma;
    int cb = colour ? chroma(luma) - 128 : 0, cr = colour ? chroma(luma + 1) - 128 : 0;
    rgb[pixel] = to_byte(grey + ((91881 * cr + 32768) >> 16));
    rgb[size_t(pixels) + pixel] = to_byte(grey + ((32768 - 22554 * cb - 46802 * cr) >> 16));
    rgb[size_t(pixels) * 2 + pixel] = to_byte(grey + ((116130 * cb + 32768) >> 16));
}
