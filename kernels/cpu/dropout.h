// Dropout's mask, any part of which can be drawn by itself.
#pragma once

#include "common/philox.h"
#include "cpu/pool.h"

namespace amp {

// Writes whether each of `count` elements, from the `first` on, is kept.
inline void draw_mask(uint64_t key, uint64_t threshold, int64_t first, int64_t count, char* kept) {
  constexpr int kBatch = 256;
  alignas(64) uint32_t draws[kBatch];
  for (int64_t start = first - first % 8, end = first + count; start < end; start += kBatch) {
    const int64_t size = min(kBatch, end - start), skipped = max(first - start, 0);
    for (int64_t i = 0; i < size; i += 8) {
      const Draws some = philox(key, (start + i) / 8);
      for (int k = 0; k < 8; ++k) draws[i + k] = some[k];
    }
    for (int64_t i = skipped; i < size; ++i) kept[start - first + i] = draws[i] >= threshold;
  }
}

}  // namespace amp
