"""Data parallelism and sharding. Each check runs on every rank, beside one process's run."""

import copy
import itertools
import tracemalloc
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import amp
from amp import backends
from amp.base import trees
from amp.distributed import links, shards
from amp.optim import SGD, Adagrad, Adam, AdamW, Lamb, Lookahead, ModelAverage, Muon, RMSprop
from amp.optim.monitor import log
from tests.distributed.launch import barrier
from tests.numerics import BF16, relative_l2
from tests.optim.runs import MODES

SHAPES = {"w": (33, 21), "v": (7, 19), "b": (150,), "kept": (9, 9), "empty": (0, 2), "scalar": ()}
RULES = [
    SGD(0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
    AdamW(lambda step: 0.05 / (1 + step)),
    ModelAverage(Lookahead(Lamb(0.1), k=2), min_window=2),
    {"w": ModelAverage(RMSprop(0.1, momentum=0.5)), "b": Adagrad(), "*": Lamb(0.1)},
]


def tree(seed, xp=np):
    rng = np.random.default_rng(seed)
    arrays = {name: xp.asarray(rng.standard_normal(shape)) for name, shape in SHAPES.items()}
    return arrays | {"tied": arrays["v"], "stats": xp.asarray(rng.random(3)), "n": xp.array(seed)}


def new(rule, comm, shard=False, xp=np, **options):
    """Every rank offers other weights."""
    scaler = amp.LossScaler(8, incr_every_n_steps=2)
    settings = {"scaler": scaler, "clip_norm": 3, "keep_fp32": "kept", "no_decay": "b"} | options
    params = tree(comm.rank if comm else 0, xp)
    return amp.MixedPrecision(rule, params, frozen="stats", comm=comm, shard=shard, **settings)


def gradients(call, comm, xp=np):
    """Their mean over 1, 2, 3 or 4 ranks is the same. The third call overflows on one rank."""
    rank, size = (comm.rank, comm.size) if comm else (0, 1)
    rng, grads = np.random.default_rng(call), dict.fromkeys(("tied", "stats", "n"))
    for name, shape in SHAPES.items():
        mean, spread = rng.integers(1, 9, (2, *shape)) * rng.choice([-3, 3], (2, *shape))
        grads[name] = np.array(mean + spread * (2 * rank + 1 - size), np.float16)
    if call == 2 and rank == size - 1:
        grads["w"][-1, -1] = np.inf
    return {name: g if g is None else xp.asarray(g) for name, g in grads.items()}


def train(opt, comm, calls, xp=np):
    steps = [opt.step(gradients(call, comm, xp), scaled=True) for call in calls]
    return [(s.applied, s.skipped, s.scale, s.nonfinite, s.grad_norm) for s in steps]


def bits(*things):
    return [(x.dtype, x.shape, x.tobytes()) for x in trees.flatten(things)[0]]


def assert_same_on_every_rank(comm, *things):
    ours = np.frombuffer(b"".join(x.tobytes() for x in trees.flatten(things)[0]), np.uint8)
    firsts = ours.copy()
    links.Mpi(comm).broadcast(firsts, 0)
    assert (firsts == ours).all()


def assert_close(got, expected, tolerance):
    for x, y in zip(trees.flatten(got)[0], trees.flatten(expected)[0], strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert not np.any(y) or relative_l2(x, y) <= tolerance


def assert_same_steps(got, expected):
    assert [step[:-1] for step in got] == [step[:-1] for step in expected]
    norms = (np.array([step[-1] for step in steps], float) for steps in (got, expected))
    np.testing.assert_allclose(*norms, rtol=1e-6)


def check_every_mode_and_rule_follows_one_process(comm, _):
    """A stochastic weight that drew other bits would be 1e-3 off, in half of its elements."""
    cases = itertools.product(MODES, RULES)
    for i, ((dtype, weights), rule) in enumerate(cases):
        options = {"dtype": dtype, "weights": weights, "accumulate": 1 + (i + i // 4) % 2}
        with (
            mock.patch.object(shards, "BUCKET", 512),
            backends.use("cpu" if i % 5 else "reference"),
        ):
            alone = new(rule, None, **options)
            copied, sharded = (new(rule, comm, shard, **options) for shard in (False, True))
            assert bits(alone.params) == bits(copied.params) == bits(sharded.params)
            expected, steps = train(alone, None, range(8)), train(copied, comm, range(8))
            assert sum(step[1] for step in expected) == 1
            assert_same_steps(steps, expected)
            assert train(sharded, comm, range(8)) == steps
        for opt in (copied, sharded):
            assert_same_on_every_rank(comm, opt.params, opt.master)
            assert opt.params["tied"] is opt.params["v"]
            assert_close(opt.master, alone.master, 1e-6)
            assert_close(opt.params, alone.params, 1e-4)
            if isinstance(rule, ModelAverage):
                assert_close(opt.averaged, alone.averaged, 1e-6)


def mlp(seed):
    rng = np.random.default_rng(seed)
    return {"w": rng.standard_normal((6, 40)) / 2, "b": np.zeros(40), "v": rng.random((40, 1)) / 8}


def mlp_loss(params, x):
    return np.mean((np.tanh(x @ params["w"] + params["b"]) @ params["v"] - x[:, :1]) ** 2)


def follow_the_whole_batch(comm, loss, dtype, shard):
    """Other rows round in other ways, so the yardstick is one process's distance from float32."""

    def run(loss, dtype, comm=None, shard=False):
        rank, size = (comm.rank, comm.size) if comm else (0, 1)
        options = {"scaler": amp.LossScaler(256), "clip_norm": 1, "comm": comm, "shard": shard}
        opt = amp.MixedPrecision(SGD(0.05, momentum=0.9), mlp(rank), dtype=dtype, **options)
        batches = np.random.default_rng(0).standard_normal((6, 12, 6))
        steps = [opt.minimize(loss, x[rank::size]) for x in batches]
        return [np.array([[step.loss, step.grad_norm] for step in steps]), *opt.master.values()]

    together = run(loss, dtype, comm, shard)
    assert_same_on_every_rank(comm, together)
    runs = zip(together, run(mlp_loss, dtype), run(mlp_loss, "float32"), strict=True)
    for ours, alone, exact in runs:
        assert relative_l2(ours, exact) <= 2 * relative_l2(alone, exact) + 1e-6


def check_minimize_on_parts_of_a_batch_follows_the_whole_batch(comm, _):
    for dtype in ("float32", "float16", "bfloat16"):
        follow_the_whole_batch(comm, mlp_loss, dtype, shard=False)
        follow_the_whole_batch(comm, amp.recompute(mlp_loss), dtype, shard=True)


def check_an_inf_on_one_rank_skips_all(comm, _):
    for shard, culprit in itertools.product([False, True], range(comm.size)):
        options = {"scaler": amp.LossScaler(1024), "comm": comm, "shard": shard}
        opt = amp.MixedPrecision(SGD(1), {"w": np.ones((1, 1))}, **options)
        fault = np.inf if comm.rank == culprit else 1.0
        step = opt.step({"w": np.full((1, 1), fault)}, scaled=True)
        assert (step.skipped, step.nonfinite, opt.scale) == (True, ("w",), 512)
        step = opt.minimize(lambda p, fault: (p["w"] @ p["w"]).sum() + fault, fault)
        assert (step.skipped, step.nonfinite, step.loss, opt.scale) == (True, (), np.inf, 256)
        assert opt.params["w"] == 1


def check_the_reduction_neither_overflows_nor_underflows(comm, _):
    extremes = [(np.float16, 65504), (np.float16, 2.0**-24), (BF16, 2.0**127), (BF16, 2.0**-126)]
    for shard, (dtype, value) in itertools.product([False, True], extremes):
        opt = amp.MixedPrecision(SGD(1), [np.zeros(2)], scaler=None, comm=comm, shard=shard)
        assert opt.step([np.array([value, value * (comm.rank == 0)], dtype)]).applied
        np.testing.assert_allclose(opt.master[0], [-value, -value / comm.size], rtol=1e-6)


def check_a_parameter_that_some_ranks_do_not_use(comm, _):
    for shard in (False, True):
        params = [np.ones((2, 2)) for _ in range(comm.size + 1)]
        opt = amp.MixedPrecision(SGD(1), params, dtype="bfloat16", comm=comm, shard=shard)
        opt.minimize(lambda p, x: (x @ p[comm.rank]).sum(), np.ones((1, 2)))
        expected = [1 - 1 / comm.size] * comm.size + [1]
        assert [x.max() for x in opt.master] == pytest.approx(expected)


def check_the_documented_bytes_move_once_in_an_accumulated_step(comm, _):
    def counting(name):
        def call(link, parts, *rest):
            moved.append((name, parts.nbytes))
            real(link, parts, *rest)

        real = getattr(links.Mpi, name)
        return mock.patch.object(links.Mpi, name, call)

    params, count = [np.ones((96, 64))], 96 * 64
    for shard in (False, True):
        opt = amp.MixedPrecision(SGD(1), params, accumulate=3, comm=comm, shard=shard)
        moved = []
        halves = mock.patch.object(shards, "BUCKET", count // 2)
        with halves, counting("reduce_scatter"), counting("all_gather"):
            assert [opt.step(params, scaled=False).applied for _ in range(3)] == [0, 0, 1]
        gathered = ("all_gather", count * (2 if shard else 4))
        assert moved == [("reduce_scatter", 4 * count // 2)] * 2 + [gathered]


def check_a_rank_holds_its_share_of_the_state(comm, _):
    def state_bytes(**options):
        tracemalloc.start()
        opt = amp.MixedPrecision(Adam(), params, **options)
        opt.step(params, scaled=False)
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        return held - sum(x.nbytes for x in opt.params)

    params = [np.ones(shape, np.float32) for shape in [(700, 500), (1000,), (90, 90), (7,)]]
    alone = state_bytes()
    assert alone == pytest.approx(12 * sum(x.size for x in params), rel=0.02)
    assert state_bytes(comm=comm, shard=True) <= (1 / comm.size + 0.02) * alone


def check_a_checkpoint_moves_between_numbers_of_ranks(comm, folder):
    """From all the ranks, to fewer, to one and back, in mid-accumulation."""
    fewer = comm.Split(comm.rank == 0)
    for i, (dtype, weights) in enumerate(MODES):
        options = {"dtype": dtype, "weights": weights, "accumulate": 2}
        alone = new(RULES[2], None, **options)
        hops = [(comm, True), (fewer, True), (None, False), (comm, i % 2), (comm, True)]
        path = None
        for hop, (ranks, shard) in enumerate(hops):
            opt = new(RULES[2], ranks, shard, seed=hop, **options)
            if path:
                opt.load(path)
            calls = range(3 * hop, 3 * hop + 3)
            assert_same_steps(train(opt, ranks, calls), train(alone, None, calls))
            assert_close((opt.master, opt.averaged), (alone.master, alone.averaged), 1e-6)
            assert_close(opt.params, alone.params, 1e-4)
            path = folder / f"{i}-{hop}"
            if ranks is comm or (comm.rank != 0 if ranks else comm.rank == 0):
                opt.save(path)
            barrier(comm)


def check_groups_resume_on_one_rank_and_whole_rules_refuse_shards(comm, folder):
    sharded, alone = new(RULES[3], comm, True), new(RULES[3], None)
    train(sharded, comm, range(4))
    sharded.save(folder / "run")
    alone.load(folder / "run")
    assert_same_steps(train(sharded, comm, range(4, 8)), train(alone, None, range(4, 8)))
    assert_close((sharded.master, sharded.averaged), (alone.master, alone.averaged), 1e-6)
    rules = {"[wv]": Muon(), "*": SGD()}
    with pytest.raises(ValueError, match="Muon takes whole arrays"):
        new(rules, comm, True)
    train(copied := new(rules, comm), comm, range(4))
    assert_same_on_every_rank(comm, copied.master)


def check_assign_export_and_the_log_are_rank_0s(comm, folder):
    for shard in (False, True):
        monitor = amp.Monitor(folder / f"{shard}.jsonl")
        opt = new(RULES[2], comm, shard, monitor=monitor)
        train(opt, comm, range(4))
        opt.assign(tree(10 + comm.rank))
        opt.export(folder / "weights")
        exported = safetensors.numpy.load_file(folder / "weights")
        for name, x in tree(10).items():
            np.testing.assert_array_equal(exported[name], x.astype(exported[name].dtype))
        assert (opt.params["w"] == tree(10)["w"].astype(np.float32).astype(np.float16)).all()
        run = log.read(monitor.path)
        assert ([x.skipped for x in run.steps], len(run.samples)) == ([0, 0, 1, 0], 1)
        barrier(comm)


def check_resuming_on_as_many_ranks_is_exact(comm, folder):
    for (dtype, weights), shard in zip(MODES, itertools.cycle([True, True, False])):
        whole, resumed = (new(RULES[2], comm, shard, dtype=dtype, weights=weights) for _ in "ab")
        train(whole, comm, range(4))
        whole.save(folder / "run")
        resumed.load(folder / "run")
        assert train(resumed, comm, range(4, 8)) == train(whole, comm, range(4, 8))
        assert bits(resumed.params, resumed.averaged) == bits(whole.params, whole.averaged)


def check_each_rank_keeps_what_its_model_writes_and_rank_0s_is_saved(comm, folder):
    def loss(params, x):
        return mlp_loss(params, amp.ops.batch_norm(x, *params["stats"], training=True))

    params = mlp(0) | {"stats": [np.full(6, 10.0 * comm.rank), np.ones(6)]}
    opt = amp.MixedPrecision(SGD(), params, frozen="stats", comm=comm, shard=True)
    opt.minimize(loss, np.array([[comm.rank], [comm.rank + 2]]) * np.ones(6))
    assert opt.params["stats"][0] == pytest.approx(0.1 * (comm.rank + 1))
    opt.save(folder / "run")
    opt.load(folder / "run")
    assert opt.params["stats"][0] == pytest.approx(0.1)


def check_only_rank_0s_values_count(comm, _):
    params = {"w": np.full((2, 3), np.nan if comm.rank else 2, ">f8").T, "gain": 1.0 + comm.rank}
    opt = amp.MixedPrecision(SGD(), params, comm=comm, shard=True)
    assert (opt.params["w"].tolist(), opt.params["gain"]) == ([[2, 2]] * 3, 1)
    assert np.isnan(params["w"]).all() == (comm.rank > 0)
    with pytest.raises(ValueError, match="read-only"):
        opt.params["w"][0] = 0
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(opt)
    with pytest.raises(ValueError, match=r"'w' reaches 1e\+05"):
        amp.MixedPrecision(SGD(), {"w": np.full((2, 2), 1e5)}, comm=comm, shard=True)


def check_ranks_that_differ_are_named(comm, _):
    w = np.ones((2, 2))
    differences = [
        ({"params": {"w": np.ones((2, 3)), "v": w}}, r"'w' is float64 of shape \(2, 2\) on rank 0"),
        ({"params": {"w": w}}, "'v' is float64 .* but missing on rank"),
        ({"params": {"w": w, "v": w}}, "but tied to 'v' on rank"),
        ({"optimizer": Adam()}, "is SGD on rank 0, but Adam"),
        ({"optimizer": SGD(weight_decay=1)}, "l2 is 0.0 on rank 0, but 1.0"),
        ({"dtype": "bfloat16"}, "dtype is float16"),
        ({"seed": 1}, "seed is 0"),
        ({"shard": True}, "shard is False"),
        ({"accumulate": 2}, "accumulate is 1"),
        ({"clip_norm": 2}, "clip_norm is inf"),
        ({"scaler": amp.LossScaler(4)}, "the loss scale is 65536"),
        ({"frozen": "v"}, "the trained 'v' is float16 with decay on rank 0, but missing"),
        ({"keep_fp32": "v"}, "but float32 with decay"),
        ({"no_decay": "v"}, "but float16 without decay"),
        ({"no_decay": "nothing"}, "unknown parameter in no_decay"),
        ({"accumulate": 0}, "accumulate must be at least 1"),
    ]
    usual = {"optimizer": SGD(), "params": {"w": w, "v": w.copy()}, "comm": comm}
    for changes, message in differences:
        with pytest.raises(ValueError, match=message):
            amp.MixedPrecision(**usual | (changes if comm.rank == comm.size - 1 else {}))
    opt = amp.MixedPrecision(SGD(lambda step: 1 + step * comm.rank), [w], comm=comm)
    opt.step([w], scaled=False)
    with pytest.raises(ValueError, match=r"learning rate is 1\.0 on rank 0, but 2\.0 on rank 1"):
        opt.step([w], scaled=False)


def check_an_error_on_one_rank_is_raised_on_all_and_changes_nothing(comm, folder):
    opt, last = new(RULES[1], comm, True), comm.rank == comm.size - 1
    opt.save(folder / "run")
    before = bits(opt.params, opt.master)
    with pytest.raises(ZeroDivisionError if last else RuntimeError, match="division by zero"):
        opt.minimize(lambda p: (p["w"] @ p["w"].T).sum() * (1 / (not last)))
    with pytest.raises(ValueError, match="the gradient of 'b' has shape"):
        opt.step(gradients(0, comm) | ({"b": np.ones(1)} if last else {}), scaled=True)
    with pytest.raises(OSError, match="No such file"):
        opt.save(folder / "missing" / "run")
    with pytest.raises(OSError, match="No such file"):
        opt.load(folder / ("missing" if last else "run"))
    with pytest.raises(ValueError, match="the path is"):
        opt.save(folder / str(comm.rank))
    new(RULES[1], comm, seed=1).save(folder / "other")
    with pytest.raises(ValueError, match="the checkpoint's checksum is"):
        opt.load(folder / ("other" if last else "run"))
    for call, name in [(lambda: opt.save(folder / "run"), "save"), (lambda: opt.master, "master")]:
        with pytest.raises(RuntimeError, match=f"rank 0 called {name}, but rank 1 called a step"):
            train(opt, comm, [0]) if comm.rank else call()
    assert bits(opt.params, opt.master) == before
    assert train(opt, comm, [0])[0][0]


def check_divergence_in_one_shard_is_raised_on_all(comm, folder):
    opt = amp.MixedPrecision(SGD(1), {"w": np.zeros((30, 30))}, comm=comm, shard=True)
    grads = {"w": np.zeros((30, 30))}
    grads["w"][-1, -1] = 1e5
    opt.step(grads, scaled=False)
    with pytest.raises(amp.NonFiniteError, match=r"diverged.*'w'.*keep_fp32"):
        opt.minimize(lambda p: (p["w"] @ p["w"]).sum())


def check_a_head_stays_tied_to_its_embedding(comm, _):
    """Every rank offers other weights, and has the same batch."""

    def tied(seed):
        w = np.random.default_rng(seed).standard_normal((9, 4))
        return {"embedding": w, "head": w.T}

    def loss(p):
        head = p["head"] if "head" in p else p["embedding"].T
        return amp.ops.cross_entropy(p["embedding"][:5] @ head, np.arange(1, 6))

    alone = amp.MixedPrecision(Adam(0.1), {"embedding": tied(0)["embedding"]}, dtype="bfloat16")
    opt = amp.MixedPrecision(Adam(0.1), tied(comm.rank), dtype="bfloat16", comm=comm, shard=True)
    for _ in range(3):
        assert opt.minimize(loss).grad_norm == pytest.approx(alone.minimize(loss).grad_norm)
    for ours, expected in ((opt.params, alone.params), (opt.master, alone.master)):
        assert_close(
            ours, {"embedding": expected["embedding"], "head": expected["embedding"].T}, 1e-6
        )
