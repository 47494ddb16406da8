# The precision of each ONNX op, in float16 and in bfloat16. Each group is named for its reason.
# An op that is in no list stays float32, and so does one whose schema does not take the format.
# docs/onnx.md has the rest.
version: 1

allow:  # operands and result in 16 bits
  # and these are where the time goes
  accumulates_in_float32: [Attention, Conv, ConvTranspose, Einsum, Gemm, MatMul]

deny:  # in float32
  # float16 ends at 65504, which is exp(11.09), and 256 squared
  outgrows_the_range: [Cosh, Exp, Pow, Reciprocal, ReduceProd, Sinh, Softplus, Tan]
  # float16 cannot add 1 to 2048, nor bfloat16 to 256
  accumulates:
    [CumSum, DFT, GlobalLpPool, LpPool, ReduceL1, ReduceL2, ReduceMean, ReduceSum, ReduceSumSquare,
     STFT]
  # a logarithm stands for its exponential, so its absolute error is what counts
  needs_absolute_precision: [Log, ReduceLogSum]
  # 1 - p is 0 for p near 1, so the logarithm that follows is -inf
  gives_probabilities: [Sigmoid, Softmax]
  is_a_loss: [LogSoftmax, NegativeLogLikelihoodLoss, ReduceLogSumExp, SoftmaxCrossEntropyLoss]
  # the slope is unbounded at the ends of the domain
  steep_at_the_ends: [Acos, Acosh, Asin, Atanh]
  # the result's error is the operands' times the condition number, or their ratio
  ill_conditioned: [Det, Mod]
  # a runtime may spell these out in the operand's type, and then the square overflows
  normalises:
    [GroupNormalization, InstanceNormalization, LRN, LayerNormalization, LpNormalization,
     MeanVarianceNormalization, RMSNormalization]
  # a runtime rounds the state at every step, which rounding the result once does not predict
  carries_a_state: [GRU, LSTM, RNN]
  # bfloat16 cannot tell pixel 256 from pixel 257
  reads_coordinates: [AffineGrid, DeformConv, GridSample, MaxRoiPool, RoiAlign]

follow:  # the widest operand's precision
  rounds_once: [Add, Div, Dropout, Mean, Mul, Sub, Sum]
  # a scatter that adds or multiplies counts as CumSum
  computes_in_float32_inside:
    [AveragePool, BatchNormalization, GlobalAveragePool, PRelu, Resize, RotaryEmbedding,
     ScatterElements, ScatterND, Upsample]
  stays_in_range:
    [Asinh, Atan, Celu, Cos, Elu, Erf, Gelu, HardSigmoid, HardSwish, LeakyRelu, Mish, Selu, Sin,
     Softsign, Sqrt, Swish, Tanh]
  is_exact: [Abs, Ceil, Floor, Neg, Round, Sign]
  selects: [Clip, GlobalMaxPool, Max, MaxPool, Min, ReduceMax, ReduceMin, Relu, TopK]
  # the result is not a float, and no operand is narrowed
  inspects:
    [ArgMax, ArgMin, Equal, Greater, GreaterOrEqual, IsNaN, Less, LessOrEqual, NonZero, Shape, Size]
  # a cast gives the same result on either side of these, so it goes where fewer are needed
  moves_values:
    [Compress, Concat, DepthToSpace, Expand, Flatten, Gather, GatherElements, GatherND, Identity,
     Pad, Reshape, Slice, SpaceToDepth, Split, Squeeze, Tile, Transpose, Trilu, Unsqueeze, Where]
