// Fused kernels are written in `Lanes`: a few vector registers of floats, treated as one value.
// Working on several registers at once hides the latency of a long chain of roundings.
#pragma once

#include "cpu/loops.h"
#include "cpu/task.h"
#include "cpu/vector.h"

namespace amp::fused {

using simd::Floats;
using simd::kLanes;

#define AMP_EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < count; ++i)

// Holds `Width` floats. The spare lanes of the last register are computed but never stored.
template <int Width>
struct Lanes {
  static constexpr int kParts = (Width + kLanes - 1) / kLanes, kSize = kParts * kLanes;
  Floats part[kParts];

  Lanes() = default;
  AMP_INLINE Lanes(float x) { AMP_EACH(i, kParts) part[i] = x - Floats{}; }

#define AMP_OPERATOR(op)                                                  \
  friend AMP_INLINE Lanes operator op(const Lanes& x, const Lanes& y) {   \
    Lanes out;                                                            \
    AMP_EACH(i, kParts) out.part[i] = x.part[i] op y.part[i];             \
    return out;                                                           \
  }
  AMP_OPERATOR(+) AMP_OPERATOR(-) AMP_OPERATOR(*) AMP_OPERATOR(/)
#undef AMP_OPERATOR

  friend AMP_INLINE Lanes operator-(const Lanes& x) {
    Lanes out;
    AMP_EACH(i, kParts) out.part[i] = -x.part[i];
    return out;
  }

  AMP_INLINE float& operator[](int i) { return reinterpret_cast<float*>(part)[i]; }
  AMP_INLINE float operator[](int i) const { return reinterpret_cast<const float*>(part)[i]; }
};

AMP_INLINE float lane(float x, int) { return x; }

template <int Width>
AMP_INLINE float lane(const Lanes<Width>& x, int i) {
  return x[i];
}

// Applies an op's scalar expression to each lane. The compiler vectorises the loop.
template <class Op, int Width, class... Operands>
AMP_INLINE Lanes<Width> map(const Operands&... operands) {
  if constexpr (Op::kIsArithmetic) {
    return Op::template apply<Lanes<Width>>(operands...);
  } else {
    Lanes<Width> out;
#pragma omp simd
    for (int i = 0; i < out.kSize; ++i) out[i] = Op::template apply<float>(lane(operands, i)...);
    return out;
  }
}

// Computes `amp::exp` to the same bits. AVX-512 has one instruction for its scaling.
template <class Op, int Width, class Operand>
AMP_INLINE Lanes<Width> map_exp(const Operand& operand) {
#if defined(AMP_SIMD) && defined(__AVX512BW__) && !defined(__clang__)
  constexpr int kAll = -1, kNotLess = 5, kSameMode = 4;
  const Floats zero = {};
  Lanes<Width> x = operand, fraction, exponent;
  AMP_EACH(i, x.kParts) {
    x.part[i] = __builtin_ia32_minps512_mask(89 - zero, x.part[i], zero, kAll, kSameMode);
  }
#pragma omp simd
  for (int i = 0; i < x.kSize; ++i) {
    const detail::Scaled e = detail::split_exp(x[i]);
    fraction[i] = e.fraction;
    exponent[i] = e.float_exponent;
  }
  AMP_EACH(i, x.kParts) {
    Floats &out = x.part[i], &scale = exponent.part[i];
    const auto remains = __builtin_ia32_cmpps512_mask(out, -104 - zero, kNotLess, kAll, kSameMode);
    out = __builtin_ia32_scalefps512_mask(fraction.part[i], scale, zero, remains, kSameMode);
  }
  return x;
#else
  return map<Op, Width>(operand);
#endif
}

// The C library's scalar function, each of its vector forms and the compiler's own evaluation of a
// constant all differ in the last bit. The backward pass recomputes values and compares them with
// saved ones, so an op that calls the library is always computed here. With `noipa` the code is
// the same whatever the caller.
template <class Op, int Count, class... Registers>
__attribute__((noinline, noipa)) Floats call_on_register(Registers... operands) {
  Lanes<kLanes> out = 0;
#pragma omp simd
  for (int i = 0; i < Count; ++i) {
    out[i] = Op::template apply<float>(reinterpret_cast<const float*>(&operands)[i]...);
  }
  return out.part[0];
}

// These stand in for `map` and for `Op::apply` if the op calls the C library.
template <class Op, int Width, class... Operands>
AMP_INLINE Lanes<Width> map_call(const Operands&... operands) {
  Lanes<Width> out;
  AMP_EACH(i, out.kParts) {
    out.part[i] = call_on_register<Op, kLanes>(Lanes<Width>(operands).part[i]...);
  }
  return out;
}

template <class Op, class... Operands>
AMP_INLINE float call(Operands... operands) {
#ifdef AMP_VECTOR
  return map_call<Op, 1>(operands...)[0];
#else
  return call_on_register<Op, 1>(Lanes<1>(operands).part[0]...)[0];
#endif
}

// Returns `x` with `y` in its spare lanes.
template <int Width>
AMP_INLINE Lanes<Width> padded(Lanes<Width> x, float y) {
  if constexpr (Width % kLanes != 0) {
    Floats position;
    AMP_EACH(i, kLanes) position[i] = i;
    Floats& last = x.part[x.kParts - 1];
    last = position < float(Width % kLanes) ? last : y - Floats{};
  }
  return x;
}

// Folds `x`, which may be the narrower end of a row, into the running results.
template <class Op, int Width, int Narrower>
AMP_INLINE void fold(Lanes<Width>& running, const Lanes<Narrower>& x) {
  Lanes<Narrower> some;
  AMP_EACH(i, some.kParts) some.part[i] = running.part[i];
  some = map<Op, Narrower>(some, padded(x, Op::identity()));
  AMP_EACH(i, some.kParts) running.part[i] = some.part[i];
}

template <class Op, int Width>
AMP_INLINE float folded(const Lanes<Width>& running) {
  Lanes<kLanes> total, other;
  total.part[0] = running.part[0];
  AMP_EACH(i, running.kParts - 1) {
    other.part[0] = running.part[i + 1];
    total = map<Op, kLanes>(total, other);
  }
#pragma GCC unroll 4
  for (int gap = kLanes / 2; gap > 0; gap /= 2) {
    AMP_EACH(i, kLanes) other.part[0][i] = total.part[0][i ^ gap];
    total = map<Op, kLanes>(total, other);
  }
  return total.part[0][0];
}

// These widen `kLanes` elements into one register, and store one that is already rounded to `T`.
template <class T>
AMP_INLINE Floats load_vector(const T* from) {
#ifdef AMP_SIMD
  if constexpr (sizeof(T) > 1) return simd::load(from);
#endif
  Lanes<kLanes> x;
#pragma omp simd
  for (int i = 0; i < kLanes; ++i) x[i] = widen(from[i]);
  return x.part[0];
}

template <class T>
AMP_INLINE void store_vector(T* to, Floats x) {
#ifdef AMP_SIMD
  if constexpr (std::is_same_v<T, BFloat16>) return simd::write(to, simd::truncate(simd::Words(x) >> 16));
  if constexpr (sizeof(T) > 1) return simd::store(to, x);
#endif
  AMP_EACH(i, kLanes) to[i] = narrow<T>(x[i]);
}

template <int Width, class T>
AMP_INLINE Lanes<Width> load(const T* from) {
  Lanes<Width> x;
  AMP_EACH(i, Width / kLanes) x.part[i] = load_vector(from + i * kLanes);
  if constexpr (constexpr int kLeft = Width % kLanes; kLeft != 0) {
    T end[kLanes] = {};
    memcpy(end, from + Width - kLeft, kLeft * sizeof(T));
    x.part[x.kParts - 1] = load_vector(end);
  }
  return x;
}

template <int Width, class T>
AMP_INLINE void store(T* to, const Lanes<Width>& x) {
  AMP_EACH(i, Width / kLanes) store_vector(to + i * kLanes, x.part[i]);
  if constexpr (constexpr int kLeft = Width % kLanes; kLeft != 0) {
    T end[kLanes];
    store_vector(end, x.part[x.kParts - 1]);
    memcpy(to + Width - kLeft, end, kLeft * sizeof(T));
  }
}

// These load and store elements that are not adjacent. `at(i)` is the address of the `i`th.
template <int Width, class At>
AMP_INLINE Lanes<Width> gather(At at) {
  std::remove_const_t<std::remove_pointer_t<decltype(at(0))>> packed[Width];
#pragma GCC unroll 8
  for (int i = 0; i < Width; ++i) packed[i] = *at(i);
  return load<Width>(packed);
}

template <int Width, class At>
AMP_INLINE void scatter(At at, const Lanes<Width>& x) {
  std::remove_pointer_t<decltype(at(0))> packed[Width];
  store(packed, x);
#pragma GCC unroll 8
  for (int i = 0; i < Width; ++i) *at(i) = packed[i];
}

#ifdef AMP_SIMD
// Rounds to bfloat16. A NaN must have its low half clear, or a carry could make a number of it.
AMP_INLINE Floats round_to_high_half(Floats x) {
  using simd::Words;
#if defined(__AVX512BW__) && !defined(__clang__)
  // Half a unit is added, except to a tie that is even already. GCC does not find the masked form.
  const simd::Ints ints = simd::Ints(x), none = {};
  const auto carries = __builtin_ia32_ptestmd512(ints, none + 0x17fff, -1);
  return Floats(Words(__builtin_ia32_paddd512_mask(ints, none + 0x8000, ints, carries)) & ~0xffffu);
#else
  return Floats(shift_to_nearest_even<16>(Words(x)) << 16);
#endif
}
#endif

// Rounds to the format `T`, and returns the result as floats. `HasShortNans` says that any NaN
// fits in bfloat16, as it does after arithmetic on bfloat16 operands. That saves a test.
template <class T, bool HasShortNans = false, int Width>
AMP_INLINE Lanes<Width> rounded(Lanes<Width> x) {
  AMP_EACH(i, x.kParts) {
    Floats& part = x.part[i];
    if constexpr (std::is_same_v<T, Boolean>) {
      part = part != 0 ? 1 - Floats{} : Floats{};
    } else {
#ifdef AMP_SIMD
      if constexpr (std::is_same_v<T, Float16>) part = simd::from_float16(simd::to_float16(part));
      else if constexpr (HasShortNans) part = round_to_high_half(part);
      else part = part != part ? NAN - Floats{} : round_to_high_half(part);
#else
      AMP_EACH(j, kLanes) part[j] = widen(narrow<T>(part[j]));
#endif
    }
  }
  return x;
}

template <int Width>
using WidthOf = std::integral_constant<int, Width>;

// Calls body(column, width) for each tile of the task's columns. The last may be `Tail` wide.
template <int Tile, int Tail, bool HasWholeTiles, class Body>
AMP_INLINE void along_row(const Task& task, const Body& body) {
  int64_t column = task.first_column;
  const int64_t end = task.end_column;
  if constexpr (HasWholeTiles) {
#pragma GCC unroll 1
    for (; column + Tile <= end; column += Tile) body(column, WidthOf<Tile>());
  }
  if constexpr (Tail != 0) {
    if (column < end) body(column, WidthOf<Tail>());
  }
}

}  // namespace amp::fused
