"""What a module's `state_dict` holds in place of a table's rows."""

import functools
from typing import Any

import torch

from embank.torch._handle import TableHandle


def keep_handles_out_of_state(module: torch.nn.Module, keys: dict[str, str]) -> None:
    """`keys` gives the key in the state for the name of each of the module's handles."""
    if "_embank_keys" not in vars(module):
        vars(module)["_embank_keys"] = {}
        module._register_state_dict_hook(_save)  # type: ignore[no-untyped-call]
        module._register_load_state_dict_pre_hook(_load, with_module=True)  # type: ignore[no-untyped-call]
    vars(module)["_embank_keys"].update(keys)


@functools.cache
def hook_tied_modules() -> None:
    """Any module may be tied to a table, by `module.weight = layer.weight`."""

    def on_parameter(module: torch.nn.Module, name: str, parameter: Any) -> None:
        if type(parameter) is TableHandle:
            keep_handles_out_of_state(module, {name: name})

    torch.nn.modules.module.register_module_parameter_registration_hook(on_parameter)


def _handles(module: torch.nn.Module) -> dict[str, TableHandle]:
    return {k: v for k, v in module._parameters.items() if type(v) is TableHandle}


def _save(module: torch.nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name in _handles(module):
        state.pop(prefix + name, None)


def _load(module: torch.nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, handle in _handles(module).items():
        state.setdefault(prefix + name, handle)
