import gpt
import numpy as np
import pytest

import amp
from amp.passes.casts import insert_casts


def mixed(params, x, positions):
    h = x @ params["w"] + params["b"]
    for _ in range(2):
        h = np.tanh(h @ params["w"].T / np.sqrt(4))
    with amp.keep_fp32():
        logits = h @ params["w"]
    masked = np.where(h > 0, h, -1e9) + positions[:, None]
    return amp.ops.softmax(masked).astype(np.float16) * h, logits.argmax(-1), h @ np.ones((4, 1))


def arguments(model):
    rng = np.random.default_rng(0)
    if model is mixed:
        params = {"w": rng.random((4, 4), np.float32), "b": rng.random(4, np.float32)}
        return params, rng.random((3, 4)), np.arange(3)
    return gpt.init(rng), *rng.integers(256, size=(2, 1, 4))


def outline(graph):
    """Each op, with the types of what it reads and what it gives."""
    ops = [(n.op.name, [x.type for x in n.inputs], n.output.type) for n in graph.nodes]
    return sorted(ops), [value.type for value in graph.outputs]


@pytest.mark.parametrize("model", [mixed, gpt.loss])
@pytest.mark.parametrize(
    "policy",
    [
        amp.Policy("float16"),
        amp.Policy("bfloat16", level="OD"),
        amp.Policy("bfloat16", level="O2", allow="add", deny="tanh"),
        amp.Policy(
            sites=[{"function": "attention", "op": "divide"}, {"function": "mixed", "op": "tanh"}]
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:the policy's site entry")
def test_the_pass_decides_as_eager_execution_does(model, policy):
    baseline = amp.make_graph(amp.autocast("float32")(model))(*arguments(model))
    eager = amp.make_graph(amp.autocast(policy=policy)(model))(*arguments(model))
    assert outline(insert_casts(baseline, policy)) == outline(eager) != outline(baseline)
