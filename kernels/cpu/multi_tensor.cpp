// The two passes of an optimizer step, each one launch over all the parameters.
#include "common/updates.h"
#include "cpu/pool.h"
#include "cpu/python.h"
#include "cpu/tile.h"

namespace amp {
namespace {

// The start of NumPy's array object.
struct ArrayObject {
  PyObject head;
  char* data;
};

// Contiguous arrays, laid end to end and cut into tasks. multi_tensor.py fills these two in.
struct Table {
  int64_t count;
  const int64_t* starts;  // count + 1 of them
  const int64_t* gradient_formats;
  const ArrayObject* const* gradients;
};

struct Weights {
  const int64_t* working_formats;
  const ArrayObject* const* working;
  const ArrayObject* const* masters;
  const ArrayObject* const* moments[2];
};

// Calls body(task, array, offset, count) for pieces that cover every array once.
template <class Body>
void for_each_piece(const Table& table, int64_t grain, const Body& body) {
  const int64_t* starts = table.starts;
  parallel_ranges(starts[table.count], grain, [&](int64_t at, int64_t end, int) {
    const int64_t task = at / grain;
    int64_t array = 0;
    for (int64_t step = table.count; step > 0; step /= 2) {
      while (array + step < table.count && starts[array + step] <= at) array += step;
    }
    for (; at < end; at = starts[++array]) {
      body(task, array, at - starts[array], min(end, starts[array + 1]) - at);
    }
  });
}

template <class T>
T* elements(const ArrayObject* array, int64_t offset) {
  return reinterpret_cast<T*>(array->data) + offset;
}

// Calls `body` with a value of a float format's element type.
template <class Body>
void with_float_type(int64_t format, Body body) {
  with_type(Format(format), [&](auto type) {
    if constexpr (sizeof type > 1) body(type);
  });
}

// One cache line of 16-bit values. Working a line at a time keeps all of an update's streams
// moving together, which the memory system needs to reach its bandwidth.
constexpr int kLine = 32;

template <class From, class To>
AMP_INLINE void convert_line(const From* from, To* to) {
#ifdef AMP_SIMD
  for (int i = 0; i < kLine; i += simd::kLanes) simd::store(to + i, simd::load(from + i));
#else
  for (int i = 0; i < kLine; ++i) to[i] = convert<To>(from[i]);
#endif
}

// Rounds into an aligned line without first reading it into the cache.
template <class To>
AMP_INLINE void stream_line(const float* from, To* to) {
#ifdef AMP_SIMD
  __m256i line[2];
  convert_line(from, reinterpret_cast<To*>(line));
  for (int i = 0; i < 2; ++i) _mm256_stream_si256(reinterpret_cast<__m256i*>(to) + i, line[i]);
#else
  convert_line(from, to);
#endif
}

AMP_INLINE void finish_streaming() {
#ifdef AMP_SIMD
  _mm_sfence();
#endif
}

// In double precision no finite float's square overflows, and every one is exact.
template <class T>
double sum_of_squares(const T* x, int64_t count) {
  double lanes[kLine] = {}, sum = 0;
  int64_t i = 0;
  for (; i + kLine <= count; i += kLine) {
    float line[kLine];
    __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(x + i) + 4096));
    convert_line(x + i, line);
#pragma omp simd
    for (int lane = 0; lane < kLine; ++lane) lanes[lane] += double(line[lane]) * line[lane];
  }
  for (; i < count; ++i) sum += double(widen(x[i])) * widen(x[i]);
#pragma omp simd reduction(+ : sum)
  for (int lane = 0; lane < kLine; ++lane) sum += lanes[lane];
  return sum;
}

template <class Gradient, class Working>
struct Piece {
  const Gradient* g;
  float *w, *m, *v;  // a moment that the method lacks is null
  Working* working;  // written only if it is narrower than `w`
  int64_t count;
};

// Updates `Count` weights from position `at`, whose gradients are in `line`.
template <Method M, int Count>
AMP_INLINE void update_line(const Coefficients& c, const float* __restrict line, int64_t at,
                            float* __restrict w, float* __restrict m, float* __restrict v) {
#pragma GCC unroll 1  // unrolled first, it is no longer vectorised
  for (int i = 0; i < Count; ++i) {
    float first = M != Method::sgd ? m[at + i] : 0, second = M == Method::adam ? v[at + i] : 0;
    w[at + i] = updated<M>(c, w[at + i], line[i], first, second);
    if constexpr (M != Method::sgd) m[at + i] = first;
    if constexpr (M == Method::adam) v[at + i] = second;
  }
}

template <Method M, class Gradient, class Working>
void update_piece(const Coefficients c, const Piece<Gradient, Working> p, bool streaming) {
  constexpr bool kNarrow = sizeof(Working) < sizeof(float);
  const auto one_by_one = [&](int64_t i, int64_t end) {
    for (; i < end; ++i) {
      const float g = widen(p.g[i]);
      update_line<M, 1>(c, &g, i, p.w, p.m, p.v);
      if constexpr (kNarrow) p.working[i] = narrow<Working>(p.w[i]);
    }
  };

  int64_t i = min(p.count, -uintptr_t(p.working) % 64 / sizeof(Working));
  one_by_one(0, i);
  for (; i + kLine <= p.count; i += kLine) {
    alignas(64) float line[kLine];
    convert_line(p.g + i, line);
    update_line<M, kLine>(c, line, i, p.w, p.m, p.v);
    if constexpr (kNarrow) {
      if (streaming) stream_line(p.w + i, p.working + i);
      else convert_line(p.w + i, p.working + i);
    }
  }
  one_by_one(i, p.count);
  if (streaming) finish_streaming();
}

template <Method M>
void update(const Coefficients& c, const Table& table, const Weights& weights, int64_t grain) {
  // From here on the state outgrows a last-level cache, so the next step would miss it anyway.
  const bool streaming = table.starts[table.count] >= 1 << 22;
  for_each_piece(table, grain, [&](int64_t, int64_t array, int64_t offset, int64_t count) {
    const auto moment = [&](int which) {
      const auto* arrays = weights.moments[which];
      return arrays ? elements<float>(arrays[array], offset) : nullptr;
    };
    with_float_type(table.gradient_formats[array], [&](auto gradient) {
      with_float_type(weights.working_formats[array], [&](auto working) {
        using Gradient = decltype(gradient);
        using Working = decltype(working);
        const Piece<Gradient, Working> piece = {
            elements<Gradient>(table.gradients[array], offset),
            elements<float>(weights.masters[array], offset),
            moment(0),
            moment(1),
            elements<Working>(weights.working[array], offset),
            count};
        update_piece<M>(c, piece, streaming);
      });
    });
  });
}

}  // namespace
}  // namespace amp

// Sums the squares of the part of `array` that is in `task` into partial[array + task]. Both only
// grow along the table, so no two pairs share an entry, and threads need no atomics.
AMP_EXPORT void amp_squared_norms(const amp::Table* table, int64_t grain, double* partial) {
  using namespace amp;
  for_each_piece(*table, grain, [&](int64_t task, int64_t array, int64_t offset, int64_t count) {
    with_float_type(table->gradient_formats[array], [&](auto type) {
      const auto* x = elements<decltype(type)>(table->gradients[array], offset);
      partial[array + task] = sum_of_squares(x, count);
    });
  });
}

AMP_EXPORT void amp_update(amp::Method method, const amp::Coefficients* c, const amp::Table* table,
                           const amp::Weights* weights, int64_t grain) {
  using namespace amp;
  switch (method) {
    case Method::sgd: return update<Method::sgd>(*c, *table, *weights, grain);
    case Method::momentum: return update<Method::momentum>(*c, *table, *weights, grain);
    case Method::nesterov: return update<Method::nesterov>(*c, *table, *weights, grain);
    case Method::adam: return update<Method::adam>(*c, *table, *weights, grain);
  }
}
