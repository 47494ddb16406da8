"""A float16 run that goes well and then stops learning, for `amp report` to explain.

python examples/batch_ramp.py LOG && amp report LOG --html report.html

The batch grows as training goes on, and one batch has a missing value.
"""

import argparse
from typing import Any

import numpy as np

import amp

STEPS, WIDTH, SPOILT = 180, 32, 60


def loss(params: dict[str, Any], x: np.ndarray, y: np.ndarray) -> Any:
    """A regression whose hidden units are pushed to be uncorrelated."""
    h = np.maximum(x @ params["w1"], 0)
    covariance = h.T @ h / len(h)
    return np.mean((h @ params["w2"] - y) ** 2) + np.mean(np.triu(covariance, 1) ** 2) / 1e4


def train(monitor: amp.Monitor) -> None:
    rng = np.random.default_rng(0)
    params = {"w1": rng.normal(0, 2, (16, WIDTH)), "w2": np.zeros((WIDTH, 1))}
    opt = amp.MixedPrecision(amp.optim.Adam(3e-3), params, dtype="float16", monitor=monitor)
    for step in range(STEPS):
        x = rng.standard_normal((64 * 2 ** (step // 30), 16))
        y = np.abs(x[:, :1])
        if step == SPOILT:
            x[0, 0] = np.nan
        opt.minimize(loss, x, y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("log", help="the file to log the run in")
    train(amp.Monitor(parser.parse_args().log, every=20))


if __name__ == "__main__":
    main()
