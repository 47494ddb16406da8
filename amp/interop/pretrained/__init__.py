"""Audit a Hugging Face model from its name or its folder, as `amp audit hf:NAME` does."""

import importlib.util

for _name in ("torch", "transformers"):
    if importlib.util.find_spec(_name) is None:
        raise ModuleNotFoundError(
            f'a Hugging Face model needs {_name}: run `pip install ".[hf]"` in a clone', name=_name
        )
