"""`amp.compile` across ranks. These are apart since every rank builds kernels for them."""

import numpy as np

import amp
from amp.optim import SGD
from tests.distributed import replicas, stages


def check_a_loss_may_be_compiled(comm, _):
    loss = amp.compile(amp.autocast("float16")(replicas.mlp_loss))
    replicas.follow_the_whole_batch(comm, loss, "float16", shard=True)


def check_a_stage_may_be_compiled(comm, _):
    """Stage 0 replays one record twice before its first backward pass."""

    def trained(each):
        opt = amp.MixedPrecision(SGD(0.5), stages.weights(comm.rank), scaler=amp.LossScaler(256))
        pipeline = stages.chain(comm, each, micro_batches=4)
        for x in np.random.default_rng(0).standard_normal((3, 8, stages.WIDTH), np.float32):
            assert opt.minimize(pipeline, x).applied
        return opt.master

    def each(h, params):
        return np.tanh(h @ params["w"] + params["b"])

    replicas.assert_close(trained(amp.compile(each)), trained(each), 1e-5)
