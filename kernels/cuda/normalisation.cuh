// Softmax, the norms and cross entropy, and their gradients. Each takes expressions over one row
// and gives one, or a number. amp/primitives/normalisation.py has the same formulas in NumPy.
#pragma once

#include "cuda/row.cuh"
#include "cuda/walk.cuh"

namespace amp {

// This row of a matrix, whose strides are listed innermost first.
template <class Row, class T>
AMP_INLINE auto row_of(const Row& row, const Tensor<const T, 2>& x) {
  return row.read(x.data + row.index * x.strides[1], x.strides[0]);
}

template <class Row>
AMP_INLINE auto row_of(const Row& row, float constant) {
  return row.read(constant);
}

// An operand that has one value for each row.
template <class Row, class T>
AMP_INLINE T value_of(const Row& row, const Tensor<const T, 2>& x) {
  return x.data[row.index * x.strides[1]];
}

template <class Row>
AMP_INLINE float value_of(const Row&, float constant) {
  return constant;
}

template <class Row, class X>
AMP_INLINE float mean(const Row& row, const X& x) {
  return row.fold(Sum(), x) / float(row.length);
}

template <class Row, class X, class Y>
AMP_INLINE auto product(const Row& row, const X& x, const Y& y) {
  return row.map([](float x, float y) { return x * y; }, x, y);
}

template <class Row, class X>
AMP_INLINE auto minus(const Row& row, const X& x, float amount) {
  return row.map([=](float x) { return x - amount; }, x);
}

template <class Row, class X>
AMP_INLINE auto times(const Row& row, const X& x, float factor) {
  return row.map([=](float x) { return x * factor; }, x);
}

template <class Row, class X>
AMP_INLINE auto exponentials(const Row& row, const X& x, float top) {
  return row.map([=](float x) { return amp::exp(x - top); }, x);
}

template <class Row, class X>
AMP_INLINE auto softmax(const Row& row, const X& input) {
  const auto x = row.keep(input);
  const auto e = row.keep(exponentials(row, x, row.fold(Max(), x)));
  return times(row, e, 1 / row.fold(Sum(), e));
}

template <class Row, class G, class Y>
AMP_INLINE auto softmax_vjp(const Row& row, const G& cotangent, const Y& result) {
  const auto g = row.keep(cotangent);
  const auto y = row.keep(result);
  return product(row, y, minus(row, g, row.fold(Sum(), product(row, g, y))));
}

template <class Row, class X>
AMP_INLINE auto log_softmax(const Row& row, const X& input) {
  const auto x = row.keep(input);
  const float top = row.fold(Max(), x);
  return minus(row, minus(row, x, top), amp::log(row.fold(Sum(), exponentials(row, x, top))));
}

template <class Row, class G, class X>
AMP_INLINE auto log_softmax_vjp(const Row& row, const G& cotangent, const X& x) {
  const auto g = row.keep(cotangent);
  const float total = row.fold(Sum(), g);
  return row.map([=](float g, float p) { return g - p * total; }, g, softmax(row, x));
}

// The loss of one row. `picked` is its target's logit.
template <class Row, class X>
AMP_INLINE float cross_entropy(const Row& row, const X& input, float picked, bool counted) {
  const auto x = row.keep(input);
  const float top = row.fold(Max(), x), total = row.fold(Sum(), exponentials(row, x, top));
  return counted ? amp::log(total) - (picked - top) : 0;
}

template <class Row, class X>
AMP_INLINE auto cross_entropy_vjp(const Row& row, float g, const X& x, Index target, bool counted) {
  const auto slope = [=](float p, Index at) { return counted ? g * (p - (at == target)) : 0; };
  return row.map(slope, softmax(row, x), row.columns());
}

// Layer norm is RMS norm of the centred row. Centring first keeps the variance from cancelling.
template <bool Centres, class Row, class X>
AMP_INLINE auto centred(const Row& row, const X& x) {
  return minus(row, x, Centres ? mean(row, x) : 0.0f);
}

template <class Row, class X>
AMP_INLINE float inverse_rms(const Row& row, const X& x, float epsilon) {
  return 1 / sqrtf(mean(row, row.map([](float x) { return x * x; }, x)) + epsilon);
}

template <bool Centres, class Row, class X, class Weight>
AMP_INLINE auto norm(const Row& row, const X& input, const Weight& weight, float epsilon) {
  const auto x = centred<Centres>(row, row.keep(input));
  return product(row, times(row, x, inverse_rms(row, x, epsilon)), weight);
}

template <class Row, class X, class Weight, class Bias>
AMP_INLINE auto layer_norm(const Row& row, const X& x, const Weight& weight, const Bias& bias,
                           float epsilon) {
  return row.map([](float y, float b) { return y + b; }, norm<true>(row, x, weight, epsilon), bias);
}

template <bool Centres, class Row, class G, class X, class Weight>
AMP_INLINE auto norm_vjp(const Row& row, const G& cotangent, const X& input, const Weight& weight,
                         float epsilon) {
  const auto g = row.keep(product(row, cotangent, weight));
  const auto x = centred<Centres>(row, row.keep(input));
  const float factor = inverse_rms(row, x, epsilon);
  const auto unit = times(row, x, factor);
  const float along = mean(row, product(row, g, unit));
  const auto across = [=](float g, float unit) { return (g - unit * along) * factor; };
  return centred<Centres>(row, row.map(across, g, unit));
}

}  // namespace amp
