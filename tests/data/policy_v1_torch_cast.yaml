version: 1
dtype: bfloat16
level: O2
framework: torch
sites:
  - module: out
  - module: .
    tensor: rates
