// The instructions that product.cu needs beyond plain C++. It includes no CUDA header, so NVRTC alone can build it.
// A "pair" is two bfloat16s in a word, the first in the low half.
#define INLINE __device__ __forceinline__

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// base + count * stride in one instruction. Left to itself, the compiler adds the parts of `base` again in every loop.
INLINE const u8* advanced(const u8* base, u32 count, u32 stride) {
    const u8* result;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(result) : "r"(count), "r"(stride), "l"(base));
    return result;
}

template <class T> INLINE T load(const void* at) { return __ldg((const T*)at); }

// For bytes that no other load wants, which would only push the activations out of the L1 cache.
INLINE uint4 load_once(const void* at) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(at));
    return v;
}

template <class T> INLINE void store(T* at, T value) { *at = value; }

// a * b + c for pairs, rounded once. Subnormal inputs are kept.
INLINE u32 fma_pair(u32 a, u32 b, u32 c) {
    u32 result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

INLINE u32 to_pair(float low, float high) {
    u32 result;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(result) : "f"(high), "f"(low));
    return result;
}

// From the low 16 bits.
INLINE float from_float16(u32 bits) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"((u16)bits));
    return result;
}

// sums [16, 8] += a [16, 16] times b [16, 8], each spread over the warp's lanes.
INLINE void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}
