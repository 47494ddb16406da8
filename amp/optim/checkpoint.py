"""An optimizer's whole state as one safetensors file. docs/training.md gives the format.

Every tensor has its parameter's shape and name, and every weight is its float32 value. So the
file says nothing of how the state was laid out, or of where it was held.
"""

import contextlib
import json
import os
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from amp.backends.updates import STATE, Counters, Weights
from amp.ir import trees
from amp.ir.arguments import count
from amp.ir.errors import NonFiniteError
from amp.ir.files import replacing
from amp.ir.formats import FLOAT32, Array
from amp.optim.carried import as_array
from amp.optim.scaling import new_scaling
from amp.optim.stepper import Stepper
from amp.tracing.term import is_numeric

VERSION = 1
_KEY = "amp.checkpoint"

Path = str | os.PathLike[str]


def save(path: Path, stepper: Stepper, identity: Mapping[str, Any]) -> None:
    """`identity` has the settings that an optimizer must share to load the file."""
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    parameters = stepper.parameters
    arrays = _state(stepper, with_sums=stepper.pending > 0)
    for name, x in parameters.carried.current().items():
        if not is_numeric(as_array(x).dtype):
            raise ValueError(f"{name!r} in opt.params was an array, but is now {x!r}")
        arrays[f"carried/{name}"] = as_array(x)
    with stepper.kernels() as kernels:
        values = kernels.values(parameters.weights)
        (squares,) = kernels.fetch(kernels.squared_norms(values)).get()
        if problem := parameters.first_nonfinite(squares):
            raise NonFiniteError(f"nothing was saved, since training has diverged: {problem}")
        arrays |= {f"value/{name}": x for name, x in zip(parameters.names(), values, strict=True)}
        tensors = {name: kernels.download(x) for name, x in arrays.items()}
    scaler = stepper.scaler
    record = {
        "version": VERSION,
        **identity,
        "accumulate": stepper.accumulate,
        "pending": stepper.pending,
        "seed": stepper.rule.seed,
        "counters": stepper.counters()._asdict(),
        "scaling": [scaler.scale, scaler.good_steps, scaler.bad_steps],
        "crc32": {name: _checksum(x) for name, x in tensors.items()},
    }
    with replacing(path) as scratch:
        try:
            save_file(tensors, scratch, {_KEY: json.dumps(record)})
        except SafetensorError as error:
            raise _as_os_error(error) from None


def load(path: Path, stepper: Stepper, identity: Mapping[str, Any]) -> None:
    """Reads the file twice, a tensor at a time: first to check all of it, and then to take it."""
    parameters = stepper.parameters
    with _opened(path) as file:
        record = _record(file)
        for setting, ours in identity.items():
            if (theirs := record[setting]) != ours:
                raise ValueError(f"its {setting} is {theirs!r}, but this optimizer's is {ours!r}")
        pending = count("pending", record["pending"], at_least=0)
        if pending and not pending < record["accumulate"] == stepper.accumulate:
            raise ValueError(
                f"it was saved after {pending} of {record['accumulate']} gradients, "
                f"but this optimizer has accumulate={stepper.accumulate}"
            )
        counters = Counters(
            *(count(k, record["counters"][k], at_least=0) for k in Counters._fields)
        )
        scaling = new_scaling(*record["scaling"])
        seed = count("seed", record["seed"], at_least=0) % 2**32
        state = _state(stepper, with_sums=pending > 0)
        rows = zip(parameters.names(), parameters.weights.rows, strict=True)
        weights = {f"value/{name}": row for name, row in rows}
        carried = {f"carried/{name}": x for name, x in parameters.carried.originals.items()}
        expected = {name: row.working for name, row in weights.items()} | state | carried
        _check_tensors(file, expected, record["crc32"])

        with stepper.kernels() as kernels:
            for name in expected:
                x = file.get_tensor(name)
                if name in weights:
                    kernels.assign(Weights([weights[name]]), [kernels.conform(x)])
                elif name in state:
                    kernels.accumulate([state[name]], [kernels.conform(x)], 1.0, first=True)
                else:
                    parameters.carried.restore(name.removeprefix("carried/"), x)
    if stepper.scaler.dynamic:
        stepper.scaler._state = scaling
    stepper.rule = stepper.rule._replace(seed=seed)
    stepper.restart(counters, pending)


def _state(stepper: Stepper, *, with_sums: bool) -> dict[str, Array]:
    """The float32 arrays that are stored just as they are held."""
    names, rows = stepper.parameters.names(), stepper.parameters.weights.rows
    paths = Counter([*names, *stepper.parameters.carried.paths])
    if repeated := [path for path, times in paths.items() if times > 1]:
        raise ValueError(f"two arrays have the path {repeated[0]!r}; rename one")
    arrays = {
        f"{field}/{name}": x
        for field in STATE
        for name, row in zip(names, rows, strict=True)
        if (x := getattr(row, field)) is not None
    }
    if with_sums:
        keys = [*(f"gradient_sum/{name}" for name in names), "loss_sum"]
        arrays |= dict(zip(keys, stepper.sums, strict=True))
    return arrays


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The open file. What is wrong with it, here or in the block, is raised under its name."""
    from safetensors import SafetensorError, safe_open

    open(path, "rb").close()  # for Python's own errors, which have the path and the errno
    refusal = f"cannot load {os.fspath(path)}"
    try:
        with safe_open(os.fspath(path), "numpy") as file:
            yield file
    except SafetensorError as error:
        raise ValueError(f"{refusal}: it is truncated, or not a checkpoint ({error})") from None
    except (KeyError, TypeError, json.JSONDecodeError) as error:
        raise ValueError(f"{refusal}: its header is damaged ({error!r})") from None
    except ValueError as error:
        raise ValueError(f"{refusal}: {error}") from None


def _record(file: Any) -> dict[str, Any]:
    if (text := (file.metadata() or {}).get(_KEY)) is None:
        raise ValueError("it is a safetensors file, but was not written by MixedPrecision.save")
    record = json.loads(text)
    if record["version"] != VERSION:
        raise ValueError(
            f"it has version {record['version']!r}, and this release of amp reads {VERSION}"
        )
    return record


def _check_tensors(file: Any, expected: Mapping[str, Array], checksums: Mapping[str, int]) -> None:
    found = dict.fromkeys(file.keys())
    if missing := [name for name in expected if name not in found]:
        raise ValueError(f"it lacks {trees.summary(missing)}")
    if extra := [name for name in found if name not in expected]:
        extra.sort(key=lambda name: not name.startswith("value/"))
        raise ValueError(f"this optimizer has no place for its {trees.summary(extra)}")
    for name, ours in expected.items():
        x = file.get_tensor(name)
        if x.shape != ours.shape:
            raise ValueError(f"its {name!r} has shape {x.shape}, but this optimizer's {ours.shape}")
        if _checksum(x) != checksums[name] or not (
            x.dtype == FLOAT32 or name.startswith("carried/")
        ):
            raise ValueError(f"its {name!r} is damaged")


def _checksum(x: np.ndarray) -> int:
    return zlib.crc32(x.reshape(-1).view(np.uint8).data)


def _as_os_error(error: Exception) -> OSError:
    """safetensors gives a failed write's number only in its text."""
    number = str(error).rpartition("(os error ")[2].partition(")")[0]
    if number.isdecimal():
        return OSError(int(number), os.strerror(int(number)))
    return OSError(None, str(error))
