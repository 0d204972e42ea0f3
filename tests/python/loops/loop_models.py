"""The model of the drawn loops, on torch.nn and in each way of putting it on embank."""

import torch
from torch import nn

from embank.torch import Embedding, EmbeddingBag, EmbeddingCollection, Feature, convert

ROWS, DIM = 9, 3


class Features(nn.Module):
    """`items` and `tags` read one table."""

    def __init__(self, users, items, tags):
        super().__init__()
        self.users, self.items, self.tags = users, items, tags

    def forward(self, inputs):
        rows = {name: getattr(self, name)(inputs[name]) for name in inputs if name != "tags"}
        return rows | ({"tags": self.tags(*inputs["tags"])} if "tags" in inputs else {})


class Model(nn.Module):
    def __init__(self, mode, padding, tied_head):
        super().__init__()
        self.features = Features(
            nn.Embedding(ROWS, DIM),
            nn.Embedding(ROWS, DIM, padding_idx=padding),
            nn.EmbeddingBag(ROWS, DIM, mode=mode, padding_idx=padding),
        )
        self.features.tags.weight = self.features.items.weight
        self.head = nn.Linear(DIM, DIM)
        self.decoder = nn.Linear(DIM, ROWS, bias=False)
        if tied_head:
            self.decoder.weight = self.features.users.weight
        self.mode = mode

    def forward(self, seed, only=("users", "items", "tags"), overflow=False, decode=True):
        """The loss of the batch `seed`, from the features `only`."""
        random = torch.Generator().manual_seed(seed)
        inputs = self._batch(random)
        rows = self.features({name: inputs[name] for name in only})
        if overflow and rows[only[0]].requires_grad:
            rows[only[0]].register_hook(lambda gradient: gradient * torch.inf)
        # The offset wants a gradient, so that backward runs even if everything is frozen.
        offset = torch.randn(4, DIM, generator=random).to(self.head.weight).requires_grad_()
        hidden = self.head(offset + sum(each.view(4, -1, DIM).sum(1) for each in rows.values()) / 2)
        scores = self.decoder(hidden.tanh()) if decode else hidden
        return (scores.float() - 0.5).square().mean()

    def _batch(self, random):
        users, items, tags = (
            torch.randint(ROWS, s, generator=random) for s in [(4,), (4, 2), (6,)]
        )
        offsets = torch.tensor([0, *torch.randint(7, (3,), generator=random).sort().values])
        weights = torch.rand(6, generator=random).add(0.5).to(self.head.weight.dtype)
        kind = int(torch.randint(3, (), generator=random)) if self.mode == "sum" else 0
        bags = (tags, offsets, weights.requires_grad_(kind == 2)) if kind else (tags, offsets)
        return {"users": users, "items": items, "tags": bags}


def on_torch(mode, padding, tied_head):
    torch.manual_seed(0)
    return Model(mode, padding, tied_head)


def on_embank(store, layers, mode, padding, tied_head, **options):
    model = on_torch(mode, padding, tied_head)
    if layers == "converted":
        return convert(model, store, **options)
    matrices = {name: getattr(model.features, name).weight.detach() for name in ["users", "items"]}
    if layers != "unbounded":
        options["vocabulary_size"] = ROWS
    if layers == "collection":
        features = {
            "users": "users",
            "items": Feature("items", padding_idx=padding),
            "tags": Feature("items", mode=mode, padding_idx=padding),
        }
        model.features = EmbeddingCollection(
            store, dict.fromkeys(matrices, DIM), features, **options
        )
    else:
        model.features = Features(
            Embedding(store, "users", DIM, **options),
            Embedding(store, "items", DIM, padding_idx=padding, **options),
            EmbeddingBag(store, "items", DIM, mode=mode, padding_idx=padding, **options),
        )
    for name, matrix in matrices.items():
        store.table(name).assign(torch.arange(ROWS), matrix)
    if layers == "tied":
        model.features.tags.weight = model.features.items.weight
    if tied_head:
        model.decoder.weight = model.features.users.weight
    return model


def table_parameters(model):
    """Those of the users and of the items."""
    return list(model.features.parameters())[:2]


def other_parameters(model):
    tables = set(map(id, model.features.parameters()))
    return [each for each in model.parameters() if id(each) not in tables]
