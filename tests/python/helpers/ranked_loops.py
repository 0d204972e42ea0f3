"""Training loops that run on two ranks under DDP, and in one process on the mean of their losses.

A loop gets a `Run`, and gives what it has logged. The two must log the same and end with the same
weights. Every batch that a rank gets is its own half of the one process's.
"""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import embank
from embank.torch import Optimizer, convert, dense_parameters
from embank.torch._ranks import exchange

RANKS, ROWS, DIM = 2, 12, 4
ALL = torch.arange(ROWS)
LOOPS = {}


class Model(nn.Module):
    def __init__(self, tied=False, dense=True):
        super().__init__()
        self.users = nn.Embedding(ROWS, DIM)
        self.tags = nn.EmbeddingBag(ROWS, DIM, mode="sum")
        self.mix = nn.Linear(DIM, DIM) if dense else nn.Identity()
        self.head = nn.Linear(DIM, ROWS, bias=False) if tied else nn.Identity()
        if tied:
            self.head.weight = self.users.weight

    def forward(self, ids, with_tags=True, row_factor=1.0):
        rows = self.users(ids[:, 0])
        if row_factor != 1:
            rows.register_hook(lambda gradient: gradient * row_factor)
        scores = self.head(self.mix(rows + self.tags(ids) if with_tags else rows))
        return (scores - 1).square().sum() / 64


class Run:
    """With a `store` it is one rank of two. Without, it is the one process, on torch.nn."""

    def __init__(self, store, name, model, ddp):
        torch.manual_seed(0)
        self.model, self.is_rank = Model(**model), store is not None
        self.wrapped = self.model
        if self.is_rank:
            self.model = convert(copy.deepcopy(self.model), store, prefix=f"{name}/")
            self.wrapped = self.model if ddp is None else DistributedDataParallel(self.model, **ddp)

    def is_on(self, rank):
        return not self.is_rank or dist.get_rank() == rank

    def loss(self, ids, empty=(), without_tags=(), overflowing=()):
        """Each keyword lists the ranks that it holds for."""
        ranks = [dist.get_rank()] if self.is_rank else range(RANKS)
        losses = [
            self.wrapped(
                ids[:0] if rank in empty else ids[rank::RANKS],
                rank not in without_tags,
                torch.inf if rank in overflowing else 1.0,
            )
            for rank in ranks
        ]
        return sum(losses) / len(losses)

    def no_sync(self):
        return self.wrapped.no_sync() if self.is_rank else contextlib.nullcontext()

    def adagrad(self, **options):
        parameters = self.model.parameters()
        return torch.optim.Adagrad(parameters, lr=0.1, initial_accumulator_value=0.1, **options)

    def norm(self):
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        return torch.stack([each.norm() for each in gradients]).norm()

    def weights(self):
        with torch.no_grad():
            rows = self.model.users(ALL), self.model.tags(ALL.view(-1, 1))
        return [*rows, *self.model.mix.state_dict().values()]


def batches(count=3, every_row=False):
    """With `every_row`, the ranks together name all rows, which a dense Adam or momentum needs."""
    random = torch.Generator().manual_seed(1)
    if every_row:
        return [
            torch.randperm(ROWS, generator=random).view(-1, 1).repeat(1, 2) for _ in range(count)
        ]
    return torch.randint(ROWS, (count, 6, 3), generator=random)


def loop(model=None, ddp=(), name=None):
    """Registers a loop, with the options of its model and of DDP. `ddp=None` leaves DDP out."""

    def register(function):
        options = None if ddp is None else dict(ddp)
        LOOPS[name or function.__name__] = function, model or {}, options
        return function

    return register


def run(name, store=None):
    function, model, ddp = LOOPS[name]
    side = Run(store, name, model, ddp)
    return function(side), side.weights()


def impatient():
    """For a wait that no other rank will end."""
    return mock.patch.object(exchange, "timeout_of", return_value=0.1)


def train(run, optimizer, before_step=lambda: None, every_row=False):
    logged = []
    for ids in batches(every_row=every_row):
        optimizer.zero_grad()
        run.loss(ids).backward()
        logged.append(before_step())
        optimizer.step()
    return logged


@loop()
def sgd_with_momentum(run):
    optimizer = torch.optim.SGD(run.model.parameters(), lr=0.1, momentum=0.9)
    return train(run, optimizer, every_row=True)


@loop()
def adam(run):
    return train(run, torch.optim.Adam(run.model.parameters(), lr=0.01), every_row=True)


@loop()
def adagrad(run):
    return train(run, run.adagrad())


@loop()
def a_new_optimizer_starts_afresh(run):
    return [train(run, run.adagrad()) for _ in range(2)]


@loop()
@loop(ddp={"gradient_as_bucket_view": True}, name="bucket_view")
@loop(ddp={"static_graph": True}, name="static_graph")
@loop(model={"tied": True}, name="tied_head")
@loop(model={"dense": False}, name="tables_alone")
@loop(model={"dense": False}, ddp=None, name="tables_alone_without_ddp")
def clipping_by_norm(run):
    return train(run, run.adagrad(), lambda: nn.utils.clip_grad_norm_(run.model.parameters(), 0.1))


@loop()
def clipping_by_value(run):
    return train(
        run, run.adagrad(), lambda: nn.utils.clip_grad_value_(run.model.parameters(), 0.02)
    )


@loop()
def accumulation(run):
    optimizer, norms = run.adagrad(), []
    for ids in batches():
        with run.no_sync():
            run.loss(ids.flip(1)).backward()
        run.loss(ids).backward()
        norms.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.1))
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    return norms


@loop()
def empty_batches(run):
    optimizer = run.adagrad()
    for number, (ids, empty) in enumerate(zip(batches(6), [{0}, {1}, {0, 1}] * 2, strict=True)):
        optimizer.zero_grad()
        run.loss(ids, empty=empty).backward()
        if number >= 3:
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
        optimizer.step()


@loop(ddp={"find_unused_parameters": True})
def a_table_that_some_ranks_leave_out(run):
    """With `lr_decay`, the ranks agree on the rate only if they count the table's steps alike."""
    optimizer = run.adagrad(lr_decay=0.5)
    for number, (ids, ranks) in enumerate(zip(batches(6), [{0}, {0, 1}, {1}] * 2, strict=True)):
        optimizer.zero_grad()
        run.loss(ids, without_tags=ranks).backward()
        if number >= 3:
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
        optimizer.step()


@loop(ddp=None)
def all_reduce_by_hand(run):
    def average():
        for each in run.model.parameters() if run.is_rank else ():
            dist.all_reduce(each.grad)
            each.grad /= RANKS

    return train(run, run.adagrad(), average)


@loop()
def logging_on_rank_0(run):
    return train(run, run.adagrad(), lambda: run.norm() if run.is_on(0) else None)


@loop()
def logging_the_whole_matrix_on_rank_0(run):
    """That puts rank 0's rows into another order than rank 1's."""
    weight = run.model.users.weight
    return train(run, run.adagrad(), lambda: weight.grad.mean(0) if run.is_on(0) else None)


@loop()
def logging_too_late_on_rank_0(run):
    """Rank 1 has gone on by then. The error must leave DDP and the next steps as they were."""
    optimizer = run.adagrad()
    for number, ids in enumerate(batches()):
        optimizer.zero_grad()
        run.loss(ids).backward()
        optimizer.step()
        if number == 1 and run.is_rank and run.is_on(0):
            with impatient(), pytest.raises(embank.TimeoutError, match="Read it on every rank"):
                run.norm()


@loop(model={"dense": False}, ddp=None)
def logging_too_late_without_ddp(run):
    """Here rank 1 comes to its next step, and its new gradient must not be taken for the old."""
    optimizer = run.adagrad()
    for number, ids in enumerate(batches()):
        optimizer.zero_grad()
        run.loss(ids).backward()
        optimizer.step()
        if number == 1 and run.is_rank and run.is_on(0):
            with pytest.raises(embank.InvalidArgumentError, match="Read it on every rank"):
                run.norm()


@loop()
def scaler_with_logging_on_rank_0(run):
    """Rank 1's rows overflow in step 1, and rank 0's in step 3. Only some steps clip."""
    optimizer, logged = run.adagrad(), []
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0, growth_interval=2)
    for number, ids in enumerate(batches(7)):
        optimizer.zero_grad()
        scaler.scale(run.loss(ids, overflowing={1: {1}, 3: {0}}.get(number, ()))).backward()
        if number == 2 and run.is_on(0):
            logged.append(run.norm() / 1024)
        if number > 0:
            scaler.unscale_(optimizer)
        if number in (1, 4) and run.is_on(0):
            logged.append(run.norm().isfinite())
        if number in (2, 3, 5):
            nn.utils.clip_grad_norm_(run.model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        logged.append(scaler.get_scale())
    return logged


@loop()
def two_optimizers_with_torch_clipping(run):
    if not run.is_rank:
        return clipping_by_norm(run)
    options = {"lr": 0.1, "initial_accumulator_value": 0.1}
    for layer in run.model.users, run.model.tags:
        layer.table.alter(optimizer=embank.Adagrad(lr=0.1, initial_accumulator=0.1))
    optimizers = torch.optim.Adagrad(dense_parameters(run.model), **options), Optimizer(run.model)
    norms = []
    for ids in batches():
        run.loss(ids).backward()
        norms.append(nn.utils.clip_grad_norm_(run.model.parameters(), 0.1))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return norms
