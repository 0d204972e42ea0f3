"""The names that a whole model needs to be unpickled, if release 0.1.0 pickled it."""

from typing import Any

import torch


class Tape:
    """Each layer had one for each table. A pickle holds none of its gradients."""

    def __init__(self, table: str) -> None:
        self.table = table


def zero_grad(module: torch.nn.Module, *args: Any, **kwargs: Any) -> None:
    type(module).zero_grad(module, *args, **kwargs)


def requires_grad(module: torch.nn.Module, requires_grad: bool = True) -> torch.nn.Module:
    return type(module).requires_grad_(module, requires_grad)
