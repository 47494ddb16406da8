"""Pipelines. Each check runs on every rank, beside one process's run of the whole model."""

import functools
import itertools

import numpy as np
import pytest

import amp
from amp.distributed import Pipeline, messages, schedule
from amp.optim import SGD, Lamb
from amp.optim.monitor import log
from tests.distributed.replicas import assert_close, assert_same_on_every_rank, bits
from tests.numerics import BF16

WIDTH = 8


def weights(stage):
    rng = np.random.default_rng(stage)
    return {"w": rng.standard_normal((WIDTH, WIDTH)) / 3, "b": rng.random(WIDTH) / 4}


def layer(params, received, x, labels, *, is_last, mask=1):
    """Passes on 16 bits, float32, integers, a number, None and an array that nothing reads."""
    h, (skip, extras) = received or (x, (0, {"picks": labels, "depth": 0, "nothing": None}))
    h = np.tanh(h @ params["w"] + params["b"]) * mask
    skip = skip + h.sum(-1) / (1 + extras["depth"])
    if is_last:
        return np.mean((np.take_along_axis(h, extras["picks"], -1)[..., 0] + skip / 8 - 4) ** 2)
    return h, (skip, extras | {"depth": extras["depth"] + 1, "unread": h * 2})


def whole_model(params, x, labels, **options):
    result = None
    for i, part in enumerate(params):
        result = layer(part, result, x, labels, is_last=i == len(params) - 1, **options)
    return result


def batch(call, rows):
    """Its second axis changes from call to call."""
    rng = np.random.default_rng(call)
    shape = (rows, 1 + call % 2)
    return rng.standard_normal((*shape, WIDTH)), rng.integers(WIDTH, size=(*shape, 1))


def follow(stages, replicas, dtype, tolerance, wrap=lambda f: f, shard=False, **options):
    """Trains in stages and in one process. The third batch holds a NaN."""
    options |= {"dtype": dtype, "clip_norm": 0.5}
    rule, mask = SGD(0.1, momentum=0.9), np.arange(WIDTH) > 0
    all_weights = [weights(i) for i in range(stages.size)]
    alone = amp.MixedPrecision(rule, all_weights, scaler=amp.LossScaler(256), **options)
    options |= {"scaler": amp.LossScaler(256), "comm": replicas, "shard": shard}
    opt = amp.MixedPrecision(rule, all_weights[stages.rank], **options)
    stage = wrap(functools.partial(layer, is_last=stages.rank == stages.size - 1))
    pipeline = Pipeline(stage, stages, micro_batches=5)
    copies, copy = (replicas.size, replicas.rank) if replicas else (1, 0)
    for call, rows in enumerate([7, 7, 7, 7, 2, 10]):
        x, labels = batch(call, rows * copies)
        x[-1] *= np.nan if call == 2 else 1
        own = [x[copy::copies], labels[copy::copies]] if stages.rank == 0 else [None, None]
        step = opt.minimize(pipeline, *own, mask=mask)
        expected = alone.minimize(whole_model, x, labels, mask=mask)
        numbers = ([s.applied, s.skipped, s.scale, s.loss, s.grad_norm] for s in (step, expected))
        np.testing.assert_allclose(*(np.array(x, float) for x in numbers), rtol=tolerance)
    assert opt.scale == 128
    assert_close(opt.master, alone.master[stages.rank], tolerance)
    return opt


def check_a_pipeline_follows_one_process(comm, _):
    follow(comm, None, "float32", 1e-5)
    follow(comm, None, "float16", 1e-3, accumulate=2)
    follow(comm, None, "bfloat16", 8e-3, weights="kahan")


def check_a_stage_may_tie_a_weight_to_its_transpose(comm, _):
    def stage(params, received, x):
        w, back = params["w"], params["x"] if "x" in params else params["w"].T
        h = np.tanh((x if received is None else received) @ w) @ back
        return np.mean(h**2) if comm.rank == comm.size - 1 else h

    w, masters = weights(comm.rank)["w"], []
    for params in ({"w": w, "x": w.T}, {"w": w}):
        opt = amp.MixedPrecision(SGD(0.1), params, dtype="bfloat16")
        opt.minimize(Pipeline(stage, comm, micro_batches=2), batch(0, 4)[0])
        masters.append(opt.master["w"])
    assert bits(masters[0]) == bits(masters[1]) != bits(np.float32(w))


def check_a_stage_may_be_recomputed(comm, _):
    eager = follow(comm, None, "float16", 1e-3)
    assert bits(follow(comm, None, "float16", 1e-3, amp.recompute).master) == bits(eager.master)


def check_pipelines_combine_with_data_parallelism(comm, _):
    """2 x 2 on four ranks; on others, a pipeline of one stage."""
    depth = 2 if comm.size == 4 else 1
    stages, replicas = comm.Split(comm.rank // depth), comm.Split(comm.rank % depth)
    for shard in (False, True):
        follow(stages, replicas, "float32", 1e-5, shard=shard, accumulate=2)
        opt = follow(stages, replicas, "float16", 1e-3, shard=shard)
        assert_same_on_every_rank(replicas, opt.params)

    pipeline = chain(stages, lambda h, p: h @ p["w"] * (1 / (comm.rank != 1)))
    with pytest.raises(ZeroDivisionError if comm.rank == 1 else RuntimeError, match="by zero"):
        opt.minimize(pipeline, np.ones((2, WIDTH)))


def chain(comm, each=lambda h, p: h @ p["w"], micro_batches=3):
    """A pipeline that applies `each` in every stage."""

    def stage(params, received, x):
        h = each(x if received is None else received, params)
        return np.mean(h) if comm.rank == comm.size - 1 else h

    return Pipeline(stage, comm, micro_batches=micro_batches)


def check_16_bits_travel_on_a_1f1b_schedule(comm, _):
    def pack(tree, device):
        message = messages.pack(tree, device)
        sent.append(("B" if isinstance(tree, list) else "F", {x.dtype for x in message.arrays}))
        return message

    sent, later = [], comm.size - 1 - comm.rank
    opt = amp.MixedPrecision(SGD(0.1), weights(comm.rank), dtype="bfloat16")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "pack", pack)
        opt.minimize(chain(comm, micro_batches=6), np.ones((6, WIDTH)))
    assert "".join(way for way, _ in sent) == "F" * later + "FB" * (6 - later) + "B" * later
    assert set().union(*(dtypes for _, dtypes in sent)) == {np.dtype(BF16)}


def check_large_messages_cross_without_deadlock(comm, _):
    for micro_batches in (1, 2, 3, 4, 7):
        opt = amp.MixedPrecision(SGD(1), {"w": np.eye(WIDTH)}, dtype="bfloat16")
        step = opt.minimize(chain(comm, micro_batches=micro_batches), np.ones((7 << 11, WIDTH)))
        assert step.loss == pytest.approx(1)
        assert step.grad_norm == pytest.approx(comm.size**0.5, rel=1e-2)


def check_state_that_a_later_micro_batch_writes_does_not_reach_an_earlier_gradient(comm, _):
    def each(h, params):
        h *= 2
        h = (h @ params["w"]) * params["gain"]
        params["gain"] += 1
        return h

    def loss(params, x):
        return np.mean(functools.reduce(each, params, x))

    x, options = np.random.default_rng(0).random((3, WIDTH)), {"dtype": "float32"}
    params = [weights(i) | {"gain": np.ones(WIDTH)} for i in range(comm.size)]
    alone = amp.MixedPrecision(SGD(0.1), params, frozen="*.gain", accumulate=3, **options)
    for row in x.copy():
        alone.minimize(loss, row[None])
    opt = amp.MixedPrecision(SGD(0.1), params[comm.rank], frozen="gain", **options)
    opt.minimize(chain(comm, each), x)
    assert_close(opt.master, alone.master[comm.rank], 1e-5)


def check_evaluation_and_aux(comm, _):
    params, (x, labels) = [weights(i) for i in range(comm.size)], batch(1, 7)
    is_last = comm.rank == comm.size - 1
    pipeline = Pipeline(functools.partial(layer, is_last=is_last), comm, micro_batches=3)
    assert pipeline(params[comm.rank], x, labels) == pytest.approx(whole_model(params, x, labels))

    def with_aux(params, received, x, labels):
        result = layer(params, received, x, labels, is_last=is_last)
        return (result, len(x)) if is_last else result

    opt = amp.MixedPrecision(SGD(), params[comm.rank], dtype="bfloat16")
    step = opt.minimize(Pipeline(with_aux, comm, micro_batches=3), x, labels, has_aux=True)
    assert step.aux == ([2, 2, 3] if is_last else None)


def check_an_inf_in_one_stage_skips_all(comm, _):
    @amp.custom_vjp
    def poisoned(w):
        return w

    poisoned.defvjp(lambda w: (w, None), lambda _, g: (g * np.inf,))
    pipeline = chain(comm, lambda h, p: h @ (p["w"] if comm.rank else poisoned(p["w"])))
    scaler = amp.LossScaler(2, min_scale=1)
    opt = amp.MixedPrecision(SGD(1), {"w": np.eye(2)}, scaler=scaler)
    step = opt.minimize(pipeline, np.ones((1, 2)))
    assert (step.skipped, step.nonfinite, opt.scale) == (True, () if comm.rank else ("w",), 1)
    assert (opt.master["w"] == np.eye(2)).all()
    with pytest.raises(amp.NonFiniteError, match="another stage" if comm.rank else "'w'"):  # noqa: PT012
        for _ in range(50):
            opt.minimize(pipeline, np.ones((1, 2)))


def check_an_error_in_one_stage_is_raised_in_all_and_changes_nothing(comm, _):
    x = np.ones((4, WIDTH))
    opt = amp.MixedPrecision(SGD(1), weights(comm.rank), dtype="bfloat16")
    before = bits(opt.master)
    for culprit, when in itertools.product(range(comm.size), [0, 2]):

        def each(h, params, calls=itertools.count(), culprit=culprit, when=when):  # noqa: B008
            if (comm.rank, next(calls)) == (culprit, when):
                raise ValueError("a bad batch")
            return h @ params["w"]

        with pytest.raises(ValueError, match="a bad batch"):
            opt.minimize(chain(comm, each), x)
    with pytest.raises(TypeError, match="cannot pass on a set"):
        opt.minimize(chain(comm, lambda h, p: {(h @ p["w"]).ndim}), x)
    with pytest.raises(TypeError, match="cannot pass on an array of <U1"):
        opt.minimize(chain(comm, lambda h, p: (h @ p["w"], np.array(["a"]))), x)
    with pytest.raises(ValueError, match="have 3 and 4 rows"):
        opt.minimize(chain(comm), (x, x[:3]) if comm.rank else x)
    with pytest.raises(ValueError, match="batches of different lengths"):
        opt.minimize(chain(comm), x[:3] if comm.rank else x)
    with pytest.raises(ValueError, match="micro_batches is 1 on rank 0, but 2 on rank 1"):
        chain(comm, micro_batches=1 + comm.rank)
    pipeline = chain(comm)
    with pytest.raises(amp.TracingError, match="cannot be called from traced code"):
        opt.minimize(lambda params: pipeline(params, x))
    other = amp.MixedPrecision(SGD(1), weights(0), scaler=amp.LossScaler(2**comm.rank))
    with pytest.raises(ValueError, match=r"the loss scale is 1\.0 on rank 0, but 2\.0"):
        other.minimize(pipeline, x)
    assert bits(opt.master) == before
    assert opt.minimize(pipeline, x).applied


def check_each_stage_saves_its_own_file(comm, folder):
    x, pipeline, path = np.ones((4, WIDTH)), chain(comm), folder / str(comm.rank)
    whole, resumed, stale = (
        amp.MixedPrecision(Lamb(0.1), weights(comm.rank), dtype="bfloat16") for _ in range(3)
    )
    whole.minimize(pipeline, x)
    with pytest.raises(ValueError, match="each stage needs a file of its own"):
        whole.save(folder / "run")
    whole.save(path)
    resumed.load(path)
    assert resumed.minimize(pipeline, x) == whole.minimize(pipeline, x)
    assert bits(resumed.master) == bits(whole.master)
    if comm.rank:
        stale.load(path)
    with pytest.raises(ValueError, match="applied steps is 0 on rank 0, but 1 on rank 1"):
        stale.minimize(pipeline, x)


def check_a_save_or_load_that_fails_in_one_stage_changes_no_stage(comm, folder):
    x, pipeline, path = np.ones((4, WIDTH)), chain(comm), folder / str(comm.rank) / "run"
    path.parent.mkdir()
    opt = amp.MixedPrecision(SGD(0.1), weights(comm.rank), dtype="bfloat16")
    opt.minimize(pipeline, x)
    opt.save(path)
    opt.minimize(pipeline, x)
    saved, trained = path.read_bytes(), bits(opt.master)
    for call in (opt.save, opt.load):
        with pytest.raises(OSError, match="missing"):
            call(path if comm.rank else folder / "missing" / "run")
    assert [file.read_bytes() for file in path.parent.iterdir()] == [saved]
    assert bits(opt.master) == trained
    assert opt.minimize(pipeline, x).applied


def check_different_stages_are_not_taken_for_replicas(comm, _):
    opt = amp.MixedPrecision(SGD(1), weights(comm.rank), dtype="bfloat16", comm=comm)
    before = bits(opt.master)
    with pytest.raises(ValueError, match=r"only copies of one stage\) is 0 on rank 0, but 1"):
        opt.minimize(chain(comm), np.ones((4, WIDTH)))
    assert bits(opt.master) == before


def check_every_stage_hears_that_the_replicas_of_one_differ(comm, folder):
    depth = 2 if comm.size == 4 else 1
    stages, replicas = comm.Split(comm.rank // depth), comm.Split(comm.rank % depth)
    x, pipeline, rates = np.ones((4, WIDTH)), chain(stages), [0.1, 0.1 if comm.rank else 0.2]
    rule = SGD(lambda _: rates[-1])
    opt = amp.MixedPrecision(rule, weights(stages.rank), dtype="bfloat16", comm=replicas)
    with pytest.raises(ValueError, match=r"the learning rate is 0\.2"):
        opt.minimize(pipeline, x)
    with pytest.raises(ValueError, match="the path is"):
        opt.save(folder / (str(stages.rank) if comm.rank else "other"))
    rates.pop()
    assert opt.minimize(pipeline, x).applied


def check_a_loss_that_depends_on_no_parameter_warns(comm, _):
    opt = amp.MixedPrecision(SGD(1), weights(comm.rank), dtype="bfloat16")
    pipeline = chain(comm, lambda h, p: amp.stop_gradient(h @ p["w"]))
    is_last = comm.rank == comm.size - 1
    with pytest.raises(RuntimeWarning if is_last else RuntimeError, match="nothing is learnt"):
        opt.minimize(pipeline, np.ones((4, WIDTH)))  # warnings are errors here


def check_an_array_of_names_is_cut_with_its_batch(comm, _):
    def stage(params, received, x, names):
        assert names.tolist() == [str(i) for i in x]
        return np.float32(0)

    Pipeline(stage, comm, micro_batches=3)({}, np.arange(7), np.arange(7).astype(str))


def check_each_stage_needs_a_log_of_its_own(comm, folder):
    stage = functools.partial(layer, is_last=comm.rank == comm.size - 1)
    pipeline, own = Pipeline(stage, comm, micro_batches=2), folder / f"{comm.rank}.jsonl"
    shared, apart = (
        amp.MixedPrecision(SGD(), weights(comm.rank), scaler=None, monitor=amp.Monitor(path))
        for path in (folder / "shared.jsonl", own)
    )
    with pytest.raises(ValueError, match="a file of its own"):
        shared.minimize(pipeline, *batch(0, 4))
    result = apart.minimize(pipeline, *batch(0, 4))
    assert [step.loss for step in log.read(own).steps] == [result.loss]
