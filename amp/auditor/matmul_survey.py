"""List a model's products with a weight, and measure what each recipe does to each one alone."""

import dataclasses
import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from amp.auditor import matmul_causes
from amp.auditor.matmul_plan import Product, RecipeRequest, entries_for
from amp.auditor.metrics import KL, TOP1
from amp.auditor.subject import Matmul
from amp.auditor.trials import Bench, Trial
from amp.auditor.verdict import Criterion
from amp.base.formats import Array
from amp.base.recipes import PARTS, Rounded, roundings
from amp.policy.site_entry import SiteEntry

MOST_RUNS = 90
"""A survey makes about this many runs. If there are more products, it measures them in groups."""
_MOST_SAMPLES = 32
"""A product that runs more often than this, as in a loop, is not sampled again."""

Key = tuple[SiteEntry, str]
"""A product is known by the entry that would name its matmul, and by its part."""


def census(bench: Bench, base: Trial, request: RecipeRequest, batch: int) -> list[Product]:
    """Return the products that take a recipe, in the order in which their matmuls first run.

    They are seen in a run under the widest recipe, and sampled in `batch`.
    """
    found: dict[Key, Product] = {}
    samples: Counter[Product] = Counter()
    shapes: defaultdict[SiteEntry, defaultdict[int, set[str | None]]]
    shapes = defaultdict(lambda: defaultdict(set))

    def see(at: int, matmul: Matmul, rounded: Rounded, left: Array, right: Array) -> None:
        if not rounded.has_weight:
            return
        product = found.setdefault((matmul.entry, rounded.part), Product(matmul, rounded.part))
        batches = math.prod(np.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
        product.flops += 2 * batches * math.prod(left.shape[-2:]) * right.shape[-1]
        shapes[_of_any_shape(matmul.entry)][at].add(matmul.entry.shape)
        is_wanted = samples[product] < _MOST_SAMPLES if at == batch else not samples[product]
        if is_wanted and left.size and right.size:
            samples[product] += 1
            _study(product, rounded, request.recipes, *matmul_causes.sample(left, right))

    policy = dataclasses.replace(base.policy, matmul=request.recipes[-1])
    bench.trial(policy, base.criterion, products=see)

    # A shape tells a line's weights apart only if there are several, and no batch changes them.
    merged: dict[Key, Product] = {}
    for (entry, part), product in found.items():
        first, *others = shapes[_of_any_shape(entry)].values()
        if len(first) == 1 or None in first or any(other != first for other in others):
            product.matmul = product.matmul._replace(entry=_of_any_shape(entry))
        if (same := merged.setdefault((product.matmul.entry, part), product)) is not product:
            same.flops += product.flops
    order = {entry: i for i, entry in enumerate(dict.fromkeys(entry for entry, _ in merged))}
    products = (product for product in merged.values() if product.flops)
    return sorted(products, key=lambda x: (order[x.matmul.entry], PARTS.index(x.part)))


def measure_given(
    bench: Bench, request: RecipeRequest, criterion: Criterion
) -> tuple[Trial, dict[Key, str]]:
    """Run the policy that the verdict is about, and return the recipes that its products took."""
    taken: dict[Key, str] = {}

    def see(at: int, matmul: Matmul, rounded: Rounded, left: Array, right: Array) -> None:
        for entry in (matmul.entry, _of_any_shape(matmul.entry)):
            taken[entry, rounded.part] = rounded.recipe

    return bench.trial(request.given, criterion, measured=True, products=see), taken


def _of_any_shape(entry: SiteEntry) -> SiteEntry:
    return dataclasses.replace(entry, shape=None)


def _study(
    product: Product, seen: Rounded, recipes: Sequence[str], left: np.ndarray, right: np.ndarray
) -> None:
    """Keep the worst of a product's own errors so far, and the cause of that."""
    if not (np.isfinite(left).all() and np.isfinite(right).all()):
        return  # A loss scale was too high, and the run will be repeated.
    pairs = [roundings(name, seen.roles) for name in recipes]
    for name, error in zip(recipes, matmul_causes.own_errors(left, right, pairs), strict=True):
        product.own_errors[name] = max(product.own_errors.get(name, 0), error)
    cause = matmul_causes.cause_of(left, right, pairs[-1], seen.roles, recipes[-1])
    if product.cause is None or cause.error > product.cause.error:
        product.cause = cause


def smooth(criterion: Criterion) -> Criterion:
    """Return a criterion to rank products by. One product alone seldom changes an argmax."""
    if criterion.metric is not TOP1:
        return criterion
    return dataclasses.replace(Criterion.of("float16", KL), l2_rtol=criterion.l2_rtol)


def survey(
    bench: Bench, base: Trial, products: list[Product], recipes: Sequence[str], batch: int
) -> None:
    """Fill in each product's `errors` and `loads`.

    All else runs in float32, since any change in 16 bits would move every later rounding too.
    """
    criterion = smooth(base.criterion)

    def measure(group: Sequence[Product], recipe: str) -> None:
        entries = entries_for(products, dict.fromkeys(group, recipe))
        sites = [*base.policy.sites, *entries]
        policy = dataclasses.replace(base.policy, dtype="float32", sites=sites)
        outputs = bench.trial(policy, criterion, [batch]).errors
        loads = np.array([output.excess for output in outputs]) ** 2
        worst = outputs[int(loads.argmax())]
        weights = np.array([product.own_errors.get(recipe, 0) for product in group]) ** 2 + 1e-30
        for product, share in zip(group, (weights / weights.sum()).tolist(), strict=True):
            product.loads[recipe] = loads * share
            product.errors[recipe] = worst.error * share ** (worst.metric.order / 2)
            product.is_estimated = len(group) > 1

    runs = max(MOST_RUNS // len(recipes), 6)
    groups = _grouped(products, len(products) if len(products) <= runs else 2 * runs // 3)
    for group in groups:
        for recipe in recipes:
            measure(group, recipe)
    # The runs that are left go to the groups that lose most, where one member may be the cause.
    runs -= len(groups)
    for group in sorted(groups, key=lambda g: -sum(x.worst_load(recipes[-1]) for x in g)):
        if 1 < len(group) <= runs:
            runs -= len(group)
            for product in group:
                for recipe in recipes:
                    measure([product], recipe)


def _grouped(products: list[Product], count: int) -> list[list[Product]]:
    """Divide the products into about `count` runs of neighbours. No group mixes two parts."""
    size, groups = math.ceil(len(products) / count), []
    for part in PARTS:
        alike = [product for product in products if product.part == part]
        groups += [alike[start : start + size] for start in range(0, len(alike), size)]
    return groups
