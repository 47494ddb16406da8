"""Run the model in float32 for reference, and then under one policy after another."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

import numpy as np

from amp.auditor import measure
from amp.auditor.measure import Baseline, Reading
from amp.auditor.metrics import L2
from amp.auditor.subject import Event, Key, Observer, Output, ProductWatcher, Subject
from amp.auditor.verdict import Criterion, OutputError, compare
from amp.base.formats import format_named, normal_range
from amp.policy import Policy

_DEFAULT_SCALE, _LARGEST_SCALE = 2.0**16, 2.0**60
REPEATABLE = Criterion(L2, 1e-4, 1e-4)
"""How close two float32 runs must be. They may differ in the order of their sums."""


def is_repeatable(errors: Iterable[OutputError], criterion: Criterion) -> bool:
    """Return whether two float32 runs that differ by `errors` are close enough to judge by."""
    return all(x.error <= min(criterion.l2_rtol / 10, REPEATABLE.rtol) for x in errors)


PROGRESS: ContextVar[Callable[[str, int], None]] = ContextVar("progress", default=lambda *_: None)
"""The callback that is told what an audit is doing, and how many runs it has made."""


@dataclass
class Trial:
    """Records how one policy did, over some or all of the batches."""

    policy: Policy
    criterion: Criterion
    errors: list[OutputError] = field(default_factory=list)
    crowded: set[int] = field(default_factory=set)
    """The batches in which a 16-bit forward value overflows, or is within the headroom of it."""
    scale: float = math.inf
    flops: float = 0
    low_flops: float = 0
    exception: str = ""
    readings: list[dict[Key, Reading]] = field(default_factory=list)
    """Each batch's readings in order of execution. They are empty unless it was measured."""

    @property
    def rtol(self) -> float:
        return self.criterion.rtol

    @property
    def error(self) -> float:
        """The largest error by the criterion's metric, or inf if any output is not finite."""
        metric = self.criterion.metric
        judged = (x.error for x in self.errors if x.metric is metric or math.isinf(x.error))
        return max(judged, default=0.0)

    @property
    def worst(self) -> OutputError:
        return max(self.errors, key=lambda output: output.excess)

    @property
    def excess(self) -> float:
        """The largest `excess` of any output or gradient. Up to 1, all are within tolerance."""
        return max((output.excess for output in self.errors), default=0.0)

    @property
    def failing(self) -> set[int]:
        """The batches that do not pass."""
        return self.crowded | {output.batch for output in self.errors if not output.passed}

    @property
    def passed(self) -> bool:
        return not self.failing

    def only(self, batches: Collection[int]) -> "Trial":
        """Return the part of this trial that concerns some of the batches."""
        return dataclasses.replace(
            self,
            errors=[output for output in self.errors if output.batch in batches],
            crowded=self.crowded.intersection(batches),
            readings=[x if batch in batches else {} for batch, x in enumerate(self.readings)],
        )

    @property
    def low_share(self) -> float:
        return self.low_flops / self.flops if self.flops else 0.0

    def all_readings(self) -> Iterator[Reading]:
        return (reading for batch in self.readings for reading in batch.values())


class Reference:
    """Records the float32 run of one batch."""

    products: ProductWatcher | None = None

    def __init__(self, scale: float = 1.0, *, recording: bool = True) -> None:
        self.values: dict[Key, Baseline] = {}
        self.events: dict[Key, Event] = {}
        self.first_broken: Event | None = None
        self.outputs: list[Output] = []
        self._scale, self._recording = scale, recording

    def see(self, event: Event, values: np.ndarray) -> None:
        if self._recording:
            self.events[event.key] = event
            self.values[event.key] = record = measure.baseline(values, self._floor(event))
            if record.broken and self.first_broken is None:
                self.first_broken = event

    def _floor(self, event: Event) -> float:
        """Return the threshold below which this value's elements count as masks.

        A fill such as -65504 was chosen to fit float16, and so lies above the usual threshold. Its
        threshold passes to the values downstream for as long as they hold masked elements.
        """
        floors = [measure.MASK, *[0.9 * event.fill] * (event.fill < -3e4)]
        for source in filter(None, map(self.values.get, event.sources)):
            if source.floor > measure.MASK and (source.mask or np.isinf(source.sample).any()):
                floors.append(source.floor)
        return max(floors)

    def loss_scale(self, low_gradients: Sequence[Key], low_loss: bool) -> float:
        return self._scale

    def fingerprint(self) -> bytes:
        """Return a digest of the run's outputs and of what was recorded of its other values."""
        digest = hashlib.sha256()
        for output in self.outputs:
            digest.update(output.values.tobytes())
        for value in self.values.values():
            digest.update(value.sample.tobytes() + value.largest.hex().encode())
        return digest.digest()


class Bench:
    """Runs trials, and counts the runs."""

    def __init__(self, subject: Subject, given: Policy, headroom: float) -> None:
        self.runs = 0
        self.doing = "running in float32"
        self.subject, self.headroom = subject, headroom
        self._float32 = dataclasses.replace(given, dtype="float32")
        self.record()

    def record(self) -> None:
        """Run each batch in float32, and keep that as its reference."""
        subject = self.subject
        self.references = [Reference() for _ in range(subject.batches)]
        self.reproduced: set[int] = set()
        """The batches whose every output a second run has already given again."""
        self.count()
        for batch, reference in enumerate(self.references):
            try:
                reference.outputs = subject.run(self._float32, batch, reference)
            except Exception as error:
                if subject.batches > 1:
                    error.add_note(f"This was in batch {batch}, counting from 0.")
                raise

    @functools.cached_property
    def repeats(self) -> list[int]:
        """The batches whose float32 run is that of an earlier batch, and so shows nothing new."""
        if len(self.references) == 1:
            return []
        first: dict[bytes, int] = {}
        runs = enumerate(self.references)
        return [batch for batch, run in runs if first.setdefault(run.fingerprint(), batch) != batch]

    def repeat_float32(self) -> tuple[list[OutputError], list[str]]:
        """Repeat the float32 run, and return its errors and the gradients that are only noise.

        A gradient that is zero in exact arithmetic, as of a bias under a softmax, has no relative
        error. Scaling the loss by 3 changes every rounding and so exposes it. It is then left out.
        """
        errors, noise = [], []
        for batch, reference in enumerate(self.references):
            outputs = reference.outputs
            rescaled = list(zip(outputs, self._repeated(batch, 3.0), strict=True))
            noisy = [output.name for output, e in rescaled if output.is_gradient and e.error > 0.05]
            errors += [error for output, error in rescaled if not output.is_gradient]
            if noisy:  # They may differ because the model is random, which this run shows.
                errors += self._repeated(batch, 1.0)
            reference.outputs = [output for output in outputs if output.name not in noisy]
            noise += noisy
        return errors, list(dict.fromkeys(noise))

    def _repeated(self, batch: int, scale: float) -> list[OutputError]:
        again = self.run_float32(batch, Reference(scale, recording=False))
        return compare(again, self.references[batch].outputs, batch, REPEATABLE)

    def run_float32(self, batch: int, observer: Observer) -> list[Output]:
        if batch == 0:
            self.count()
        return self.subject.run(self._float32, batch, observer)

    def trial(
        self,
        policy: Policy,
        criterion: Criterion,
        batches: Sequence[int] | None = None,
        *,
        measured: bool = False,
        products: Callable[..., None] | None = None,
    ) -> Trial:
        """Run `policy` on `batches`, or on all of them, at the loss scale where a scaler settles.

        The scale is predicted from each gradient's parts. Their sum may need a much lower one, as
        for a weight that every step of a loop uses. `products` is called with each batch's number,
        and what a `ProductWatcher` is given.
        """

        def attempt(ceiling: float) -> tuple[Trial, bool]:
            self.count()
            trial = Trial(policy, criterion, readings=[{} for _ in self.references])
            chosen = range(self.subject.batches) if batches is None else batches
            overflows = [self._run(trial, batch, measured, ceiling, products) for batch in chosen]
            return trial, any(overflows)

        return _settled(attempt)

    def _run(
        self,
        trial: Trial,
        batch: int,
        measured: bool,
        ceiling: float,
        products: Callable[..., None] | None,
    ) -> bool:
        """Add one batch to `trial`, and return whether gradients overflowed while no output did."""
        observer = _TrialObserver(self, trial, batch, measured, ceiling)
        observer.products = products and functools.partial(products, batch)
        expected = self.references[batch]
        try:
            outputs = self.subject.run(trial.policy, batch, observer)
        except Exception as error:  # it ran in float32, so this is what 16 bits did to it
            outputs, trial.exception = [], f"{type(error).__name__}: {error}"
        errors = compare(outputs, expected.outputs, batch, trial.criterion)
        trial.errors += errors
        trial.readings[batch] = observer.readings
        if any(math.isinf(error.error) for error in errors):
            _suspect_masks(observer.readings.values())
        pairs = zip(expected.outputs, errors, strict=True)
        return {wanted.is_gradient for wanted, e in pairs if math.isinf(e.error)} == {True}

    def count(self) -> None:
        self.runs += 1
        PROGRESS.get()(self.doing, self.runs)


def _settled(attempt: Callable[[float], tuple[Trial, bool]]) -> Trial:
    """Return the trial at the largest loss scale at which no gradient overflows.

    `attempt` runs at the predicted scale or at a given lower one, and says whether any overflowed.
    """
    high, overflows = attempt(_LARGEST_SCALE)
    if overflows and high.scale > 1:
        high, overflows = attempt(high.scale / 2)
    if not overflows or high.scale == 1:
        return high
    low, overflows = attempt(1.0)
    if overflows:  # No scale helps, and at the lowest one the readings would blame underflow.
        return high
    fits, too_high, step = 0, round(math.log2(high.scale)), 1
    while too_high - fits > 1:  # Search the exponents downward in growing steps, and then bisect.
        exponent = max(too_high - step, (fits + too_high) // 2)
        trial, overflows = attempt(2.0**exponent)
        if overflows:
            too_high, step = exponent, 2 * step
        else:
            fits, low = exponent, trial
    return low


def _suspect_masks(readings: Collection[Reading]) -> None:
    """Count masks as overflows in a run that is not finite, if nothing else in it overflows.

    Most masks become -inf and do no harm. One that does is found once the other causes are fixed.
    """
    if not any(r.overflow and not r.is_absorbed for r in readings):
        for reading in readings:
            if reading.event.phase == "forward":
                reading.largest = max(reading.largest, reading.mask)


class _TrialObserver:
    """Observes one batch of a trial."""

    products: ProductWatcher | None = None

    def __init__(
        self, bench: Bench, trial: Trial, batch: int, measured: bool, ceiling: float
    ) -> None:
        self.readings: dict[Key, Reading] = {}
        self._bench, self._trial, self._measured, self._ceiling = bench, trial, measured, ceiling
        self._batch, self._expected, self._scale = batch, bench.references[batch].values, 1.0

    def see(self, event: Event, values: np.ndarray) -> None:
        trial, expected = self._trial, self._expected.get(event.key)
        trial.flops += event.flops
        trial.low_flops += event.flops * event.low_flops
        largest = expected.largest if expected and not expected.is_absorbed else 0
        is_rounded = event.phase == "forward" and event.rounded_to is not None
        if is_rounded and largest * self._bench.headroom > event.limit:
            trial.crowded.add(self._batch)
        if self._measured:
            self.readings[event.key] = measure.reading(event, values, expected, self._scale)

    def loss_scale(self, low_gradients: Sequence[Key], low_loss: bool) -> float:
        """Return the largest power of two at which no batch overflows, like a dynamic scaler."""
        if (low := format_named(self._trial.policy.dtype)).needs_loss_scaling:
            references = self._bench.references
            known = [batch.values.get(key) for batch in references for key in low_gradients]
            largest = max([float(low_loss), *(value.largest for value in known if value)])
            room = normal_range(low.dtype)[1] / largest if largest else _DEFAULT_SCALE
            self._scale = max(min(2.0 ** math.floor(math.log2(room)), self._ceiling), 1.0)
        self._trial.scale = min(self._trial.scale, self._scale)
        return self._scale
