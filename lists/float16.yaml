# The precision of each op under float16 autocast. Each group is named for its reason.
# docs/precision.md has the rule that reads these lists.
version: 1

allow:  # operands and result in 16 bits
  # and these are where the time goes
  accumulates_in_float32: [addmm, attention, conv, conv_transpose, matmul, multi_dot]

deny:  # result in float32
  # float16 ends at 65504, which is exp(11.09), and 256 squared
  outgrows_the_range:
    [cosh, cumprod, exp, exp2, expm1, float_power, power, prod, reciprocal, sinh, square, tan]
  # float16 cannot add 1 to 2048
  accumulates: [cumsum, mean, norm, sparse_matmul, std, sum, var]
  # the gradient is 1 / x, which overflows for x under 1.5e-5
  steep_near_zero: [gammaln, log, log10, log1p, log2, logit, psi]
  # 1 - p is 0 from p = 0.9998 on, and p itself under 3e-8, so the logarithm that follows is -inf
  gives_probabilities: [erfc, ndtr, sigmoid, softmax]
  is_a_loss:
    [cross_entropy, entr, log_expit, log_ndtr, log_softmax, logaddexp, logaddexp2, logcumsumexp,
     logsumexp, rel_entr, xlog1py, xlogy]
  # the slope is unbounded at the ends of the domain
  steep_at_the_ends: [arccos, arccosh, arcsin, arctanh, erfinv, ndtri]
  # the result's error is the operands' times the condition number, or their ratio
  ill_conditioned:
    [cholesky, det, eigh, eigvalsh, expm, floor_divide, fmod, pinv, qr, remainder, slogdet, solve,
     solve_triangular, svd, svdvals]
  # the gradient divides by a standard deviation, which may be tiny
  normalises: [layer_norm, rms_norm]

follow:  # the widest operand's precision
  rounds_once: [add, deg2rad, degrees, divide, dropout, hypot, multiply, rad2deg, radians, subtract]
  computes_in_float32_inside:
    [batch_norm, clip_by_norm, fake_quantize, index_add, index_multiply, prelu]
  stays_in_range:
    [arcsinh, arctan, arctan2, cbrt, cos, erf, gelu, gelu_tanh, round, silu, sin, sqrt, tanh]
  is_exact:
    [absolute, ceil, conjugate, copysign, fabs, floor, heaviside, negative, positive, rint, sign,
     trunc]
  selects:
    [clip, concatenate, cummax, cummin, fmax, fmin, index_maximum, index_minimum, max, maximum, min,
     minimum, setitem, where]
