// Stands in for the kernel's primitives.cuh and for CUDA's built-ins, so that g++ can build product.cu unchanged.
// It includes no header, which keeps a build to a fraction of a second.
#define INLINE static inline
#define __global__
#define __device__
#define __grid_constant__
#define __launch_bounds__(threads, ...)
#define __shared__ static

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
struct uint2 { u32 x, y; };
struct uint4 { u32 x, y, z, w; };

// In runtime.cpp.
extern "C" {
extern uint2 threadIdx, blockIdx;
void check_access(const void* at, u64 bytes);
void __syncthreads();
void warp_mma(float* sums, const u32* a, const u32* b);
u32 __byte_perm(u32 a, u32 b, u32 picks);
u32 fma_pair(u32 a, u32 b, u32 c);
u32 to_pair(float low, float high);
float from_float16(u32 bits);
}

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE float __int_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
INLINE u32 __funnelshift_r(u32 low, u32 high, u32 by) { return ((u64)high << 32 | low) >> (by & 31); }
INLINE u32 __funnelshift_rc(u32 low, u32 high, u32 by) { return ((u64)high << 32 | low) >> (by < 32 ? by : 32); }
INLINE const u8* advanced(const u8* base, u32 count, u32 stride) { return base + (u64)count * stride; }

template <class T> INLINE T load(const void* at) {
    check_access(at, sizeof(T));
    return *(const T*)at;
}

INLINE uint4 load_once(const void* at) { return load<uint4>(at); }

template <class T> INLINE void store(T* at, T value) {
    check_access(at, sizeof(T));
    *at = value;
}

INLINE void mma(float (&sums)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    const u32 a[4] = {a0, a1, a2, a3};
    const u32 b[2] = {b0, b1};
    warp_mma(sums, a, b);
}
