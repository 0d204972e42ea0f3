"""One trainer. Whether trainers wait for one another is the node's setting, not this loop's."""

import itertools
from argparse import Namespace
from collections.abc import Iterator

import torch

import embank
import embank.torch
from dlrm import criteo
from dlrm.model import ADAGRAD, DLRM, embeddings_in


class StoredWeights:
    """Trains a model's dense weights in the store, where async trainers too can share them."""

    def __init__(self, store: embank.Store, model: torch.nn.Module) -> None:
        self.store = store
        self.parameters = dict(model.named_parameters())
        store.init_dense(self.parameters, optimizer=ADAGRAD)  # Only the first call ever counts.

    def pull(self) -> None:
        for name, value in (self.store.pull_dense() or {}).items():
            self.parameters[name].detach().copy_(torch.from_numpy(value))

    def push(self) -> None:
        self.store.push(dense={name: each.grad for name, each in self.parameters.items()})


def all_batches(options: Namespace) -> Iterator[list[criteo.Line]]:
    for _ in range(options.epochs):
        yield from criteo.batches(options.files, options.batch_size)


def train(store: embank.Store, options: Namespace, rank: int) -> list[float]:
    """Goes on from the newest checkpoint, if there is one. Gives the loss of every step so far."""
    settings = {
        "files": [path.name for path in options.files],
        "--batch-size": options.batch_size,
        "--dim": options.dim,
    }
    saved = embank.torch.load(store) if options.dir else None
    losses: list[float] = saved["losses"] if saved else []
    for name, value in saved["settings"].items() if saved else ():
        if value != settings[name]:
            problem = f"the run in --dir has {name} {value}, not {settings[name]}"
            raise embank.InvalidArgumentError(problem)
    if saved and rank == 0:
        print(f"resuming after step {len(losses)}", flush=True)
    model = DLRM(embeddings_in(store, options.dim), options.dim)
    dense = StoredWeights(store, model)
    sparse = embank.torch.Optimizer(model, average=options.mode == "sync")

    def save() -> None:
        if options.dir:
            embank.torch.save(store, {"settings": settings, "losses": losses})

    if not saved:
        save()  # So that a kill in the first steps has a start to go back to.
    remaining = itertools.islice(all_batches(options), len(losses), None)
    while True:
        shares = []
        for lines in itertools.islice(remaining, options.every):
            dense.pull()
            model.zero_grad()
            share = model.total_loss(criteo.parse(lines[rank :: options.trainers])) / len(lines)
            torch.autograd.backward(share * options.trainers)
            sparse.step()
            dense.push()
            shares.append(share.item())
        if not shares:
            return losses
        # Async trainers meet only here, so one step count is the data position of them all.
        recent = torch.tensor(shares)
        if options.trainers > 1:
            torch.distributed.all_reduce(recent)
        losses += recent.tolist()
        save()
        if rank == 0:
            print(f"step {len(losses)}: loss {recent.mean():.6f}", flush=True)
