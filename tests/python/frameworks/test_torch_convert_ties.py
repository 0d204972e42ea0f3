"""convert, for weights that other modules share or hold, and for subclasses of torch's layers."""

import copy
import functools
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from checks import refused
from embank.torch import Embedding, convert
from embank.torch._converting import obstacles
from layer_checks import ALL, DIM, IDS, ROWS, STARTS


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Scaled(nn.Embedding):
    def __init__(self):
        super().__init__(ROWS, DIM, padding_idx=3)
        self.offset, self.gain = 1, nn.Parameter(torch.tensor(2.0))
        self.norm = nn.LayerNorm(DIM)
        self.register_buffer("scale", torch.tensor(3.0), persistent=False)

    def forward(self, ids):
        rows = super().forward((ids + self.offset) % self.num_embeddings)
        return self.norm(rows) * self.gain + rows * self.scale.to(self.weight.dtype)


class Positions(nn.Embedding):
    def forward(self, ids):
        return self.weight[: len(ids)] + self.weight[ids]


class Bags(nn.EmbeddingBag):
    def forward(self, ids):
        return super().forward(ids, STARTS).tanh()


class Tied(nn.Module):
    def __init__(self, words):
        super().__init__()
        self.head = nn.Linear(DIM, ROWS)
        self.words = words
        self.head.weight = words.weight

    def forward(self, ids):
        return self.head(self.words(ids))


class Listed(nn.Module):
    """Calls its layer from where torch does not see it."""

    def __init__(self, layer):
        super().__init__()
        self.words, self.features = layer, [Box(layer)]

    def forward(self, ids):
        assert isinstance(self.features[0].content, nn.Embedding)
        return self.features[0].content(ids)


def outputs_while_training(model):
    optimizer, outputs = torch.optim.SGD(model.parameters(), lr=0.05), []
    for _ in range(3):
        optimizer.zero_grad()
        outputs.append(model(IDS))
        outputs[-1].sin().sum().backward()
        optimizer.step()
    return outputs


@pytest.mark.parametrize(
    "make",
    [
        lambda: Tied(nn.Embedding(ROWS, DIM, padding_idx=3)),
        lambda: Tied(Scaled()),
        Scaled,
        lambda: Listed(nn.Embedding(ROWS, DIM)),
        lambda: Listed(Scaled()),
        lambda: Positions(ROWS, DIM),
        lambda: Bags(ROWS, DIM),
    ],
)
def test_tied_heads_and_subclasses_train_as_in_torch(shared_store, make):
    plain = make()
    model = convert(copy.deepcopy(plain), shared_store)
    assert [name for name, _ in model.named_parameters()] == [*dict(plain.named_parameters())]
    assert_close(outputs_while_training(model), outputs_while_training(plain), atol=1e-4, rtol=1e-4)
    assert shared_store.table(shared_store.tables()[0]).steps == 3


def test_a_subclass_survives_copies_and_a_second_convert(served):
    model = convert(Tied(Scaled()), served.open())
    assert isinstance(model.words, Scaled)
    assert isinstance(model.words, Embedding)
    for other in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert other.head.weight is other.words.weight
        assert torch.equal(other(IDS), model(IDS))
    words = model.words
    assert convert(model, served.store).words is words


def test_a_tie_that_cannot_be_kept_is_refused(store, monkeypatch):
    model = Tied(nn.Embedding(ROWS, DIM))
    with refused(store, match="tied to 'head.weight', which stays"):
        convert(model, store, exclude="head")
    monkeypatch.setattr(obstacles, "MAX_MATRIX_NUMBERS", ROWS * DIM - 1)
    with refused(store, match="tied to 'head.weight', and has more than"):
        convert(model, store)


def test_models_that_share_a_layer_are_not_converted_apart(store):
    words = nn.Embedding(ROWS, DIM)
    first = convert(Tied(words), store, prefix="first/")
    with refused(store, match="shares its weight.*in one call"):
        convert(nn.Sequential(words), store, prefix="second/")
    assert store.tables() == [first.words.table.name]


class Box:
    __slots__ = ("content",)

    def __init__(self, content):
        self.content = content


def closure_over(value):
    return lambda: value


HOLDERS = {
    "regularised": lambda layer: [([*layer.named_parameters()], 0.0, 1e-5)],
    "dict": lambda layer: {"decay": {layer.weight: 1}},
    "object": lambda layer: Box(layer.weight),
    "closure": lambda layer: closure_over(layer.weight),
    "partial": lambda layer: functools.partial(nn.functional.linear, weight=layer.weight),
    "view": lambda layer: layer.weight[2:].T,
    "data": lambda layer: layer.weight.data[-1, -1],
    "parameter": lambda layer: nn.Parameter(layer.weight.data[1:]),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_weight_that_the_model_also_holds_elsewhere_is_refused(store, holder):
    model = nn.Sequential(nn.Embedding(ROWS, DIM), nn.Sequential(nn.Embedding(ROWS, DIM)))
    model[1].held = HOLDERS[holder](model[1][0])
    with refused(store, match=r"layer '1\.0'.*'1\.held'.*exclude=\['1\.0'\]"):
        convert(model, store)
    convert(model, store, exclude="1.0")
    assert store.tables() == ["0"]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_buffer_of_the_weights_memory_is_refused(store, device):
    model = nn.Sequential(nn.Embedding(ROWS, DIM, device=device))
    model.register_buffer("rows", model[0].weight.detach())
    with refused(store, match="shares memory with 'rows'"):
        convert(model, store)


def test_what_cannot_go_stale_is_no_obstacle(store):
    halves = torch.randn(2, ROWS, DIM)
    model = nn.Sequential(nn.Embedding.from_pretrained(halves[0], freeze=False))
    model.neighbour, model.snapshot = halves[1], model[0].weight.detach().clone()
    model.optimizer, model.itself = torch.optim.SGD(model.parameters(), 1), [model, model.forward]
    model.compiled = [torch.compile(model, backend="eager")]
    assert torch.equal(convert(model, store)(ALL), halves[0])
