// The optimizers' arithmetic, on a few neighbouring weights at a time.
//
// A target says how they move, with a type `Lanes` that has `kCount` and these functions:
//   load(const T*, float*), store(T*, const float*)   widen and round any float format
//   overwrite(T*, const float*)                       a store to memory that was not just read
//   open(float*, float* buffer), close(float*, const float*)
//                                                     work on floats in a buffer, or where they are
//   copy_in(const T*, T*), copy_out(T*, const T*)     move 16-bit integers
// Formats and storage are chosen at run time: the branches are the same all along an array, and
// cost nothing beside the memory traffic.
#pragma once

#include "common/planning.h"

#ifdef __CUDACC_RTC__
#define AMP_EACH_LANE(i) _Pragma("unroll") for (int i = 0; i < Lanes::kCount; ++i)
#else
#define AMP_EACH_LANE(i) _Pragma("omp simd") for (int i = 0; i < Lanes::kCount; ++i)
#endif

namespace amp {

// These mirror amp/backends/updates.py, which writes each field as a little-endian 64-bit word.
enum class Storage : long long { float32, master, kahan, stochastic };

struct Weight {
  void *working, *backing;
  float *first_moment, *second_moment, *gradient_mean, *slow, *open_window, *closed_window;
  Storage storage;
  long long decays, position;
  Format format;
};

// A contiguous array in any float format.
struct FloatArray {
  void* data;
  Format format;
};

// Returns one weight's descent per unit of `step_size`, and updates the method's moments.
template <Method M>
AMP_INLINE float descent(const UpdatePlan& p, float weight, float gradient, float& m, float& v) {
  const float g = gradient * p.gradient_factor + p.l2 * weight;
  if constexpr (M == Method::sgd) {
    return g;
  } else if constexpr (M == Method::momentum || M == Method::nesterov) {
    m = p.beta1 * m + g;
    return M == Method::nesterov ? g + p.beta1 * m : m;
  } else {
    const float mean = p.beta1 * m + p.one_minus_beta1 * g;
    const float square = p.beta2 * v + p.one_minus_beta2 * g * g;
    const float ratio = mean / (sqrtf(square) * p.second_correction + p.epsilon);
    m = mean;
    v = square;
    return M == Method::lamb ? ratio * p.first_correction + p.decay * weight : ratio;
  }
}

AMP_INLINE float blend(float from, float to, float share) {
  return share == 1 ? to : from + share * (to - from);
}

// Adapts the plan to one array. For Lamb, `squares` has its value's and descent's squared norms.
AMP_INLINE UpdatePlan adapted(UpdatePlan plan, const Weight& weight,
                              const double* squares = nullptr) {
  if (!weight.decays) {
    plan.l2 = plan.decay = 0;
    plan.shrink = 1;
  }
  if (squares && (plan.decay != 0 || plan.always_adapt) && squares[0] > 0 && squares[1] > 0) {
    plan.step_size = float(plan.step_size * sqrt(squares[0] / squares[1]));
  }
  return plan;
}

template <class Lanes>
AMP_INLINE void load_floats(FloatArray from, long long at, float* x) {
  AMP_DISPATCH_FLOAT(from.format, Lanes::load((const T*)from.data + at, x));
}

template <class Lanes, class Half>
AMP_INLINE void add_errors(const unsigned short* rounded, const short* error, float* x) {
  AMP_EACH_LANE(i) x[i] = contract((unsigned(rounded[i]) << 16) + error[i], Half{});
}

template <class Lanes>
AMP_INLINE void load_compensated(const Weight& w, long long at, float* x) {
  unsigned short rounded[Lanes::kCount];
  short error[Lanes::kCount];
  Lanes::copy_in((const unsigned short*)w.working + at, rounded);
  Lanes::copy_in((const short*)w.backing + at, error);
  AMP_DISPATCH_NARROW(w.format, add_errors<Lanes, T>(rounded, error, x));
}

template <class Lanes>
AMP_INLINE float* open_value(const Weight& w, long long at, float* buffer) {
  if (w.storage == Storage::master) return Lanes::open((float*)w.backing + at, buffer);
  if (w.storage == Storage::float32) return Lanes::open((float*)w.working + at, buffer);
  if (w.storage == Storage::kahan) load_compensated<Lanes>(w, at, buffer);
  else load_floats<Lanes>({w.working, w.format}, at, buffer);
  return buffer;
}

// Without a `key`, even stochastic storage rounds to nearest.
template <class Lanes, class Half>
AMP_INLINE void store_half(const Weight& w, long long at, const float* x, const unsigned* key) {
  unsigned short rounded[Lanes::kCount];
  if (w.storage == Storage::kahan) {
    short error[Lanes::kCount];
    AMP_EACH_LANE(i) {
      const unsigned bits = extend(x[i], Half{}), high = shift_to_nearest_even<16>(bits);
      rounded[i] = high;
      error[i] = rounding_error(bits, high);
    }
    Lanes::copy_out((short*)w.backing + at, error);
  } else if (w.storage == Storage::stochastic && key) {
    const unsigned position = unsigned(w.position + at);
    AMP_EACH_LANE(i) rounded[i] = round_at_random(extend(x[i], Half{}), *key, position + i);
  } else {
    if (w.storage == Storage::master) Lanes::close((float*)w.backing + at, x);
    return Lanes::overwrite((Half*)w.working + at, x);
  }
  Lanes::copy_out((unsigned short*)w.working + at, rounded);
}

template <class Lanes>
AMP_INLINE void store_value(const Weight& w, long long at, const float* x, const unsigned* key) {
  if (w.storage == Storage::float32) return Lanes::close((float*)w.working + at, x);
  AMP_DISPATCH_NARROW(w.format, store_half<Lanes, T>(w, at, x, key));
}

// Moves the values `x` by SGD or Adam, or one of their variants.
template <Method M, class Lanes>
AMP_INLINE void descend(const UpdatePlan& p, const Weight& w, long long at, float* x, float* g) {
  constexpr int kMoments = M == Method::sgd ? 0 : M < Method::adam ? 1 : 2;
  float first[Lanes::kCount], second[Lanes::kCount];
  float* m = kMoments > 0 ? Lanes::open(w.first_moment + at, first) : first;
  float* v = kMoments > 1 ? Lanes::open(w.second_moment + at, second) : second;
  AMP_EACH_LANE(i) {
    const float weight = x[i];
    x[i] = p.shrink * weight - p.step_size * descent<M>(p, weight, g[i], m[i], v[i]);
  }
  if constexpr (kMoments > 0) Lanes::close(w.first_moment + at, m);
  if constexpr (kMoments > 1) Lanes::close(w.second_moment + at, v);
}

// Moves them by RMSprop or Adagrad. It is centred, and has momentum, if the weight has that state.
template <class Lanes>
AMP_INLINE void descend_by_rms(const UpdatePlan& p, const Weight& w, long long at, float* x,
                               float* g) {
  float buffer[Lanes::kCount], square[Lanes::kCount];
  float* v = Lanes::open(w.second_moment + at, buffer);
  AMP_EACH_LANE(i) {
    g[i] = g[i] * p.gradient_factor + p.l2 * x[i];
    square[i] = v[i] = p.beta2 * v[i] + p.one_minus_beta2 * g[i] * g[i];
  }
  Lanes::close(w.second_moment + at, v);
  if (w.gradient_mean) {
    float* mean = Lanes::open(w.gradient_mean + at, buffer);
    AMP_EACH_LANE(i) {
      mean[i] += p.one_minus_beta2 * (g[i] - mean[i]);
      const float variance = square[i] - mean[i] * mean[i];
      square[i] = variance < 0 ? 0 : variance;  // Rounding can make it negative.
    }
    Lanes::close(w.gradient_mean + at, mean);
  }
  AMP_EACH_LANE(i) g[i] /= sqrtf(square[i]) + p.epsilon;
  if (w.first_moment) {
    float* m = Lanes::open(w.first_moment + at, buffer);
    AMP_EACH_LANE(i) g[i] = m[i] = p.beta1 * m[i] + g[i];
    Lanes::close(w.first_moment + at, m);
  }
  AMP_EACH_LANE(i) x[i] = p.shrink * x[i] - p.step_size * g[i];
}

// Unscales, clips, updates, averages and rounds.
template <Method M, class Lanes>
AMP_INLINE void update_lanes(const UpdatePlan& p, const Weight& w, FloatArray gradient,
                             long long at) {
  float first[Lanes::kCount], value[Lanes::kCount], g[Lanes::kCount];
  float* x = open_value<Lanes>(w, at, value);
  load_floats<Lanes>(gradient, at, g);
  if constexpr (M == Method::rms) descend_by_rms<Lanes>(p, w, at, x, g);
  else descend<M, Lanes>(p, w, at, x, g);
  if (p.pull != 0) {
    float* slow = Lanes::open(w.slow + at, first);
    AMP_EACH_LANE(i) x[i] = slow[i] = blend(slow[i], x[i], p.pull);
    Lanes::close(w.slow + at, slow);
  }
  if (p.share != 0) {
    float* mean = Lanes::open(w.open_window + at, first);
    AMP_EACH_LANE(i) mean[i] = blend(mean[i], x[i], p.share);
    Lanes::close(w.open_window + at, mean);
    if (p.closes) Lanes::store(w.closed_window + at, mean);
  }
  store_value<Lanes>(w, at, x, &p.key);
}

// Adds, lane by lane, the squares of the values and of the descent that Lamb is about to take.
template <class Lanes>
AMP_INLINE void measure_lanes(const UpdatePlan& p, const Weight& w, FloatArray gradient,
                              long long at, double* values, double* descents) {
  float m[Lanes::kCount], v[Lanes::kCount], value[Lanes::kCount], g[Lanes::kCount];
  Lanes::load(w.first_moment + at, m);
  Lanes::load(w.second_moment + at, v);
  const float* x = open_value<Lanes>(w, at, value);
  load_floats<Lanes>(gradient, at, g);
  AMP_EACH_LANE(i) {
    const double d = descent<Method::lamb>(p, x[i], g[i], m[i], v[i]);
    values[i] += double(x[i]) * x[i];
    descents[i] += d * d;
  }
}

// In double precision no finite float's square overflows, and every one is exact.
template <class Lanes>
AMP_INLINE void square_lanes(FloatArray from, long long at, double* sums) {
  float x[Lanes::kCount];
  load_floats<Lanes>(from, at, x);
  AMP_EACH_LANE(i) sums[i] += double(x[i]) * x[i];
}

template <class Lanes>
AMP_INLINE void accumulate_lanes(float* sums, FloatArray from, long long at, float factor,
                                 bool first) {
  float x[Lanes::kCount], sum[Lanes::kCount];
  load_floats<Lanes>(from, at, x);
  AMP_EACH_LANE(i) x[i] *= factor;
  if (!first) {
    Lanes::load(sums + at, sum);
    AMP_EACH_LANE(i) x[i] += sum[i];
  }
  Lanes::store(sums + at, x);
}

template <class Lanes>
AMP_INLINE void assign_lanes(const Weight& w, FloatArray from, long long at) {
  float x[Lanes::kCount];
  load_floats<Lanes>(from, at, x);
  store_value<Lanes>(w, at, x, nullptr);
}

template <class Lanes>
AMP_INLINE void read_lanes(const Weight& w, float* to, long long at) {
  float buffer[Lanes::kCount];
  Lanes::store(to + at, open_value<Lanes>(w, at, buffer));
}

}  // namespace amp
