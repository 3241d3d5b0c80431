// The library's one kernel, for OpenCL, hipRTC and NVRTC. After a change, run scripts/make-ptx.sh.

#ifdef __OPENCL_VERSION__
#define KERNEL __kernel
#define GLOBAL __global
#define THREAD ((Size)get_global_id(0))
#define THREADS ((Size)get_global_size(0))
typedef ulong Size;
typedef uint4 Wide;
#else
#define KERNEL extern "C" __global__
#define GLOBAL
#define THREAD ((Size)blockIdx.x * blockDim.x + threadIdx.x)
#define THREADS ((Size)gridDim.x * blockDim.x)
typedef unsigned long long Size;
#ifdef __clang__
typedef unsigned int Wide __attribute__((vector_size(16)));
#else
typedef uint4 Wide;
#endif
#endif

// As MoveShape in move_kernel.hpp.
typedef struct {
    Size dst, src, table;
    Size count, width, height;
    Size dst_row, dst_slice, src_row, src_slice;
    Size lane_bits;
} Shape;

#define COPY(Word, begin, end)                                                      \
    for (Size at = (begin) + lane * sizeof(Word); at < (end); at += lanes * sizeof(Word)) \
        *(GLOBAL Word*)(to + at) = *(GLOBAL const Word*)(from + at)

// Neighbouring threads, the lanes, share a piece. They move the widest words that both of its ends
// can be aligned to, and single bytes before and after those.
KERNEL void drvgpu_move(GLOBAL unsigned char* dst, GLOBAL const unsigned char* src,
                        GLOBAL const unsigned char* table, Shape shape) {
    const Size lanes = (Size)1 << shape.lane_bits;
    const Size lane = THREAD & (lanes - 1);
    for (Size piece = THREAD >> shape.lane_bits; piece < shape.count;
         piece += THREADS >> shape.lane_bits) {
        Size dst_at, src_at, bytes = shape.width;
        if (bytes == 0) {
            GLOBAL const Size* const entry = (GLOBAL const Size*)(table + shape.table) + 3 * piece;
            dst_at = entry[0];
            src_at = entry[1];
            bytes = entry[2];
        } else {
            const Size slice = piece / shape.height;
            const Size row = piece - slice * shape.height;
            dst_at = slice * shape.dst_slice + row * shape.dst_row;
            src_at = slice * shape.src_slice + row * shape.src_row;
        }
        GLOBAL unsigned char* const to = dst + (shape.dst + dst_at);
        GLOBAL const unsigned char* const from = src + (shape.src + src_at);

        const Size apart = (Size)((size_t)to ^ (size_t)from);
        const Size mask = (apart & 15) == 0 ? 15 : 3;
        Size head = (0 - (Size)(size_t)to) & mask;
        if ((apart & 3) != 0 || head > bytes) head = bytes;
        const Size tail = head + ((bytes - head) & ~mask);
        COPY(unsigned char, 0, head);
        if (mask == 15) {
            COPY(Wide, head, tail);
        } else {
            COPY(unsigned int, head, tail);
        }
        COPY(unsigned char, tail, bytes);
    }
}
