"""What the peers that compute with PyTorch share."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from contenders import Contender, Setting
from embank._bench.model import ModelTrainer
from embank._bench.workloads import ADAGRAD_EPS, LR, Floats, Ids

THREADS = sorted({1, len(os.sched_getaffinity(0))})


class TorchContender(Contender):
    version = f"PyTorch {torch.__version__}"
    settings: Sequence[Setting] = tuple({"threads": count} for count in THREADS)

    def use(self, setting: Setting) -> None:
        torch.set_num_threads(setting["threads"])


class ModelContender(TorchContender):
    def __init__(self, trainer: ModelTrainer) -> None:
        self._trainer = trainer

    def prepare(self, batch: Ids) -> Any:
        return self._trainer.inputs(batch)

    def pull(self, batch: Any) -> Any:
        """torch.nn has applied a step when its optimizer returns, so nothing is to wait for."""

    def run(self, batch: Any) -> list[torch.Tensor]:
        return self._trainer.run(batch)

    def as_array(self, rows: list[torch.Tensor]) -> Floats:
        return torch.stack(rows).detach().numpy()


class Distinct:
    """The distinct ones among some ids. Faster than `torch.unique` and `index_add_`."""

    def __init__(self, ids: Ids) -> None:
        # One sort of small ids, each with its position in the low bits.
        keys = np.sort(ids.ravel() << 32 | np.arange(ids.size))
        ordered, order = keys >> 32, keys & 0xFFFFFFFF
        is_first = np.concatenate([[True], ordered[1:] != ordered[:-1]])
        starts, places = np.flatnonzero(is_first), np.empty_like(order)
        places[order] = np.cumsum(is_first) - 1
        self.ids, self._order, self._starts, self._places = map(
            torch.from_numpy, (ordered[starts], order, starts, places)
        )

    def repeated(self, rows: torch.Tensor) -> torch.Tensor:
        """From a row for each distinct id, a row for every id."""
        return rows.index_select(0, self._places)

    def summed(self, grads: torch.Tensor) -> torch.Tensor:
        """From a gradient for every id, a gradient for each distinct id."""
        return torch.nn.functional.embedding_bag(self._order, grads, self._starts, mode="sum")


def adagrad_change(sums: torch.Tensor, grads: torch.Tensor) -> torch.Tensor:
    """Updates `sums`, and turns `grads` into what the rows must gain."""
    return grads.div_(sums.addcmul_(grads, grads).sqrt().add_(ADAGRAD_EPS)).mul_(-LR)
