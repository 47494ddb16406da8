version: 2
dtype: bfloat16
level: O1
matmul: float8
sites:
  - function: rotary
    op: matmul
  - function: Model.head
    matmul: none
  - function: Linear.__call__
    op: matmul
    source: x @ self.weight
    shape: 768x3072
    matmul:
      forward: nvfp4
      weight_gradient: none
