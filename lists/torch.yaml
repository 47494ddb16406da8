# The precision of each PyTorch function under apply_policy, in both formats. It is what
# torch.autocast does on CUDA, with what it keeps in float32 on the CPU and a few more, so that a
# policy means the same on every device. A function that is not here is left to torch.autocast.
# In a model that is cast (level O2), a list decides only where float32 meets 16 bits.
version: 1

allow:  # operands and result in 16 bits
  # and these are where the time goes
  accumulates_in_float32:
    [addbmm, addmm, addmv, addr, baddbmm, bmm, chain_matmul, conv1d, conv2d, conv3d, conv_tbc,
     conv_transpose1d, conv_transpose2d, conv_transpose3d, convolution, einsum, inner, linear,
     matmul, mm, multi_dot, mv, scaled_dot_product_attention, vecdot]
  is_made_of_matmuls:
    [gru, gru_cell, lstm, lstm_cell, rnn_relu, rnn_relu_cell, rnn_tanh, rnn_tanh_cell]
  # its weight must have the dtype of its input
  sits_between_matmuls: [prelu]

deny:  # operands and result in float32
  # float16 ends at 65504, which is exp(11.09), and 256 squared
  outgrows_the_range:
    [cosh, cumprod, exp, expm1, pow, prod, reciprocal, rsqrt, sinh, softplus, square, tan]
  # float16 cannot add 1 to 2048, nor bfloat16 to 256
  accumulates:
    [cdist, cumsum, dist, frobenius_norm, matrix_norm, norm, nuclear_norm, pairwise_distance,
     pdist, sum, trace, vector_norm]
  # the gradient is 1 / x, which overflows for x under 1.5e-5
  steep_near_zero: [log, log10, log1p, log2]
  gives_probabilities: [gumbel_softmax, softmax, softmin]
  is_a_loss:
    [binary_cross_entropy, binary_cross_entropy_with_logits, cosine_embedding_loss, cross_entropy,
     ctc_loss, gaussian_nll_loss, hinge_embedding_loss, huber_loss, kl_div, l1_loss, log_softmax,
     logsumexp, margin_ranking_loss, mse_loss, multi_margin_loss, multilabel_margin_loss,
     multilabel_soft_margin_loss, nll_loss, poisson_nll_loss, smooth_l1_loss, soft_margin_loss,
     triplet_margin_loss, triplet_margin_with_distance_loss]
  # the slope is unbounded at the ends of the domain
  steep_at_the_ends: [acos, asin, erfinv]
  # the gradient divides by a norm, which may be tiny
  normalises: [cosine_similarity, group_norm, layer_norm, normalize, renorm, rms_norm]
  # 16 bits cannot tell the pixels of a large image apart
  computes_coordinates: [grid_sample, grid_sampler, grid_sampler_2d, grid_sampler_3d, interpolate]
  # torch.autocast narrows the matmuls inside these, and their results grow as powers do
  hides_matmuls: [corrcoef, cov, matrix_exp, matrix_power]
  lacks_16_bit_kernels:
    [adaptive_avg_pool3d, adaptive_max_pool3d, avg_pool3d, cholesky, cholesky_ex, cholesky_inverse,
     cholesky_solve, cond, eig, eigh, eigvals, eigvalsh, fake_quantize_per_tensor_affine, fft, fft2,
     fftn, fractional_max_pool2d, fractional_max_pool3d, geqrf, hfft, householder_product, ifft,
     ifft2, ifftn, ihfft, inv, inv_ex, inverse, irfft, irfft2, irfftn, lstsq, lu_solve, matrix_rank,
     max_pool3d, max_unpool2d, max_unpool3d, nanquantile, orgqr, ormqr, pinverse, polar, qr,
     quantile, rfft, rfft2, rfftn, solve, stft, svd, svdvals, tensorinv, tensorsolve,
     triangular_solve, view_as_complex]

follow:  # the widest operand's precision, by PyTorch's own promotion
  # PyTorch does not promote these, so their operands are cast to the widest
  needs_one_dtype:
    [addcdiv, addcmul, atan2, bilinear, cross, dot, index_add, index_copy, index_put, lerp,
     scatter_add, tensordot, vdot]
  rounds_once: [add, div, dropout, floor_divide, fmod, hypot, mul, outer, remainder, sub]
  computes_in_float32_inside:
    [adaptive_avg_pool1d, adaptive_avg_pool2d, avg_pool1d, avg_pool2d, batch_norm, instance_norm,
     local_response_norm, logaddexp, logcumsumexp, mean, nanmean, nansum, std, std_mean, var,
     var_mean]
  is_elementwise:
    [acosh, asinh, atan, atanh, celu, cos, digamma, elu, erf, erfc, exp2, gelu, glu, hardsigmoid,
     hardswish, leaky_relu, lgamma, log_sigmoid, logit, mish, selu, sigmoid, silu, sin, sinc,
     softsign, sqrt, tanh, xlogy]
  is_exact: [abs, ceil, floor, neg, round, sign, trunc]
  selects:
    [adaptive_max_pool1d, adaptive_max_pool2d, amax, amin, cat, clamp, clamp_max, clamp_min,
     hardtanh, masked_fill, max, max_pool1d, max_pool2d, maximum, min, minimum, pad, relu, relu6,
     stack, where]
