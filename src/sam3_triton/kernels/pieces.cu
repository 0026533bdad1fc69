// The size of each marked pixel's 8-connected piece, or LARGEST + 1 if it is larger or unmarked.
// Each thread walks its own pixel's piece, and gives up as soon as that has grown too large.
//
// Defined by the caller: THREADS and LARGEST.

static_assert(LARGEST <= 31, "a row of what has been seen is 64 bits");

extern "C" __global__ void piece_sizes(const bool* marked, float* sizes, int count, int side) {
    int index = blockIdx.x * THREADS + threadIdx.x;
    if (index >= count) return;
    // Places count from the corner of the square that a walk can reach.
    int top = index / side % side - LARGEST, left = index % side - LARGEST;
    int size = marked[index] ? 1 : LARGEST + 1, found[LARGEST + 8];
    unsigned long long seen[2 * LARGEST + 1] = {};
    marked += index / (side * side) * side * side;
    found[0] = LARGEST << 8 | LARGEST, seen[LARGEST] = 1ull << LARGEST;
    for (int next = 0; next < size && size <= LARGEST; ++next) {
        int y = (found[next] >> 8) - 1, x = (found[next] & 255) - 1;
        unsigned around = 0;
#pragma unroll
        for (int way = 0; way < 9; ++way) {
            unsigned row = top + y + way / 3, column = left + x + way % 3;
            around |= (row < side && column < side && marked[row * side + column]) << way;
        }
#pragma unroll
        for (int down = 0; down < 3; ++down) {
            unsigned fresh = around >> 3 * down & ~(seen[y + down] >> x) & 7;
            seen[y + down] |= (unsigned long long)fresh << x;
#pragma unroll
            for (int across = 0; across < 3; ++across) {
                if (fresh >> across & 1) found[size++] = y + down << 8 | x + across;
            }
        }
    }
    sizes[index] = size < LARGEST + 1 ? size : LARGEST + 1;
}
