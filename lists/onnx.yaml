# The precision of each ONNX op, in both formats. An op that is not here stays in float32.
version: 1

allow:  # operands and result in 16 bits
  accumulates_in_float32: [Conv, ConvTranspose, Einsum, Gemm, MatMul]

deny:  # result in float32
  outgrows_the_range: [Exp, Pow]

follow:  # the widest operand's precision
  rounds_once: [Add, Div, Mul, Sub]
  stays_in_range: [Tanh]
