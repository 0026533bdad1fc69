// The Huffman codes of a baseline JPEG, decoded in parallel.
//
// Each thread takes a chunk of the file and guesses the decoder's state at its start. A decoder
// that starts wrongly soon falls into step with the true one. So each thread decodes again from
// where its neighbour ended, until nothing changes: every state is then the true one, since the
// first is. A last pass writes the coefficients, and flags all that a sound file would not have.
//
// Defined by the caller: THREADS, CHUNK (bytes, at most 64) and MOST_ROUNDS.

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;

struct Scan {  // as in jpeg_headers.py; places are bytes from the start of the file
    int start, end, mcus, interval, luma_blocks, mcu_blocks, huffman[6];
};

constexpr int QUICK_BITS = 10;
constexpr int WORDS = CHUNK / 4 + 2;  // a symbol that starts in a chunk may end in the next
constexpr u32 NO_CODE = 17;           // as a length

struct Huffman {
    u32 limits[16];   // by length: the first 16 bits that start a longer code
    int offsets[16];  // from a code to its symbol's place
    u32 zero_code, zero_length;  // of "no change" or "end of block"; a length of 0 if it is long
    u8 symbols[256];
    unsigned short quick[1 << QUICK_BITS];

    // The length, then the symbol in the low byte, of a code that is longer than SKIPPED bits.
    template <int SKIPPED>
    __device__ u32 search(u32 bits) const {
        u32 shorter = SKIPPED;
        for (int length = SKIPPED; length < 16; ++length) shorter += bits >= limits[length];
        if (shorter == 16) return NO_CODE << 8;
        return (shorter + 1) << 8 | symbols[offsets[shorter] + (int)(bits >> (15 - shorter))];
    }
};

// What a stretch of the file adds. A restart marker sets the DC values back to zero.
struct Tally {
    u32 blocks, restarts, y, cb, cr;

    __device__ Tally then(Tally next) const {
        u32 kept = next.restarts == 0;
        return {blocks + next.blocks, restarts + next.restarts,
                y * kept + next.y, cb * kept + next.cb, cr * kept + next.cr};
    }
};

// Between two symbols: bits into the next chunk, the place in the block, and the block in the MCU.
__device__ u32 pack(u32 bit, u32 place, u32 block) { return bit | place << 5 | block << 11; }
constexpr u32 STATE = (1 << 14) - 1, SETTLED = 1 << 15;  // then 16 bits of rounds
constexpr u32 UNKNOWN = ~0u;

// What one block of threads tells later ones. It starts as zeros.
struct Link {
    u32 exit, tallied;
    Tally tally;
    u32 unused;
};

struct Chunk {
    u32* words;      // the data without stuffing and markers, THREADS apart
    int bits;
    u64 markers;     // bit n: a marker follows byte n
    int restart;     // the number of the first restart marker, or -1
    bool last, sound;
};

__device__ Chunk unstuff(const u8* file, int from, int end, u32* words) {
    Chunk chunk{words, 0, 0, -1, false, true};
    int count = 0;
    u32 word = 0;
    auto append = [&](u32 byte) {
        word = word << 8 | byte;
        if (++count % 4 == 0) words[(count / 4 - 1) * THREADS] = word;
    };
    // In a sound file, a byte takes 4 at most with its stuffing and a marker.
    for (int at = from; at < min(end, from + CHUNK + 32) && count < WORDS * 4; ++at) {
        u32 byte = file[at];
        if (file[at - 1] == 0xFF || (byte == 0xFF && file[at + 1])) continue;
        append(byte);
        if (at >= from + CHUNK) continue;
        chunk.bits += 8;
        int next = at + 1 + (byte == 0xFF);
        if (file[next] != 0xFF || !file[next + 1]) continue;
        if (next == end) {
            chunk.last = true;
        } else {
            if (!chunk.markers) chunk.restart = file[next + 1] & 7;
            chunk.sound &= file[next + 1] == 0xD0 + (chunk.restart + __popcll(chunk.markers)) % 8;
            chunk.sound &= file[next + 2] != 0xFF || (next + 2 < end && !file[next + 3]);
        }
        chunk.markers |= 1ull << (count - 1);
    }
    while (count < WORDS * 4) append(0);
    return chunk;
}

// Returns the state at the chunk's end. To WRITE, `tally` must cover all that comes before.
template <bool WRITE>
__device__ u32 decode(
    Chunk& chunk, u32 state, Tally& tally, const Huffman* tables, const Scan& scan, short* out
) {
    int bit = state & 31, place = state >> 5 & 63, block = state >> 11;
    u32 per_mcu = scan.mcu_blocks, blocks = scan.mcus * per_mcu;
    u64 markers = chunk.markers;
    int marker = markers ? __ffsll(markers) * 8 : 1 << 30;
    if (WRITE && chunk.restart >= 0) chunk.sound &= chunk.restart == tally.restarts % 8;
    while (bit < chunk.bits || markers) {
        const u32* word = chunk.words + (bit >> 5) * THREADS;
        u32 window = __funnelshift_l(word[THREADS], word[0], bit);
        int channel = max(block + 1 - scan.luma_blocks, 0);
        const Huffman& table = tables[channel * 2 + (place > 0)];
        u32 code = table.quick[window >> (32 - QUICK_BITS)];
        if (!code) code = table.search<QUICK_BITS>(window >> 16);
        int length = code >> 8, zeros = code >> 4 & 15, size = code & 15;

        if (bit + length + size > marker) {  // the padding is all ones, which no code is
            markers &= markers - 1;
            if (WRITE) {
                u64 due = (tally.restarts + 1ull) * scan.interval * per_mcu;
                chunk.sound &= !place && u32(marker - bit) < 8;
                chunk.sound &= (due >= blocks) == (chunk.last && !markers);
                chunk.sound &= tally.blocks == (due < blocks ? due : blocks);
            }
            tally = tally.then({0, 1, 0, 0, 0});
            bit = marker, place = block = 0;
            marker = markers ? __ffsll(markers) * 8 : 1 << 30;
            continue;
        }
        bit += length + size;
        int value = window << length >> 1 >> (31 - size);
        if (2 * value < 1 << size) value -= (1 << size) - 1;
        int change = place ? 0 : value;
        tally.y += channel == 0 ? change : 0;
        tally.cb += channel == 1 ? change : 0;
        tally.cr += channel == 2 ? change : 0;
        if (WRITE) {
            if (!place) value = channel == 0 ? tally.y : channel == 1 ? tally.cb : tally.cr;
            bool fits = tally.blocks < blocks && length != NO_CODE && value == (short)value;
            fits &= !size || place + zeros < 64;
            if (fits && value) out[tally.blocks * 64ull + place + zeros] = value;
            chunk.sound &= fits;
        }
        place += place && !size && zeros < 15 ? 64 : zeros + 1;
        if (place >= 64) {
            place = 0, ++tally.blocks;
            block = block + 1 == per_mcu ? 0 : block + 1;
        }
    }
    return pack(bit - chunk.bits, place, block);
}

__device__ void build_tables(Huffman* tables, const u8* file, const Scan& scan) {
    if (threadIdx.x < 6) {
        const u8* counts = file + scan.huffman[threadIdx.x];
        tables[threadIdx.x].zero_code = tables[threadIdx.x].zero_length = 0;
        for (int length = 0, code = 0, symbols = 0; length < 16; ++length, code *= 2) {
            tables[threadIdx.x].offsets[length] = symbols - code;
            symbols += counts[length], code += counts[length];
            tables[threadIdx.x].limits[length] = code << (15 - length);
        }
    }
    for (int at = threadIdx.x; at < 6 * 256; at += THREADS) {
        int place = scan.huffman[at / 256] + 16 + at % 256;
        tables[at / 256].symbols[at % 256] = file[min(place, scan.end)];
    }
    __syncthreads();
    for (int at = threadIdx.x; at < 6 << QUICK_BITS; at += THREADS) {
        u32 start = at % (1 << QUICK_BITS);
        Huffman& table = tables[at >> QUICK_BITS];
        u32 code = table.search<0>(start << (16 - QUICK_BITS)), length = code >> 8;
        table.quick[start] = length <= QUICK_BITS ? code : 0;
        if (length <= QUICK_BITS && code % 256 == 0)
            table.zero_code = start >> (QUICK_BITS - length), table.zero_length = length;
    }
    __syncthreads();
}

// An area of one colour repeats one MCU, and there a wrong start may never fall into step.
// If the chunk starts in such an area, this is the state at its first whole MCU, or else UNKNOWN.
__device__ u32 guess_if_flat(const Chunk& chunk, const Huffman* tables, const Scan& scan) {
    u64 pattern = 0;
    int length = 0;
    for (int part = 0; length < 32; part = (part + 1) % (2 * scan.mcu_blocks)) {
        const Huffman& table = tables[max(part / 2 + 1 - scan.luma_blocks, 0) * 2 + part % 2];
        if (!table.zero_length) return UNKNOWN;
        pattern = pattern << table.zero_length | table.zero_code, length += table.zero_length;
    }
    for (int bit = 0; bit < 32; ++bit) {
        u32 window = __funnelshift_l(chunk.words[THREADS], chunk.words[0], bit);
        if (window == pattern >> (length - 32)) return pack(bit, 0, 0);
    }
    return UNKNOWN;
}

// Leaves in each thread's place the tally of all threads up to and with it.
__device__ void accumulate(Tally* tallies, Tally own) {
    for (int step = 1; step <= THREADS; step *= 2) {
        __syncthreads();
        tallies[threadIdx.x] = own;
        __syncthreads();
        if (threadIdx.x >= step) own = tallies[threadIdx.x - step].then(own);
    }
}

// This thread's share of the blocks before `number`.
__device__ Tally tally_of_earlier(volatile Link* links, int number) {
    Tally sum{};
    int each = (number + THREADS - 1) / THREADS, first = threadIdx.x * each;
    for (int at = first; at < min(first + each, number); ++at) {
        while (!links[at].tallied) {}
        __threadfence();
        volatile Tally& its = links[at].tally;
        sum = sum.then({its.blocks, its.restarts, its.y, its.cb, its.cr});
    }
    return sum;
}

extern "C" __global__ void __launch_bounds__(THREADS) decode_entropy(
    const u8* __restrict__ file, const __grid_constant__ Scan scan,
    u32* flags,  // zeros: whether the file is unsound, and how many blocks have started
    Link* links, short* coefficients  // zeros; [blocks, 64] in zigzag order
) {
    __shared__ Huffman tables[6];
    __shared__ Tally tallies[THREADS];
    __shared__ u32 words[WORDS * THREADS], entries[THREADS + 1], ticket, news;
    volatile Link* chain = links;
    // Numbered as they start, so that a block only ever waits for one that is running.
    if (threadIdx.x == 0) ticket = atomicAdd(flags + 1, 1);
    entries[threadIdx.x] = 0;
    build_tables(tables, file, scan);
    int number = ticket, from = scan.start + (number * THREADS + threadIdx.x) * CHUNK;
    Chunk chunk = unstuff(file, from, scan.end, words + threadIdx.x);

    Tally own{};
    u32 entry = UNKNOWN, exit = 0, rounds = 0, guess = guess_if_flat(chunk, tables, scan);
    // Such guesses stand until all else is still, so that no passing error runs through the area.
    for (bool settled = false, guessing = true; !settled;) {
        if (threadIdx.x == 0) {
            news = number ? chain[number - 1].exit : SETTLED;
            entries[0] = news & STATE;
        }
        __syncthreads();
        u32 before = news, due = guessing && guess != UNKNOWN ? guess : entries[threadIdx.x];
        bool moved = from < scan.end && due != entry;
        if (moved) {
            entry = due, own = {};
            exit = decode<false>(chunk, entry, own, tables, scan, nullptr);
        }
        moved = __syncthreads_or(moved);
        entries[threadIdx.x + 1] = exit;
        // Counted along the whole file: one that never falls into step must not hold the GPU.
        rounds = min(max(rounds, before >> 16) + moved, u32(MOST_ROUNDS));
        settled = (before & SETTLED && !moved && !guessing) || rounds == MOST_ROUNDS;
        guessing &= moved || !before;
        if (threadIdx.x == THREADS - 1) chain[number].exit = exit | settled * SETTLED | rounds << 16;
    }

    accumulate(tallies, own);
    Tally within = threadIdx.x ? tallies[threadIdx.x - 1] : Tally{};
    if (threadIdx.x == 0) {
        links[number].tally = tallies[THREADS - 1];
        __threadfence();
        chain[number].tallied = 1;
    }
    accumulate(tallies, tally_of_earlier(chain, number));
    Tally tally = tallies[THREADS - 1].then(within);
    if (from < scan.end) decode<true>(chunk, entry, tally, tables, scan, coefficients);
    if (!chunk.sound || rounds == MOST_ROUNDS) flags[0] = 1;
}
