"""Lets a layer derive from its counterpart in `torch.nn`, since programs pick modules by type."""

import torch

from embank.torch._ranks.group import is_asked_by_ddp
from embank.torch._state.callers import check_not_publishing_mark


class LikeTorch(torch.nn.Module):
    """Goes just before torch's class among a layer's bases."""

    norm_type = 2.0

    def __init__(self) -> None:
        torch.nn.Module.__init__(self)  # The constructor of torch's layer would allocate a weight.

    @property
    def sparse(self) -> bool:
        """It changes nothing, but DDP must not expect a sparse gradient for the handle."""
        return not is_asked_by_ddp() and bool(vars(self).get("sparse"))

    @sparse.setter
    def sparse(self, value: bool) -> None:
        vars(self)["sparse"] = value

    @property
    def _tied_weights_keys(self) -> None:
        """transformers asks each module for this before `save_pretrained` writes the weights."""
        if self.num_embeddings is not None:
            check_not_publishing_mark(self, vars(self)["table"].name)
