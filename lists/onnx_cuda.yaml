# The standard ONNX ops that onnxruntime's CUDA provider has a 16-bit kernel for, by opset.
# "7-21" means opsets 7 to 21, and "13-" means 13 and later. amp converts no opset below 7.
# A kernel may take a format that the op's schema does not, and a node needs both.
#
# Source: the kernel registry of onnxruntime-gpu 1.32.0 (Microsoft, MIT licence),
# from which onnxruntime generates its docs/OperatorKernels.md.
# tests/interop/onnx/write_cuda_table.py prints this file.
version: 1

float16:
  7-9: [Affine, Crop, DynamicSlice, ImageScaler, ParametricSoftplus, ScaledTanh, Upsample]
  7-21: [Dropout, Elu, InstanceNormalization, MaxPool, Selu, ThresholdedRelu]
  7-27: [ReduceLogSum, ReduceLogSumExp]
  7-: [Abs, Add, ArgMax, ArgMin, AveragePool, BatchNormalization, Cast, Ceil, Concat, Conv,
    ConvTranspose, Cos, DepthToSpace, Div, Exp, Flatten, Floor, GRU, Gather, Gemm,
    GlobalAveragePool, GlobalMaxPool, Greater, HardSigmoid, Identity, If, LRN, LSTM,
    LayerNormalization, LeakyRelu, Less, Log, LogSoftmax, Loop, LpNormalization, MatMul, Max,
    MemcpyFromHost, MemcpyToHost, Min, Mul, Neg, PRelu, Pad, Pow, RNN, RandomNormal,
    RandomNormalLike, RandomUniform, RandomUniformLike, Reciprocal, ReduceL1, ReduceL2, ReduceMax,
    ReduceMean, ReduceMin, ReduceProd, ReduceSum, ReduceSumSquare, Relu, Reshape, Shape, Sigmoid,
    SimplifiedLayerNormalization, Sin, Size, Slice, Softmax, Softplus, Softsign, SpaceToDepth,
    Split, Sqrt, Squeeze, Sub, Sum, Tanh, Tile, TopK, Transpose, Unsqueeze]
  8-: [Expand, Scan]
  9-10: [Scatter]
  9-: [Compress, ConstantOfShape, Erf, IsNaN, NonZero, Shrink, Where]
  10-: [Mod, Resize, ReverseSequence]
  11-: [Equal, GatherElements, GatherND, OneHot, Round, ScatterElements, ScatterND, SequenceAt,
    SequenceConstruct]
  12-: [Clip, Einsum, GreaterOrEqual, LessOrEqual]
  13-: [Sign]
  14-: [CumSum, HardSwish, Trilu]
  16-: [RoiAlign]
  19-27: [DequantizeLinear, QuantizeLinear]
  19-: [DeformConv]
  20-: [Gelu, IsInf]
  23-24: [Attention]
  23-: [RMSNormalization, RotaryEmbedding]
  24-: [TensorScatter]

bfloat16:
  7-9: [DynamicSlice]
  7-: [Cast, Concat, Flatten, Gather, Identity, If, LayerNormalization, Loop, Max, MemcpyFromHost,
    MemcpyToHost, Min, Pad, RandomNormalLike, RandomUniformLike, ReduceMean, Reshape, Shape,
    SimplifiedLayerNormalization, Size, Slice, Split, Squeeze, Sum, Transpose, Unsqueeze]
  8-: [Expand, Scan]
  9-10: [Scatter]
  9-: [Compress, ConstantOfShape]
  10-: [ReverseSequence]
  11-: [GatherElements, ScatterElements, ScatterND, SequenceAt, SequenceConstruct]
  13-21: [Dropout]
  13-: [Abs, Add, ArgMax, ArgMin, Div, Erf, Exp, GatherND, Gemm, IsNaN, MatMul, Mod, Mul, Neg, Pow,
    ReduceSum, Relu, Sigmoid, Sign, Softmax, Sqrt, Sub, Tanh, Tile]
  14-: [Trilu]
  16-: [Where]
  20-: [Gelu, IsInf]
  22-: [AveragePool, Conv, Cos, DeformConv, HardSigmoid, HardSwish, LpNormalization, RandomNormal,
    RandomUniform, RoiAlign, Sin, Softplus, Softsign]
  23-24: [Attention]
  23-: [RMSNormalization, RotaryEmbedding]
  24-: [TensorScatter, TopK]
  28-: [OneHot]
