"""One model on torch.nn and on embank, and the loops that train both alike."""

import copy

import torch
from torch import nn
from torch.testing import assert_close

import embank
from embank.torch import EmbeddingCollection, Feature, Optimizer, convert

ROWS, DIM, LR = 12, 4, 0.1
ALL = torch.arange(ROWS)
RULE = embank.Adagrad(lr=LR, initial_accumulator=0.1)


class Features(nn.Module):
    """What a collection does, in torch.nn. `items` serves two features."""

    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(ROWS, DIM)
        self.items = nn.Embedding(ROWS, DIM)
        self.tags = nn.EmbeddingBag(ROWS, DIM, mode="sum")
        self.tags.weight = self.items.weight

    def forward(self, inputs):
        layers = {"user": self.users, "item": self.items, "tags": self.tags}
        return {name: layers[name](ids) for name, ids in inputs.items()}


def inputs_of(ids):
    return {"user": ids[:, 0], "item": ids[:, 1], "tags": ids}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = Features()
        self.head = nn.Linear(DIM, 1)

    def forward(self, ids, row_factor=1.0):
        """`row_factor` multiplies the gradients of the users' rows, and no others."""
        rows = self.features(inputs_of(ids))
        if row_factor != 1:
            rows["user"].register_hook(lambda gradient: gradient * row_factor)
        scores = self.head(rows["user"] * rows["item"] + rows["tags"])
        return (scores.float() - 1).square().sum() / 16


class Side:
    """A model with its optimizers for dense parameters and for rows."""

    def __init__(self, model, wrap):
        self.model, self.wrapped = model, wrap(model)
        self.dense = torch.optim.SGD(model.head.parameters(), lr=LR)
        self.on_embank = type(next(model.features.children(), None)) is not nn.Embedding
        if self.on_embank:
            self.sparse = Optimizer(self.wrapped)
        else:
            weights = model.features.parameters()
            self.sparse = torch.optim.Adagrad(weights, lr=LR, initial_accumulator_value=0.1)

    def step(self):
        for optimizer in self.dense, self.sparse:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, ids):
        loss = self.wrapped(ids)
        loss.backward()
        self.step()
        return loss.detach()

    def scaled_step(self, scaler, loss, max_norm=None):
        scaler.scale(loss).backward()
        if max_norm is not None:
            scaler.unscale_(self.dense)
            scaler.unscale_(self.sparse)
            self.clip(max_norm)
        for optimizer in self.dense, self.sparse:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()

    def clip(self, max_norm):
        if self.on_embank:
            return self.sparse.clip_grad_norm_(max_norm, self.model.parameters())
        return nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)

    def weights(self):
        with torch.no_grad():
            rows = self.model.features({"user": ALL, "item": ALL})
        return {**rows, **self.model.head.state_dict()}


def twins(store, kind="collection", wrap=lambda model: model, prefix=""):
    """embank's side and torch's. `kind` is "collection", or "converted" for a layer each."""
    torch.manual_seed(0)
    reference = Model()
    model = copy.deepcopy(reference)
    if kind == "converted":
        convert(model, store, RULE, prefix=prefix)
    else:
        users, items = prefix + "users", prefix + "items"
        model.features = EmbeddingCollection.from_pretrained(
            store,
            {users: model.features.users.weight, items: model.features.items.weight},
            {"user": users, "item": items, "tags": Feature(items, mode="sum")},
            freeze=False,
            optimizer=RULE,
        )
    return Side(model, wrap), Side(reference, wrap)


def batches(count):
    return torch.randint(ROWS, (count, 6, 3), generator=torch.Generator().manual_seed(1))


def assert_alike(sides, loop):
    """`loop(side)` gives the same result on both sides, and moves their weights alike."""
    before = sides[1].weights()["user"]
    ours, theirs = ((loop(side), side.weights()) for side in sides)
    assert_close(ours, theirs)
    assert not torch.equal(before, theirs[1]["user"])
