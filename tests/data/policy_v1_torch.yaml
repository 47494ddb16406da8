version: 1
dtype: float16
level: O1
framework: torch
deny: [gelu]
sites:
  - module: encoder.block.7.wo
  - module: "*.attention"
    op: matmul
    source: q @ k.mT
