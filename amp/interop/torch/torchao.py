"""Write a plan of recipes as the module filters that torchao takes."""

import textwrap
from collections import defaultdict

import torch

from amp.auditor.matmul_plan import MatmulPlan
from amp.base.trees import summary
from amp.interop.torch.paths import modules_of
from amp.policy.site_entry import ROOT, SiteEntry

_CONFIGS = {
    "float8": "Float8DynamicActivationFloat8WeightConfig(granularity=PerTensor())",
    "float8_rowwise": "Float8DynamicActivationFloat8WeightConfig(granularity=PerRow())",
    "int8": "Int8DynamicActivationInt8WeightConfig()",
}
"""torchao's stable configurations for inference. The block formats are among its prototypes."""


def filters(plan: MatmulPlan, model: torch.nn.Module) -> tuple[str, list[str]]:
    """Return the code of a filter for each recipe, and notes on what torchao cannot express."""
    formats: defaultdict[SiteEntry, set[str]] = defaultdict(set)
    for product in plan.products:
        formats[product.matmul.entry].add(plan.format_of(product))
    modules, layers, mixed, others = modules_of(model), defaultdict(list), [], []
    for entry, names in formats.items():
        path = str(entry.module)
        if names == {plan.wide}:
            continue
        if not isinstance(modules[path], torch.nn.Linear):
            others.append(type(modules[path]).__name__)
        elif len(names) > 1:
            mixed.append(path)
        else:
            layers[names.pop()].append("" if path == ROOT else path)

    is_trained = any(product.part != "forward" for product in plan.products)
    code = "\n\n".join(_filter(name, paths, is_trained) for name, paths in layers.items())
    classes = ", ".join(dict.fromkeys(others))
    notes = [
        f"torchao converts only torch.nn.Linear, so no filter has the products of {classes}.",
        f"A filter gives a layer's three products one recipe, so none has {summary(mixed, 3)}.",
    ]
    return code, [note for note, cases in zip(notes, (others, mixed), strict=True) if cases]


def _filter(recipe: str, paths: list[str], is_trained: bool) -> str:
    names = textwrap.fill(
        ", ".join(map(repr, paths)) + ",",
        96,
        initial_indent=" " * 8,
        subsequent_indent=" " * 8,
        break_long_words=False,
        break_on_hyphens=False,
    )
    if is_trained and recipe == "float8":
        use = f"convert_to_float8_training(model, module_filter_fn=in_{recipe})"
    elif is_trained or recipe not in _CONFIGS:
        use = f"torchao has no stable configuration for {recipe}{' training' * is_trained}."
    else:
        use = f"quantize_(model, {_CONFIGS[recipe]}, filter_fn=in_{recipe})"
    return f"def in_{recipe}(module, name):\n    return name in {{\n{names}\n    }}\n# {use}"
