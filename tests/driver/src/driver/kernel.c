// Runs bufferry's kernel on the CPU, one thread after another, and checks each access as a GPU would.

#include <stddef.h>
#include <stdint.h>

typedef struct {
  unsigned x, y;
} Index;

typedef struct {
  uint32_t x, y, z, w;
} uint4;

typedef struct {
  uint64_t start, len;
} Extent;

// The running block's source and destination, and what to take off an address to reach it.
static _Thread_local struct {
  Extent extents[2];
  uint64_t mask;
  int is_sound;
  uint4 nowhere;
} running;

static inline int holds(Extent extent, uint64_t address, size_t width) {
  return address >= extent.start && address + width <= extent.start + extent.len;
}

static inline void *reach(uint64_t address, size_t width) {
  int is_inside = holds(running.extents[0], address, width) || holds(running.extents[1], address, width);
  if (is_inside && address % width == 0) return (void *)(uintptr_t)(address & ~running.mask);
  running.is_sound = 0;
  return &running.nowhere;
}

#define __device__ inline
#define KERNEL static inline
#define AT(type, address) (*(type *)reach(address, sizeof(type)))
// The kernel's parameter becomes a pointer, so that no thread copies it, and CUDA's built-in variables join it.
#define launch (*parameter)
#define bufferry_transform(first) run_thread(first, Index blockIdx, Index blockDim, Index threadIdx)
#include "transform.cu"

const size_t stand_in_parameter_bytes = sizeof(Launch);

// The range that covers one side of a block.
Extent stand_in_extent(const Launch *parameter, unsigned block, unsigned side) {
  Block offsets = launch.blocks[block];
  Extent extent = {launch.base[side] + ((u64)offsets.high[side] << 32) + offsets.low[side],
                   launch.width ? launch.width : launch.formats[side].width};
  for (u32 i = 0; i < launch.rank; i++) {
    int64_t span = (int64_t)launch.strides[i][side] * (launch.counts[i] - 1);
    extent.start += span < 0 ? span : 0;
    extent.len += span < 0 ? -span : span;
  }
  return extent;
}

// Says whether every access was aligned, and within its block's extents.
int stand_in_run(const Launch *parameter, unsigned groups, unsigned blocks, unsigned threads, uint64_t mask) {
  running.mask = mask;
  running.is_sound = 1;
  for (unsigned block = 0; block < blocks; block++) {
    for (unsigned side = FROM; side <= TO; side++) running.extents[side] = stand_in_extent(parameter, block, side);
    for (unsigned group = 0; group < groups; group++) {
      for (unsigned thread = 0; thread < threads; thread++) {
        run_thread(parameter, (Index){group, block}, (Index){threads, 1}, (Index){thread, 0});
      }
    }
  }
  return running.is_sound;
}
