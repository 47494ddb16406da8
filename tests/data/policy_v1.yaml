version: 1
dtype: bfloat16
level: O2
allow: [add]
deny:
  loses_the_angle: [cos, sin]
follow: square
sites:
  - function: rotary
    op: matmul
    source: positions @ frequencies
  - function: Router.choose
