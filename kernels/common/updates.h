// The optimizers' arithmetic, for one weight.
#pragma once

#include "common/scalar.h"

namespace amp {

// These two mirror amp/backends/updates.py, which says what each field is.
enum class Method : int { sgd, momentum, nesterov, adam };

struct Coefficients {
  float step_size, gradient_factor, l2, shrink;
  float beta1, one_minus_beta1, beta2, one_minus_beta2, second_correction, epsilon;
};

// Returns the new weight, and updates the moments that the method has.
template <Method M>
AMP_INLINE float updated(const Coefficients& c, float weight, float gradient, float& m, float& v) {
  float g = gradient * c.gradient_factor + c.l2 * weight;
  if constexpr (M == Method::adam) {
    m = c.beta1 * m + c.one_minus_beta1 * g;
    v = c.beta2 * v + c.one_minus_beta2 * g * g;
    g = m / (sqrtf(v) * c.second_correction + c.epsilon);
  } else if constexpr (M != Method::sgd) {
    m = c.beta1 * m + g;
    g = M == Method::nesterov ? g + c.beta1 * m : m;
  }
  return c.shrink * weight - c.step_size * g;
}

}  // namespace amp
