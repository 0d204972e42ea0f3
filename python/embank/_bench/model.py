"""The benchmark's model and training loop, which are the same for torch.nn and for embank."""

from collections.abc import Sequence

import torch
from torch import nn

from embank._bench.workloads import ADAGRAD_EPS, ADAM_EPS, LR, Ids, Workload


def initial_matrix(workload: Workload) -> torch.Tensor:
    """All tables, one after the other."""
    matrix = torch.empty(workload.tables * workload.rows, workload.dim)
    for table, first, rows in workload.initial_rows():
        start = table * workload.rows + first
        matrix[start : start + len(rows)] = torch.from_numpy(rows)
    return matrix


class Model(nn.Module):
    """A layer for each table. It has no dense part, whose time would hide that of the tables."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self._has_tied_head = workload.variant == "tied head"
        # A tied head gives every row a gradient.
        shape, sparse = (workload.rows, workload.dim), not self._has_tied_head
        self.tables = nn.ModuleList(
            nn.Embedding(*shape, sparse=sparse, _weight=rows)
            if workload.bag == 1
            else nn.EmbeddingBag(*shape, mode="sum", sparse=sparse, _weight=rows)
            for rows in torch.split(initial_matrix(workload), workload.rows)
        )

    def forward(self, batch: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The rows of each table, and then the scores of a tied head."""
        outputs = [table(ids) for table, ids in zip(self.tables, batch, strict=True)]
        if self._has_tied_head:
            outputs.append(nn.functional.linear(outputs[0], self.get_parameter("tables.0.weight")))
        return outputs


class ModelTrainer:
    """Runs a workload's steps on a model, with one of torch's own optimizers."""

    def __init__(self, model: nn.Module, workload: Workload) -> None:
        torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
        self.model, self._workload = model, workload
        self._gradients = list(torch.tensor(workload.gradients()))
        self._optimizer: torch.optim.Optimizer
        if workload.optimizer == "adam":
            self._optimizer = torch.optim.SparseAdam(model.parameters(), LR, eps=ADAM_EPS)
        else:
            # From 0, Adagrad ignores a gradient's scale. Clipping would then not show in the rows,
            # and the rounding of a head's tiniest gradients would.
            start = 1e-4 if workload.variant in ("clipped", "tied head") else 0
            self._optimizer = torch.optim.Adagrad(
                model.parameters(), LR, initial_accumulator_value=start, eps=ADAGRAD_EPS
            )

    def inputs(self, batch: Ids) -> list[torch.Tensor]:
        """What a data loader would give: a tensor for each table, with a line for each bag."""
        ids, bag = torch.from_numpy(batch), self._workload.bag
        return list(ids if bag == 1 else ids.view(len(batch), -1, bag))

    def run(self, batch: list[torch.Tensor]) -> list[torch.Tensor]:
        self._optimizer.zero_grad()
        outputs: list[torch.Tensor] = self.model(batch)
        if self._workload.variant == "tied head":
            loss = nn.functional.cross_entropy(outputs.pop(), batch[0].flip(0), reduction="sum")
            torch.autograd.backward(loss)
        else:
            torch.autograd.backward(outputs, self._gradients)
        if self._workload.variant == "clipped":
            self.clip(1.0)
        self._optimizer.step()
        return outputs

    def clip(self, max_norm: float) -> None:
        nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)
