version: 1
dtype: float16
level: O1
framework: onnx
deny: [Tanh]
sites:
  - node: /block.7/wo/MatMul
  - node: /decoder/*
    op: Gemm
