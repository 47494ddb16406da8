"""Search for the recipes that put the most FLOPs in the narrowest formats within the tolerance.

The errors of single products nearly add up, so this is a knapsack, which is filled greedily. Real
runs then decide how large the knapsack is.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from amp.auditor import matmul_survey
from amp.auditor.blame import Finding
from amp.auditor.matmul_plan import Choices, MatmulPlan, Product, RecipeRequest, entries_for
from amp.auditor.outcome import Outcome
from amp.auditor.search import worst_first
from amp.auditor.subject import Phase
from amp.auditor.trials import Bench, Trial
from amp.base.recipes import NO_RECIPE, bits_of

MARGIN = 0.7
"""A plan uses this share of the squared error that 16 bits leave. New inputs often add a third."""
_MOST_ATTEMPTS = 7
_MOST_FLOPS = 0.9
_WEIGHTS = {
    "numpy": "an operand of rank 2",
    "onnx": "a float matrix on its right that is stored in the file",
    "torch": "an operand of rank 2, in `linear`, `matmul`, `mm` or `addmm`",
}

Move = tuple[Product, str]


def search(report: Outcome, bench: Bench, request: RecipeRequest) -> None:
    """Turn the report on a model in 16 bits into the report on the requested recipes."""
    if (base := report.fixed) is None:
        report.notes.append("No recipe was tried, since no policy passes even without one.")
        return
    if not report.passed:
        report.notes.append(f"The model needs a fix in {base.policy.dtype} before any recipe.")
    bench.doing = f"measuring with {request.recipes[0]}"
    given, taken = matmul_survey.measure_given(bench, request, base.criterion)
    report.given, report.status = given, "passed" if given.passed else "failed"
    batches = worst_first(given, [b for b in range(len(given.readings)) if b not in bench.repeats])

    bench.doing = "measuring each matmul"
    if not (products := matmul_survey.census(bench, base, request, batches[0])):
        raise ValueError(
            f"{report.name} has no matmul that a recipe can reach. That takes one with "
            f"{_WEIGHTS[base.policy.framework]}, which nothing keeps in float32."
        )
    unreached = request.recipes[0] if given.exception else None
    for product in products:
        product.given = taken.get((product.matmul.entry, product.part), unreached)
    matmul_survey.survey(bench, base, products, request.recipes, batches[0])
    metric = matmul_survey.smooth(base.criterion).metric.name
    choices = {product: product.given for product in products if product.given}
    report.plan = plan = MatmulPlan(request.recipes, base.policy.dtype, metric, products, choices)
    report.notes += _left_out(plan, base, request)

    def run(choices: Choices, batches: Sequence[int] | None) -> Trial:
        sites = [*base.policy.sites, *entries_for(products, choices)]
        policy = dataclasses.replace(base.policy, matmul=NO_RECIPE, sites=sites)
        return bench.trial(policy, base.criterion, batches)

    if given.passed:  # A plan names each product, so that it leaves wide what no batch has run.
        report.fixed, report.held_out = run(choices, None) if request.is_listed else given, []
        if report.fixed.passed:
            return
    bench.doing = "searching for a plan"
    whole, report.held_out = _verified_plan(plan, run, base, batches)
    report.fixed = whole if whole.passed else None
    report.status = report.status if whole.passed else "unfixable"
    wide = [product for product in products if product.given and product not in plan.choices]
    wide.sort(key=lambda product: -product.worst_load(plan.recipes[-1]))
    report.findings += [_finding(product, plan) for product in wide]


def _left_out(plan: MatmulPlan, base: Trial, request: RecipeRequest) -> list[str]:
    """Return notes on the FLOPs that the search cannot narrow."""
    notes, forward = [], sum(x.flops for x in plan.products if x.part == "forward")
    if forward < _MOST_FLOPS * base.flops:
        notes.append(
            f"These products are {forward / base.flops:.0%} of the forward FLOPs of matmuls and "
            "convolutions. The others have no weight, are kept in float32, or cannot take a recipe."
        )
    if request.is_listed and (spared := [x for x in plan.products if not x.given]):
        share = sum(map(plan.share_of, spared))
        notes.append(f"The given policy has `none` for {share:.0%} of the FLOPs, and that stays.")
    return notes


def _verified_plan(
    plan: MatmulPlan,
    run: Callable[[Choices, Sequence[int] | None], Trial],
    base: Trial,
    batches: list[int],
) -> tuple[Trial, list[int]]:
    """Search the first half of the batches, and return the plan's run on all, and those unseen.

    A batch on which the plan fails joins the search, which starts again.
    """
    half = math.ceil(len(batches) / 2)
    seen, unseen = batches[:half], batches[half:]
    while True:
        spent = base.only(seen).excess ** 2
        plan.choices = _largest_plan(plan, lambda choices: run(choices, sorted(seen)), spent)
        if (whole := run(plan.choices, None)).passed or not unseen:
            return whole, sorted(unseen)
        seen.append(worst := worst_first(whole, unseen)[0])
        unseen.remove(worst)


def _largest_plan(plan: MatmulPlan, run: Callable[[Choices], Trial], spent: float) -> Choices:
    """Return the plan with the fewest bits among those that were run and left the margin.

    `spent` is the squared `excess` of the model without any recipe.
    """
    moves, room = _ranked(plan), MARGIN * (1 - spent)
    best: Choices = {}
    added: dict[frozenset[Move], float] = {frozenset(): 0}
    budget, low, high = room, 0.0, math.inf
    for _ in range(_MOST_ATTEMPTS):
        choices, predicted = _filled(moves, budget)
        if (key := frozenset(choices.items())) not in added:
            trial = run(choices)
            added[key] = math.inf if trial.crowded else trial.excess**2 - spent
        if added[key] <= room:
            best, low = min(best, choices, key=lambda x: _total_bits(plan, x)), budget
            if added[key] > 0.9 * room:
                break
        else:
            high = predicted
        guess = 0.97 * predicted * room / added[key] if added[key] > 0 else 0
        budget = guess if low < guess < high else 4 * low if high == math.inf else (low + high) / 2
    return best


def _ranked(plan: MatmulPlan) -> list[Move]:
    """Return each way to narrow a product by one width, in order of bits saved for its error."""
    worth: dict[Move, float] = {}
    for product in plan.products:
        fewest = plan.width_of(product.given or plan.wide)
        bits, load = plan.width_of(plan.wide), 0.0
        for width in sorted({x for x in map(bits_of, plan.recipes) if x >= fewest}, reverse=True):
            loads = {x: product.worst_load(x) for x in plan.recipes if bits_of(x) == width}
            if math.isfinite(loads[recipe := min(loads, key=loads.__getitem__)]):
                extra = max(loads[recipe] - load, 1e-12)
                worth[product, recipe] = product.flops * (bits - width) / extra
                bits, load = width, loads[recipe]
    return sorted(worth, key=lambda move: -worth[move])


def _filled(moves: Sequence[Move], budget: float) -> tuple[Choices, float]:
    """Take each move that keeps every output within the budget, and return the worst one's load."""
    choices: dict[Product, str] = {}
    total = np.zeros(1)
    for product, recipe in moves:
        held = choices.get(product)
        if held is None or bits_of(recipe) < bits_of(held):
            after = total + product.loads[recipe] - (product.loads[held] if held else 0)
            if after.max() <= budget:
                choices[product], total = recipe, after
    return choices, float(total.max())


def _total_bits(plan: MatmulPlan, choices: Choices) -> float:
    return sum(x.flops * plan.width_of(choices.get(x, plan.wide)) for x in plan.products)


def _finding(product: Product, plan: MatmulPlan) -> Finding:
    matmul, recipe, is_forward = product.matmul, plan.recipes[-1], product.part == "forward"
    what = matmul.op if is_forward else f"the {product.part.replace('_', ' ')} of {matmul.op}"
    what += f" by the {matmul.entry.shape} weight" * bool(matmul.entry.shape)
    metric = f"{plan.metric} " * (is_forward and plan.metric != "l2")
    error = f"{metric}error {'of about ' * product.is_estimated}{product.errors[recipe]:.2g}"
    kind, cause, _ = product.cause or ("nonfinite", "its operands are not finite", 0)
    message = f"{what} stays in {plan.wide} (alone in {recipe} it gives {error}): {cause}"
    phase: Phase = "forward" if is_forward else "backward"
    return Finding(kind, phase, matmul.op, matmul.place, message, (matmul.entry,))
