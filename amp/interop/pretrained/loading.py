"""Load a model in float32 from safetensors, with no code but that of transformers itself."""

import os
from typing import Any

import torch
import transformers

_OWN_ATTENTION = (None, "eager", "sdpa")
"""A configuration may name any other attention by its repository, whose code would then run."""


def load_model(name: str) -> tuple[Any, bool]:
    """Return the model with its saved head, in evaluation mode, and whether it has every weight.

    Only a pooler's weights may be missing, as they are from many an encoder's checkpoint.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = _config(name)
    if getattr(config, "quantization_config", None):
        raise ValueError(f"{name} is quantised, so it has no float32 weights to compare with")
    if config._attn_implementation not in _OWN_ATTENTION:
        config._attn_implementation = None
    head: Any = getattr(transformers, (config.architectures or ["AutoModel"])[0], None)
    if transformers.PreTrainedModel not in getattr(head, "__mro__", ()):
        if config.architectures:
            raise ValueError(_needs_code(name, f"the class {config.architectures[0]}"))
        head = transformers.AutoModel
    options = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
    try:
        model, loaded = head.from_pretrained(
            name, config=config, output_loading_info=True, **options
        )
    except Exception as error:  # The hub and safetensors each have errors of their own.
        raise ValueError(
            f"cannot load the safetensors weights of {name}: {_cause(error)}"
        ) from None
    if missing := sorted(key for key in loaded["missing_keys"] if not key.startswith("pooler.")):
        raise ValueError(
            f"{name} lacks {len(missing)} weights of {type(model).__name__}, such as {missing[0]}"
        )
    return model.eval(), not loaded["missing_keys"]


def load_tokenizer(name: str) -> Any:
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        cause = _cause(error)
    else:
        # Without its files, transformers makes a tokenizer that has only the special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            return tokenizer
        cause = "it has no vocabulary"
    raise ValueError(f"cannot load the tokenizer of {name}, so give tokens with --inputs: {cause}")


def _config(name: str) -> Any:
    if os.path.isdir(name) and not os.path.isfile(os.path.join(name, "config.json")):
        raise ValueError(f"{name} has no config.json, so it is not a Hugging Face model's folder")
    try:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except Exception as error:
        if "trust_remote_code" in str(error):
            raise ValueError(_needs_code(name, "code of its own")) from None
        raise ValueError(f"cannot load the configuration of {name}: {_cause(error)}") from None


def _needs_code(name: str, what: str) -> str:
    return (
        f"{name} needs {what}, which is not in transformers, and amp never runs remote code. If "
        "you trust it, load it in a function of your own, and audit that as FILE.py:FUNCTION."
    )


def _cause(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
