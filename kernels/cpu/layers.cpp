// Dropout, and the positions for max pooling. amp/backends/cpu/layers.py checks their operands.
#include "cpu/dropout.h"
#include "cpu/nest.h"

namespace amp {

// A window's places along one axis. Pooling over fewer than three has axes of length 1 in front.
struct Sweep {
  int64_t length, stride, places, size, step, before;

  int64_t begin(int64_t place) const { return max(place * step - before, 0); }
  int64_t end(int64_t place) const { return min(place * step - before + size, length); }
};

struct Pooling {
  int64_t batch, batch_stride, channels, channel_stride;
  Sweep z, y, x;
};

namespace {

// NaN wins, and else the first of a tie.
template <class T>
AMP_INLINE int32_t largest_in_window(const T* plane, const Pooling& p, int64_t k, int64_t j,
                                     int64_t i) {
  float best = -INFINITY;
  int64_t found = (p.z.begin(k) * p.y.length + p.y.begin(j)) * p.x.length + p.x.begin(i);
  for (int64_t z = p.z.begin(k); z < p.z.end(k); ++z) {
    for (int64_t y = p.y.begin(j); y < p.y.end(j); ++y) {
      for (int64_t x = p.x.begin(i); x < p.x.end(i); ++x) {
        const float value = widen(plane[z * p.z.stride + y * p.y.stride + x * p.x.stride]);
        const int64_t wins = -int64_t(!(value <= best) & (best == best));  // a branch would miss
        found ^= wins & (found ^ ((z * p.y.length + y) * p.x.length + x));
        best = from_bits(to_bits(best) ^ (unsigned(wins) & (to_bits(best) ^ to_bits(value))));
      }
    }
  }
  return int32_t(found);
}

}  // namespace

// A task has one row of places in every channel, which suits channels first and channels last.
AMP_EXPORT void amp_pool_argmax(const void* x, Format format, const Pooling* pooling,
                                int32_t* out) {
  const Pooling p = *pooling;
  const int64_t rows = p.z.places * p.y.places;
  const int64_t row_work = p.channels * p.x.places * p.z.size * p.y.size * p.x.size;
  const int64_t grain = ceil_div(kTaskElements, row_work);
  with_type(format, [&](auto type) {
    parallel_ranges(p.batch * rows, grain, [&](int64_t begin, int64_t end, int) {
      for (int64_t task = begin; task < end; ++task) {
        const int64_t n = task / rows, row = task % rows;
        const int64_t k = row / p.y.places, j = row % p.y.places;
        for (int64_t c = 0; c < p.channels; ++c) {
          const auto* plane =
              static_cast<const decltype(type)*>(x) + n * p.batch_stride + c * p.channel_stride;
          int32_t* const to = out + ((n * p.channels + c) * rows + row) * p.x.places;
          for (int64_t i = 0; i < p.x.places; ++i) to[i] = largest_in_window(plane, p, k, j, i);
        }
      }
    });
  });
}

AMP_EXPORT void amp_dropout_mask(char* out, int64_t count, uint64_t key, uint64_t threshold) {
  parallel_ranges(count, kTaskElements, [&](int64_t begin, int64_t end, int) {
    draw_mask(key, threshold, begin, end - begin, out + begin);
  });
}

AMP_EXPORT void amp_dropout(const char* x, Format from, char* out, Format to, int64_t count,
                            float scale, uint64_t key, uint64_t threshold) {
  parallel_ranges(count, kTaskElements, [&](int64_t begin, int64_t end, int) {
    alignas(64) float tile[kTile];
    alignas(64) char kept[kTile];
    for (int64_t start = begin; start < end; start += kTile) {
      const int64_t size = min(kTile, end - start);
      draw_mask(key, threshold, start, size, kept);
      load(from, x + start * size_of(from), tile, size);
      for (int64_t i = 0; i < size; ++i) tile[i] = kept[i] ? tile[i] * scale : 0;
      store(to, tile, out + start * size_of(to), size);
    }
  });
}

}  // namespace amp
