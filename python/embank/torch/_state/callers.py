"""Tells when a trainer's library, and not the user, saves or loads a model's state.

Hugging Face's Trainer and Accelerate load with `strict=False` whatever the user wants, and the
Trainer calls no callback before it loads or saves. So the call stack is the only witness.
"""

import inspect
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, TypeAlias

import torch

from embank.torch._inputs import table_error
from embank.torch._state.mark_tensors import as_mark

TRAINER = "transformers.trainer"

_MODELS = "transformers.modeling_utils"
_ACCELERATOR = "accelerate.accelerator"
_HUB_MIXIN = "huggingface_hub.hub_mixin"

_Functions: TypeAlias = dict[str, tuple[str, ...]]  # By their module.

_LOADERS: _Functions = {
    TRAINER: ("_load_from_checkpoint", "_load_best_model"),
    _ACCELERATOR: ("load_state",),
    _HUB_MIXIN: ("from_pretrained",),
    "accelerate.utils.modeling": ("load_checkpoint_in_model",),
    "huggingface_hub.serialization._torch": ("load_torch_model",),
    "transformers.trainer_utils": ("load_sharded_checkpoint",),
}
_EXPORTERS: _Functions = {
    TRAINER: ("save_model",),
    _ACCELERATOR: ("save_model", "get_state_dict"),
    _HUB_MIXIN: ("save_pretrained",),
}


def variables_of(module: str, *functions: str) -> dict[str, Any] | None:
    """Those of the innermost running call of one of these functions."""
    for frame in _frames() if module in sys.modules else ():
        if frame.f_code.co_name in functions and frame.f_globals.get("__name__") == module:
            return dict(frame.f_locals)
    return None


def is_library_loading() -> bool:
    """If so, a `strict=False` is the library's own, and no consent to keep other rows."""
    safetensors = variables_of("safetensors.torch", "load_model") or {}
    return bool(safetensors.get("strict")) or _is_in(_LOADERS)


def wants_matrix(is_small: bool) -> bool:
    """Whether the state is for a folder that must load with no store, as by `from_pretrained`.

    Only `save_pretrained` has no use for a mark, so it alone is refused a matrix that is too large.
    """
    is_pretrained = _is_in({_MODELS: ("save_pretrained",)})
    if (saving := variables_of(TRAINER, "_save_checkpoint")) is not None:
        # With no callback to keep the slots, the mark must be there to refuse a resume.
        return is_pretrained and is_small and bool(_listeners(saving["self"]))
    is_exported = _is_in(_EXPORTERS) and not _is_in({_ACCELERATOR: ("save_state",)})
    return is_pretrained or (is_small and is_exported)


def tell_callbacks_of_load(module: torch.nn.Module) -> None:
    """Lets `embank.transformers.Checkpoints` bring rows back, before the marks are checked."""
    if (variables := variables_of(TRAINER, *_LOADERS[TRAINER])) is None:
        return
    trainer = variables["self"]
    folder = variables.get("resume_from_checkpoint") or trainer.state.best_model_checkpoint
    for callback in _listeners(trainer):
        callback._before_embank_load(module, folder)


def check_not_resizing(table: str, rows: int) -> None:
    """transformers would go on to raise a TypeError that does not say what to do."""
    variables = variables_of(_MODELS, "_get_resized_embeddings") or {}
    if variables.get("new_num_tokens") not in (None, rows):
        cause = "its weight cannot be resized. Call resize_token_embeddings before convert"
        raise table_error(table, cause)


def check_not_publishing_mark(layer: torch.nn.Module, table: str) -> None:
    """For a `save_pretrained` that was given a state, which `wants_matrix` has had no say in."""
    saving = variables_of(_MODELS, "save_pretrained")
    if not saving or not saving.get("state_dict") or _is_in({TRAINER: ("_save_checkpoint",)}):
        return
    for path, module in saving["self"].named_modules():
        if module is layer and as_mark(saving["state_dict"].get(f"{path}.weight")):
            cause = "the state_dict that save_pretrained was given does not hold its rows"
            advice = "Leave that argument out, or take it from embank.torch.to_torch(model)"
            raise table_error(table, f"{cause}. {advice}")


def _listeners(trainer: Any) -> list[Any]:
    callbacks = trainer.callback_handler.callbacks
    return [each for each in callbacks if hasattr(each, "_before_embank_load")]


def _is_in(functions: _Functions) -> bool:
    return any(variables_of(module, *each) is not None for module, each in functions.items())


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
