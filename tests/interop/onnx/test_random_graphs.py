"""Whatever the graph and the policy, the written file computes exactly what the audit measured."""

import numpy as np
import onnx
import pytest

import amp
from amp.interop.onnx import convert, run
from amp.interop.onnx.emulation import Emulator, Run
from amp.interop.onnx.loading import load
from amp.interop.onnx.planner import Planner

SIZE = 66  # a matrix is then too large to be stored twice
SPELLINGS = [
    *(f"{op}({{a}})" for op in ("Tanh", "Softmax", "Transpose", "Identity", "Cast<to = 1>")),
    *(f"{op}({{a}}, {{b}})" for op in ("MatMul", "MatMul", "MatMul", "Add", "Mul", "Max")),
    "CastLike({a}, {b})",
    "Add({a}, bias)",
    "Mul({a}, tiny)",
    "Gather({a}, rows)",
    "Where(mask, {a}, {b})",
    "Cast<to = 1>(mask)",
    "ConstantOfShape<value = float[1] {{0.1}}>(shape)",
    """If(flag) <then_branch = yes () => (float[N,N] t) {{ u = MatMul({a}, {b}) t = Neg(u) }},
                 else_branch = no () => (float[N,N] t) {{ t = Identity({b}) }}>""",
]


@pytest.mark.parametrize("seed", range(60))
def test_the_file_is_valid_and_agrees_with_its_plan_bit_for_bit(seed, model, out):
    rng, names, lines = np.random.default_rng(seed), ["x", "v", "w"], []
    for i in range(12):
        a, b = rng.choice(names + names[-2:] * 3, 2)
        lines.append(f"[n{i}] h{i} = {rng.choice(SPELLINGS).format(a=a, b=b)}")
        names.append(f"h{i}")
    outputs = ", ".join(f"float[N,N] {name}" for name in ("h11", rng.choice(names[:-1])))
    x, v, w = rng.standard_normal((3, SIZE, SIZE), np.float32) / 8
    source = model(
        f"g (float[N,N] x, bool flag) => ({outputs}) {{ {' '.join(lines)} }}",
        **{"v": v, "w": w, "bias": x[0], "tiny": np.float32(1e-6), "mask": x > 0},
        rows=rng.permutation(SIZE),
        shape=np.array([SIZE, SIZE]),
    )
    policy = amp.Policy(
        rng.choice(["float16", "bfloat16"]),
        level=rng.choice(["OD", "O1", "O1", "O2"]),
        sites=[{"node": f"n{i}"} for i in rng.integers(12, size=2)],
    )
    feeds, keep = {"x": x, "flag": np.array(seed % 3 > 0)}, seed % 4 > 0
    planner = Planner(load(source).model, keep_io_types=keep)
    planned = Run(Emulator(planner.model), planner.plan(policy))(feeds)

    convert(source, out, policy=policy, keep_io_types=keep)
    onnx.checker.check_model(out, full_check=True)
    for written, item in zip(run(out, feeds).values(), planned, strict=True):
        np.testing.assert_array_equal(written.astype(np.float32), item.data)
