"""Present a plan of recipes: as lines of text, and as rows for the JSON and the page."""

import os
from typing import Any

from amp.auditor.matmul_plan import MatmulPlan, Product

FILTERS = (
    "apply_policy only simulates the recipes. To run them, give torchao these filters, and check "
    "its result: its kernels differ in detail, and its int8 can overflow in a float16 model."
)
_MOST_ROWS = 30


def shares(plan: MatmulPlan) -> str:
    """Say how the FLOPs are divided, as in "52% in int8, 48% in float16"."""
    return ", ".join(f"{share:.0%} in {name}" for name, share in plan.shares.items() if share)


def table(plan: MatmulPlan) -> list[str]:
    """Return a table of each product's error against bits, with those that lose most first."""
    products = sorted(plan.products, key=lambda x: -x.worst_load(plan.recipes[-1]))
    shown, hidden = products[:_MOST_ROWS], products[_MOST_ROWS:]
    rows = [["FLOPs", *(f"{name} ({plan.width_of(name)})" for name in plan.recipes), "takes", ""]]
    for product in shown:
        errors = (f"{'~' * product.is_estimated}{product.errors[x]:.1e}" for x in plan.recipes)
        share = f"{plan.share_of(product):.1%}"
        rows.append([share, *errors, plan.format_of(product), label(product)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)][:-1]
    has_gradients = any(product.part != "forward" for product in products)
    metric = f"{plan.metric} error" + " (l2 for a gradient)" * (
        has_gradients and plan.metric != "l2"
    )
    estimated = ", or ~ its share of a group's" * any(x.is_estimated for x in shown)
    return [
        f"The {metric} with each product alone in a recipe of so many bits{estimated}:",
        *(f"    {'  '.join([*map(str.rjust, row, widths), row[-1]])}".rstrip() for row in rows),
        *[f"    and {len(hidden)} more, which the JSON and the HTML have"] * bool(hidden),
    ]


def label(product: Product) -> str:
    entry, place = product.matmul.entry, product.matmul.place
    line = f"{os.path.basename(place.site)} `{entry.source}`" if entry.source else ""
    where = " ".join(filter(None, [place.name, line])) or str(place)
    part = "" if product.part == "forward" else product.part.replace("_", " ")
    return ", ".join(filter(None, [where, entry.shape, part]))


def rows(plan: MatmulPlan) -> list[dict[str, Any]]:
    """Return a row for each product, in the order of the model."""
    return [
        {
            "site": x.matmul.place.site,
            "name": x.matmul.place.name,
            "entry": x.matmul.entry.fields(),
            "part": x.part,
            "flops": x.flops,
            "format": plan.format_of(x),
            "bits": plan.width_of(plan.format_of(x)),
            "errors": x.errors,
            "own_errors": x.own_errors,
            "estimated": x.is_estimated,
            "cause": x.cause and {"kind": x.cause.kind, "message": x.cause.message},
        }
        for x in plan.products
    ]
