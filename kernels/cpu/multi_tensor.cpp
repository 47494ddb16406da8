// Runs the passes of an optimizer step, each as one parallel job over all the parameters.
#include "common/updates.h"
#include "cpu/pool.h"
#include "cpu/python.h"
#include "cpu/tile.h"

namespace amp {
namespace {

// These are the first fields of NumPy's array object.
struct ArrayObject {
  PyObject head;
  char* data;
};

// Lists contiguous arrays, which are laid end to end and cut into tasks. Python fills this in.
struct Table {
  int64_t count, grain;
  const int64_t* starts;  // count + 1 of them
  const int64_t* formats;
  const ArrayObject* const* arrays;
};

struct Piece {
  int64_t array, begin, end;
  FloatArray floats;
  // This indexes its partial sum. The array and the task both only grow along the table, so no
  // two pieces have the same sum of them, and threads need no atomics.
  int64_t slot;
};

// Calls `body` with pieces that cover every array once.
template <class Body>
void for_each_piece(const Table& table, const Body& body) {
  const int64_t* starts = table.starts;
  parallel_ranges(starts[table.count], table.grain, [&](int64_t at, int64_t end, int) {
    const int64_t task = at / table.grain;
    int64_t i = 0;
    for (int64_t step = table.count; step > 0; step /= 2) {
      while (i + step < table.count && starts[i + step] <= at) i += step;
    }
    for (; at < end; at = starts[++i]) {
      const FloatArray floats = {table.arrays[i]->data, Format(table.formats[i])};
      body(Piece{i, at - starts[i], min(end, starts[i + 1]) - starts[i], floats, i + task});
    }
  });
}

constexpr int kVectorBytes = sizeof(simd::Floats);

template <int Count>
struct Run {
  static constexpr int kCount = Count;

  template <class From, class To>
  static AMP_INLINE void load(const From* from, To* to) {
#ifdef AMP_SIMD
    if constexpr (Count > 1) {
      for (int i = 0; i < Count; i += simd::kLanes) simd::store(to + i, simd::load(from + i));
      return;
    }
#endif
    for (int i = 0; i < Count; ++i) to[i] = convert<To>(from[i]);
  }

  template <class T>
  static AMP_INLINE void store(T* to, const float* from) { load(from, to); }
  template <class T>
  static AMP_INLINE void overwrite(T* to, const float* from) { load(from, to); }

  static AMP_INLINE float* open(float* memory, float*) { return memory; }
  static AMP_INLINE void close(float* to, const float* from) {
    if (to != from) store(to, from);
  }

  // memcpy would use narrower moves, which a vector load of their result has to wait for.
  template <class T>
  static AMP_INLINE void copy_in(const T* from, T* to) {
    typedef T Vector __attribute__((vector_size(min(Count * sizeof(T), kVectorBytes)), aligned(2)));
    for (int i = 0; i < Count; i += sizeof(Vector) / sizeof(T)) {
      *reinterpret_cast<Vector*>(to + i) = *reinterpret_cast<const Vector*>(from + i);
    }
  }
  template <class T>
  static AMP_INLINE void copy_out(T* to, const T* from) { copy_in(from, to); }

  static void finish() {}
};

// A line is one cache line of 16-bit values. Working by lines keeps all of an update's streams
// moving together, which the memory system needs to reach its bandwidth.
using Line = Run<32>;
using One = Run<1>;

// Rounds into an aligned line without first reading it into the cache.
struct StreamedLine : Line {
#ifdef AMP_SIMD
  static AMP_INLINE void stream(__m128i* to, __m128i x) { _mm_stream_si128(to, x); }
  static AMP_INLINE void stream(__m256i* to, __m256i x) { _mm256_stream_si256(to, x); }

  template <class T>
  static AMP_INLINE void overwrite(T* to, const float* from) {
    for (int i = 0; i < kCount; i += simd::kLanes) {
      long long __attribute__((vector_size(sizeof(simd::Halves)))) rounded;
      simd::store(reinterpret_cast<T*>(&rounded), simd::load(from + i));
      stream(reinterpret_cast<decltype(&rounded)>(to + i), rounded);
    }
  }

  static void finish() { _mm_sfence(); }
#endif
};

// Calls body(lanes, at) on whole lines, and then on what is left, one by one.
template <class Lanes = Line, class Body>
AMP_INLINE void sweep(int64_t at, int64_t end, const Body& body) {
  for (; at + Lanes::kCount <= end; at += Lanes::kCount) body(Lanes{}, at);
  for (; at < end; ++at) body(One{}, at);
}

#define AMP_SWEPT(lanes, at) [&](auto lanes, int64_t at) __attribute__((always_inline))

double total(const double (&lanes)[Line::kCount]) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int i = 0; i < Line::kCount; ++i) sum += lanes[i];
  return sum;
}

template <Format F>
__attribute__((noinline)) double sum_of_squares(void* data, int64_t at, int64_t end) {
  double sums[Line::kCount] = {}, rest = 0;
  for (; at + Line::kCount <= end; at += Line::kCount) {
    __builtin_prefetch(reinterpret_cast<void*>(uintptr_t(data) + at * size_of(F) + 4096));
    square_lanes<Line>({data, F}, at, sums);
  }
  for (; at < end; ++at) square_lanes<One>({data, F}, at, &rest);
  return rest + total(sums);
}

// The plan and the weight are copies, which no store can alias.
template <Method M, class Lanes>
__attribute__((noinline)) void update_run(const UpdatePlan plan, const Weight weight,
                                          FloatArray gradient, int64_t at, int64_t end) {
  for (; at < end; at += Lanes::kCount) update_lanes<M, Lanes>(plan, weight, gradient, at);
}

// Updates master weights with no Lookahead or average, so that the loop has no branches.
template <Method M, class Lanes, Format F>
__attribute__((noinline)) void update_masters(UpdatePlan plan, Weight weight, FloatArray gradient,
                                              int64_t at, int64_t end) {
  plan.pull = plan.share = 0;
  weight.storage = Storage::master;
  weight.format = F;
  for (; at < end; at += Lanes::kCount) update_lanes<M, Lanes>(plan, weight, gradient, at);
  Lanes::finish();
}

template <Method M, class Lanes>
auto line_kernel(const UpdatePlan& plan, const Weight& weight) {
  if (weight.storage != Storage::master || plan.pull || plan.share) return update_run<M, Line>;
  AMP_DISPATCH_NARROW(weight.format, return update_masters<M, Lanes, F>);
}

template <Method M>
void update(const UpdatePlan& whole, const Table& gradients, const Weight* weights,
            const double* squares) {
  // From here on the state outgrows a last-level cache, so the next step would miss it anyway.
  const bool streaming = gradients.starts[gradients.count] >= 1 << 22;
  for_each_piece(gradients, [&](Piece p) {
    const Weight& weight = weights[p.array];
    const UpdatePlan plan = adapted(whole, weight, squares ? squares + 2 * p.array : nullptr);
    const int size = size_of(weight.format);
    const int64_t misaligned = -(uintptr_t(weight.working) + p.begin * size) % 64 / size;
    const int64_t first = min(p.end, p.begin + misaligned);
    const int64_t last = p.end - (p.end - first) % Line::kCount;
    update_run<M, One>(plan, weight, p.floats, p.begin, first);
    const auto lines = streaming ? line_kernel<M, StreamedLine> : line_kernel<M, Line>;
    lines(plan, weight)(plan, weight, p.floats, first, last);
    update_run<M, One>(plan, weight, p.floats, last, p.end);
  });
}

}  // namespace

AMP_EXPORT void amp_squared_norms(const Table* table, double* partial) {
  for_each_piece(*table, [&](Piece p) {
    const auto [data, format] = p.floats;
    AMP_DISPATCH_FLOAT(format, partial[p.slot] = sum_of_squares<F>(data, p.begin, p.end));
  });
}

AMP_EXPORT void amp_accumulate(const Table* table, const ArrayObject* const* sums, float factor,
                               bool first) {
  for_each_piece(*table, [&](Piece p) {
    float* to = reinterpret_cast<float*>(sums[p.array]->data);
    sweep(p.begin, p.end, AMP_SWEPT(lanes, at) {
      accumulate_lanes<decltype(lanes)>(to, p.floats, at, factor, first);
    });
  });
}

AMP_EXPORT void amp_trust_norms(const UpdatePlan* whole, const Table* gradients,
                                const Weight* weights, double (*partial)[2]) {
  if (!whole->applies) return;
  for_each_piece(*gradients, [&](Piece p) {
    const Weight weight = weights[p.array];
    const UpdatePlan plan = adapted(*whole, weight);
    double values[Line::kCount] = {}, descents[Line::kCount] = {};
    sweep(p.begin, p.end, AMP_SWEPT(lanes, at) {
      measure_lanes<decltype(lanes)>(plan, weight, p.floats, at, values, descents);
    });
    partial[p.slot][0] = total(values);
    partial[p.slot][1] = total(descents);
  });
}

AMP_EXPORT void amp_update(Method method, const UpdatePlan* plan, const Table* gradients,
                           const Weight* weights, const double* squares) {
  constexpr decltype(&update<Method::sgd>) kUpdates[] = {
      update<Method::sgd>, update<Method::momentum>, update<Method::nesterov>,
      update<Method::adam>, update<Method::lamb>, update<Method::rms>};
  if (plan->applies) kUpdates[int(method)](*plan, *gradients, weights, squares);
}

AMP_EXPORT void amp_assign_values(const Table* values, const Weight* weights) {
  for_each_piece(*values, [&](Piece p) {
    const Weight weight = weights[p.array];
    sweep(p.begin, p.end, AMP_SWEPT(lanes, at) {
      assign_lanes<decltype(lanes)>(weight, p.floats, at);
    });
  });
}

AMP_EXPORT void amp_read_values(const Table* values, const Weight* weights) {
  for_each_piece(*values, [&](Piece p) {
    const Weight weight = weights[p.array];
    sweep(p.begin, p.end, AMP_SWEPT(lanes, at) {
      read_lanes<decltype(lanes)>(weight, static_cast<float*>(p.floats.data), at);
    });
  });
}

}  // namespace amp
