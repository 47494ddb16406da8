"""Send trees between pipeline stages, as a JSON header followed by each array's raw bytes."""

import json
from typing import Any, NamedTuple

import numpy as np

from amp.base.devices import Device, device_of, empty, on_device
from amp.base.errors import DeviceError
from amp.base.formats import Array
from amp.base.trees import Tree
from amp.distributed.group import RankGroup
from amp.distributed.links import patiently
from amp.tracing.term import is_plain_array

_HEADER_TAG = 0


class Message(NamedTuple):
    header: Any
    arrays: list[Array]


FAILED = Message(["failed", None], [])
"""Stands in for a result once any stage has failed, so that all reach the schedule's end."""


def pack(tree: Tree, device: Device) -> Message:
    arrays: list[Array] = []

    def describe(x: Any) -> Any:
        if type(x) in (tuple, list):
            return [type(x).__name__, list(map(describe, x))]
        if type(x) is dict and all(type(key) in (str, int) for key in x):
            return ["dict", [[key, describe(value)] for key, value in x.items()]]
        if x is None or type(x) in (bool, int, float, str):
            return ["value", x]
        x = np.asarray(x) if isinstance(x, np.generic) else x
        if not is_plain_array(x):
            kind = f"an array of {x.dtype}" if type(x) is np.ndarray else f"a {type(x).__name__}"
            raise TypeError(
                f"a stage cannot pass on {kind}. Return numeric arrays, numbers, strings and "
                "None, in plain tuples, lists and dicts with strings or integers for keys."
            )
        if device_of(x) not in (None, device):
            raise DeviceError("a stage returned an array that is not on the GPU of its parameters")
        arrays.append(x.astype(x.dtype.newbyteorder("="), order="C", copy=False))
        return ["array", [x.shape, x.dtype.name, on_device(x)]]

    return Message(describe(tree), arrays)


def exchange(
    group: RankGroup, device: Device, peer: int, message: Message | None, *, receive: bool
) -> Tree:
    """Send `message`, if there is one, and with `receive` return what `peer` sends."""
    received: list[Array] = []

    def build(header: Any) -> Any:
        kind, content = header
        if kind in ("tuple", "list"):
            return (tuple if kind == "tuple" else list)(map(build, content))
        if kind == "dict":
            return {key: build(value) for key, value in content}
        if kind == "array":
            shape, dtype, is_on_device = content
            received.append(empty(tuple(shape), np.dtype(dtype), device if is_on_device else None))
            return received[-1]
        return content if kind == "value" else FAILED

    comm, tree = group.comm, None
    sending = message and comm.Isend(json.dumps(message.header).encode(), peer, _HEADER_TAG)
    if receive:
        tree = build(_next_header(comm, peer))
    if sending:
        patiently(sending.Test)
    for place in dict.fromkeys([False, device is not None]):
        ours = [x for x in (message.arrays if message else ()) if on_device(x) == place and x.size]
        theirs = [x for x in received if on_device(x) == place and x.size]
        group.link(device if place else None).exchange(peer, ours, theirs)
    return tree


def _next_header(comm: Any, peer: int) -> Any:
    from mpi4py import MPI

    status = MPI.Status()
    patiently(lambda: comm.Iprobe(peer, _HEADER_TAG, status))
    comm.Recv(text := bytearray(status.Get_count()), peer, _HEADER_TAG)
    return json.loads(text)
