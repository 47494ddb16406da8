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

// This is the window at place (k, j, i).
struct Window {
  const Pooling& p;
  int64_t k, j, i;

  int32_t position(int64_t z, int64_t y, int64_t x) const {
    return int32_t((z * p.y.length + y) * p.x.length + x);
  }
  int32_t first() const { return position(p.z.begin(k), p.y.begin(j), p.x.begin(i)); }

  // Calls body(offset in memory, position in the plane) for each element.
  template <class Body>
  AMP_INLINE void for_each(const Body& body) const {
    for (int64_t z = p.z.begin(k); z < p.z.end(k); ++z) {
      for (int64_t y = p.y.begin(j); y < p.y.end(j); ++y) {
        for (int64_t x = p.x.begin(i); x < p.x.end(i); ++x) {
          body(z * p.z.stride + y * p.y.stride + x * p.x.stride, position(z, y, x));
        }
      }
    }
  }
};

// NaN wins, and else the first of a tie.
template <class T>
AMP_INLINE int32_t largest_in(const Window& window, const T* plane) {
  float best = -INFINITY;
  int32_t found = window.first();
  window.for_each([&](int64_t offset, int32_t position) {
    const float value = widen(plane[offset]);
    const int32_t wins = -int32_t(!(value <= best) & (best == best));  // a branch would miss
    found ^= wins & (found ^ position);
    best = from_bits(to_bits(best) ^ (wins & (to_bits(best) ^ to_bits(value))));
  });
  return found;
}

#ifdef AMP_SIMD
// Does the same for a vector of channels that are adjacent in memory.
template <class T>
AMP_INLINE simd::Ints largest_in_channels(const Window& window, const T* planes) {
  simd::Floats best = simd::splat(-INFINITY);
  simd::Ints found = window.first() + simd::Ints{};
  window.for_each([&](int64_t offset, int32_t position) {
    const simd::Floats values = simd::load(planes + offset);
    const simd::Ints wins = ~(values <= best) & (best == best);
    found = wins ? position + simd::Ints{} : found;
    best = wins ? values : best;
  });
  return found;
}
#endif

// Fills one row of places in every channel, which suits channels first and channels last.
template <class T>
void pool_row(const T* image, const Pooling& p, int64_t row, int32_t* out) {
  const int64_t k = row / p.y.places, j = row % p.y.places;
  const int64_t places = p.z.places * p.y.places * p.x.places;
  int64_t c = 0;
#ifdef AMP_SIMD
  for (; p.channel_stride == 1 && c + simd::kLanes <= p.channels; c += simd::kLanes) {
    for (int64_t i = 0; i < p.x.places; ++i) {
      const simd::Ints found = largest_in_channels({p, k, j, i}, image + c);
      for (int lane = 0; lane < simd::kLanes; ++lane) out[(c + lane) * places + i] = found[lane];
    }
  }
#endif
  for (; c < p.channels; ++c) {
    for (int64_t i = 0; i < p.x.places; ++i) {
      out[c * places + i] = largest_in({p, k, j, i}, image + c * p.channel_stride);
    }
  }
}

}  // namespace

AMP_EXPORT void amp_pool_argmax(const void* x, Format format, const Pooling* pooling,
                                int32_t* out) {
  const Pooling p = *pooling;
  const int64_t rows = p.z.places * p.y.places;
  const int64_t row_work = p.channels * p.x.places * p.z.size * p.y.size * p.x.size;
  const int64_t grain = ceil_div(kTaskElements, row_work);
  parallel_ranges(p.batch * rows, grain, [&](int64_t begin, int64_t end, int) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t n = task / rows, row = task % rows;
      int32_t* const to = out + (n * p.channels * rows + row) * p.x.places;
      AMP_DISPATCH_FLOAT(format, pool_row(static_cast<const T*>(x) + n * p.batch_stride, p, row, to));
    }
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
