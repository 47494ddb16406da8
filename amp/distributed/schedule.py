"""The order in which a stage works, and what it sends and receives in between."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from amp.base.devices import Device
from amp.distributed.group import FAILURES, RankGroup
from amp.distributed.messages import FAILED, Message, exchange, pack

FORWARD, BACKWARD = 1, -1
"""Each is the way that its result travels along the ranks."""


class Task(NamedTuple):
    direction: int
    micro_batch: int
    crosses: bool = False
    """Its input passes the last task's result on the way, so both must be moved at once."""


def one_forward_one_backward(stage: int, stages: int, count: int) -> list[Task]:
    """Enough forward passes to fill the later stages, and then one of each in turn.

    So a stage holds the activations of at most `stages - stage` micro-batches.
    """
    ahead = min(stages - 1 - stage, count)
    tasks = [Task(FORWARD, i) for i in range(ahead)]
    for i in range(count - ahead):
        tasks += [Task(FORWARD, i + ahead, crosses=i > 0), Task(BACKWARD, i, crosses=True)]
    return tasks + [Task(BACKWARD, i) for i in range(count - ahead, count)]


def run(
    group: RankGroup, device: Device, tasks: Sequence[Task], work: Callable[[int, int, Any], Any]
) -> None:
    """Call `work(direction, micro_batch, received)` for each task, and pass on what it returns.

    A stage that has failed goes on sending and receiving, and raises at the end.
    """
    ranks = range(group.size)
    failure: BaseException | None = None
    message: Message | None = None
    target = -1
    for direction, i, crosses in tasks:
        source, received, failed = group.rank - direction, None, message is FAILED
        if target in ranks and not crosses:
            exchange(group, device, target, message, receive=False)
        if source in ranks:
            received = exchange(group, device, source, message if crosses else None, receive=True)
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
