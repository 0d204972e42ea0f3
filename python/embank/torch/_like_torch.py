"""Lets a layer derive from its counterpart in `torch.nn`, since programs pick modules by type."""

import sys

import torch


class LikeTorch(torch.nn.Module):
    """Goes just before torch's class among a layer's bases."""

    norm_type = 2.0

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)  # The constructor of torch's layer would allocate a weight.

    @property
    def sparse(self) -> bool:
        """It changes nothing, but DDP must not expect a sparse gradient for the handle."""
        is_ddp = sys._getframe(1).f_globals.get("__name__") == "torch.nn.parallel.distributed"
        return not is_ddp and bool(vars(self).get("sparse"))

    @sparse.setter
    def sparse(self, value: bool) -> None:
        vars(self)["sparse"] = value
