"""The order in which a stage works, and what it sends and receives in between."""

from collections.abc import Callable, Sequence
from typing import Any

from amp.distributed.group import FAILURES, Group
from amp.distributed.messages import FAILED, Message, exchange, pack
from amp.ir.devices import Device

FORWARD, BACKWARD = 1, -1
"""Each is the way that its result travels along the ranks."""

Task = tuple[int, int]
"""A direction and a micro-batch."""


def one_forward_one_backward(stage: int, stages: int, count: int) -> list[Task]:
    """Enough forward passes to fill the later stages, and then one of each in turn.

    So a stage holds the activations of at most `stages - stage` micro-batches.
    """
    ahead = min(stages - 1 - stage, count)
    tasks = [(FORWARD, i) for i in range(ahead)]
    for i in range(count):
        tasks += [(FORWARD, i + ahead)] if i + ahead < count else []
        tasks.append((BACKWARD, i))
    return tasks


def run(
    group: Group, device: Device, tasks: Sequence[Task], work: Callable[[int, int, Any], Any]
) -> None:
    """Call `work(direction, micro_batch, received)` for each task, and pass on what it returns.

    A stage that has failed goes on sending and receiving, and raises at the end.
    """
    ranks = range(group.size)
    failure: BaseException | None = None
    message: Message | None = None
    target = -1
    for direction, i in tasks:
        source, received, failed = group.rank - direction, None, message is FAILED
        if target in ranks and target != source:
            exchange(group, device, target, message, receive=False)
        if source in ranks:
            sent = message if target == source else None
            received = exchange(group, device, source, sent, receive=True)
        target, message = group.rank + direction, FAILED
        if not (failed or received is FAILED):
            try:
                message = pack(work(direction, i, received), device)
            except FAILURES as error:
                failure = error
    if target in ranks:
        exchange(group, device, target, message, receive=False)
    if failure is not None:
        raise failure
