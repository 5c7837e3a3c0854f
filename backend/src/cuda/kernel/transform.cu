// Moves one unit for each thread: a strided copy, a gather or a cast.
//
// `cargo xtask kernel` makes transform.ptx from this file. It is also plain C, with no barrier and no shared memory,
// so that the stand-in driver can run it on the CPU.

#ifdef __CUDACC__
#define KERNEL extern "C" __global__
#define AT(type, address) (*(type *)(address))
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

// These three structs are those of launch.rs, which says what their fields mean.
typedef struct {
  u32 width, mantissa, bias, limit, nan;
} Format;

typedef struct {
  u32 low[2];
  u16 high[2];
} Block;

typedef struct {
  u64 base[2];
  u32 units, rank, width;
  Format formats[2];
  u32 counts[32];
  u64 strides[32][2];
  Block blocks[256];
} Launch;

enum { FROM, TO };

static __device__ u32 load(u64 address, u32 width) {
  if (width == 4 && address % 4 == 0) return AT(u32, address);
  if (width == 2 && address % 2 == 0) return AT(u16, address);
  u32 bits = 0;
#pragma unroll 1
  for (u32 i = 0; i < width; i++) bits |= (u32)AT(u8, address + i) << 8 * i;
  return bits;
}

static __device__ void store(u64 address, u32 width, u32 bits) {
  if (width == 4 && address % 4 == 0) {
    AT(u32, address) = bits;
  } else if (width == 2 && address % 2 == 0) {
    AT(u16, address) = (u16)bits;
  } else {
#pragma unroll 1
    for (u32 i = 0; i < width; i++) AT(u8, address + i) = (u8)(bits >> 8 * i);
  }
}

// Casts an infinity or a NaN, without its sign.
static __device__ u32 cast_special(u32 bits, Format from, Format to) {
  if (bits == from.limit && from.limit != from.nan) return to.limit;
  // ml_dtypes keeps a payload only from f32 to f16, and from 16 bits to f32.
  int keeps_payload = (from.width == 4 && to.mantissa == 10) || (from.width == 2 && to.width == 4);
  if (!keeps_payload) return to.nan;
  u32 payload = (bits - from.limit) << (23 - from.mantissa) >> (23 - to.mantissa);
  return to.limit | (payload ? payload : 1);
}

// Casts a finite number above zero, and rounds to nearest even.
static __device__ u32 cast_finite(u32 bits, Format from, Format to) {
  int exponent = bits >> from.mantissa ? bits >> from.mantissa : 1;
  // The leading one goes to bit 24, so that every format drops at least one bit.
  u32 digits = (bits - ((u32)(exponent - 1) << from.mantissa)) << (24 - from.mantissa);
  for (; digits < 1u << 24; digits <<= 1) exponent--;
  exponent += (int)to.bias - (int)from.bias;

  u32 dropped = 24 - to.mantissa;
  if (exponent < 1) {
    dropped += 1 - exponent;
    exponent = 1;
  }
  if (dropped > 25) return 0;
  digits = (digits + (1u << (dropped - 1)) - 1 + (digits >> dropped & 1)) >> dropped;
  // The leading one, and any carry, add to the exponent.
  bits = ((u32)(exponent - 1) << to.mantissa) + digits;
  return bits < to.limit ? bits : to.limit;
}

static __device__ u32 cast(u32 bits, Format from, Format to) {
  u32 sign = bits >> (8 * from.width - 1);
  bits ^= sign << (8 * from.width - 1);
  if (bits >= from.limit) {
    bits = cast_special(bits, from, to);
  } else if (bits) {
    bits = cast_finite(bits, from, to);
  }
  return sign << (8 * to.width - 1) | bits;
}

// Taking the address of `launch`, or writing to it, would give each thread a copy in local memory.
KERNEL void bufferry_transform(const Launch launch) {
  u32 rest = blockIdx.x * blockDim.x + threadIdx.x;
  if (rest >= launch.units) return;

  Block block = launch.blocks[blockIdx.y];
  u64 from = launch.base[FROM] + ((u64)block.high[FROM] << 32 | block.low[FROM]);
  u64 to = launch.base[TO] + ((u64)block.high[TO] << 32 | block.low[TO]);
#pragma unroll 1
  for (u32 i = 0; i < launch.rank; i++) {
    u32 at = rest;
    if (i + 1 < launch.rank) {
      rest /= launch.counts[i];
      at -= rest * launch.counts[i];
    }
    from += at * launch.strides[i][FROM];
    to += at * launch.strides[i][TO];
  }

  switch (launch.width) {
    case 1: AT(u8, to) = AT(u8, from); break;
    case 2: AT(u16, to) = AT(u16, from); break;
    case 4: AT(u32, to) = AT(u32, from); break;
    case 8: AT(u64, to) = AT(u64, from); break;
    case 16: AT(uint4, to) = AT(uint4, from); break;
    default: {
      Format source = launch.formats[FROM], destination = launch.formats[TO];
      store(to, destination.width, cast(load(from, source.width), source, destination));
    }
  }
}
