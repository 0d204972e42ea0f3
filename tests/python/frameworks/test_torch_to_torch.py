"""Taking a model out of the store: to_torch, the padding of exports, and what tracers are told."""

import copy
import pickle

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._script import script
from torch.jit._trace import trace
from torch.testing import assert_close

import embank
from embank.torch import Embedding, EmbeddingBag, EmbeddingCollection, Feature, convert, to_torch
from layer_checks import ALL, DIM, IDS, ROWS, STARTS

pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated", "ignore::torch.jit.TracerWarning")

LINES, WEIGHTS = IDS.view(2, -1), torch.linspace(0.5, 2, len(IDS))
OTHER_LINES = torch.tensor([[9, 3, 1, 0], [3, 3, 3, 3]])
SIZED = {"vocabulary_size": ROWS}


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


class Doubled(nn.Embedding):
    def forward(self, ids):
        return super().forward(ids) * self.factor


def test_a_converted_model_comes_back_as_it_was(shared_store):
    model = nn.ModuleDict(
        {
            "head": nn.Linear(DIM, ROWS),
            "words": nn.Embedding(ROWS, DIM, padding_idx=3, sparse=True),
            "tied": nn.EmbeddingBag(ROWS, DIM, mode="sum", include_last_offset=True),
            "frozen": nn.Embedding.from_pretrained(torch.randn(ROWS, DIM).half(), padding_idx=1),
            "own": Doubled(ROWS, DIM).eval(),
        }
    )
    model.head.weight = model.tied.weight = model.words.weight
    model.own.factor, model["again"] = nn.Parameter(torch.tensor(2.0)), model.words
    converted = convert(copy.deepcopy(model), shared_store)
    pickled = pickle.dumps(to_torch(converted))
    assert b"embank" not in pickled
    plain = pickle.loads(pickled)
    assert repr(plain) == repr(model)
    assert_close(plain.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert plain.head.weight is plain.words.weight is plain.tied.weight
    assert plain.again is plain.words
    for ours, torchs in zip(plain.modules(), model.modules(), strict=True):
        assert (type(ours), ours.training) == (type(torchs), torchs.training)
    assert [p.requires_grad for p in plain.parameters()] == [
        p.requires_grad for p in model.parameters()
    ]
    plain.own.factor.data.zero_()
    plain.words.weight.data.zero_()
    assert torch.equal(converted.own(ALL), model.own(ALL))
    assert torch.equal(converted.words(ALL), model.words(ALL))


def test_each_layer_keeps_its_padding_and_its_hooks(store):
    layers = nn.ModuleList(Embedding(store, "t", DIM, padding_idx=p, **SIZED) for p in (3, None))
    layers[0].register_forward_hook(lambda layer, ids, rows: 2 * rows)
    for plain, layer in zip(to_torch(layers), layers, strict=True):
        assert type(plain) is nn.Embedding
        assert torch.equal(plain(ALL), layer(ALL))


def test_a_table_with_no_vocabulary_is_refused(store):
    with pytest.raises(embank.InvalidArgumentError, match=r"'t'.*vocabulary_size"):
        to_torch(Embedding(store, "t", DIM))


@pytest.mark.parametrize("padding", [None, 3])
def test_sequences_and_sqrtn_give_the_same_outputs(store, padding):
    options = {"padding_idx": padding, **SIZED}
    for closed in False, True:
        options["include_last_offset"] = closed
        for layer in (
            Embedding(store, "t", DIM, max_sequence_length=2, **options),
            Embedding(store, "t", DIM, max_sequence_length=6, **options),
            EmbeddingBag(store, "t", DIM, mode="sqrtn", **options),
        ):
            plain = to_torch(layer)
            for arguments in (LINES,), (IDS, STARTS):
                assert_close(plain(*arguments), layer(*arguments))
        assert_close(plain(IDS, STARTS, WEIGHTS), layer(IDS, STARTS, WEIGHTS))


FEATURES = {
    "default": Feature("a.b"),
    "rows": Feature("a.b", "none", padding_idx=3),
    "mean": Feature("a.b", "mean", padding_idx=3),
    "sum": Feature("c", "sum"),
    "sqrtn": Feature("c", "sqrtn", padding_idx=3),
    "sequence": Feature("c", max_sequence_length=3, padding_idx=3),
}


class Features(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.features = EmbeddingCollection(store, {"a.b": DIM, "c": 2}, FEATURES, **SIZED)

    def forward(self, ids):
        outputs = [self.features(dict.fromkeys(FEATURES, ids))]
        outputs.append(self.features(dict.fromkeys(FEATURES, (ids.view(-1), STARTS))))
        return torch.cat([each.flatten() for found in outputs for each in found.values()])


def test_a_collection_gives_the_same_outputs_and_can_be_traced(shared_store):
    model = Features(shared_store)
    plain = to_torch(model)
    pooled = ["default", "mean", "sum", "sqrtn"]
    bags = embank.Bags(IDS.numpy(), np.array([0, 2, 2, len(IDS)]), WEIGHTS.numpy(), "sqrtn")
    for value in IDS, (IDS, STARTS, WEIGHTS), bags:
        inputs = dict.fromkeys(pooled, value)
        assert_close(plain.features(inputs), model.features(inputs))
    for graph in plain, trace(plain, LINES):
        assert_close(graph(OTHER_LINES), model(OTHER_LINES))


def exported(store, folder, format="safetensors"):
    path = folder / f"{store.version}.safetensors"
    embank.export_checkpoint(format, store.checkpoint(), path)
    return safetensors.torch.load_file(path)


def test_an_export_has_zeros_where_padding_reads_as_zeros(embedded, tmp_path):
    store = embedded.open()
    layer = Embedding(store, "rows", DIM, padding_idx=-1, **SIZED)
    filled = store.create_table("filled", DIM, **SIZED)
    filled.assign(ALL, torch.ones(ROWS, DIM))
    version, bags = store.version, EmbeddingBag(store, "filled", DIM, padding_idx=2)
    assert store.version == version
    torch.optim.SGD(bags.parameters())
    features = {"history": Feature("shared", padding_idx=0), "target": "shared"}
    EmbeddingCollection(store, {"shared": DIM}, features, initializer=1.0, **SIZED)
    own = torch.ones(ROWS, DIM)
    Embedding.from_pretrained(store, "own", own, padding_idx=0)
    expected = {
        "rows": layer(ALL).detach(),
        "filled": own.index_fill(0, ALL[2], 0),
        "shared": own.index_fill(0, ALL[0], 0),
        "own": own,
    }
    embedded.crash()
    store = embedded.open()
    assert_close(exported(store, tmp_path), expected, atol=0, rtol=0)
    assert len(store.table("rows")) == 0
    # A row that another layer reads, and that is stored, must not be lost.
    store.table("shared").assign([0], torch.ones(1, DIM))
    Embedding(store, "filled", DIM, **SIZED)
    assert_close(exported(store, tmp_path), expected | {"shared": own, "filled": own})


def test_a_checkpoint_tells_exports_of_a_readers_padding(embedded, tmp_path):
    store = embedded.open()
    store.create_table("t", DIM, **SIZED).assign(ALL, torch.ones(ROWS, DIM))
    layer = Embedding(store, "t", DIM, padding_idx=0)
    assert torch.equal(exported(store, tmp_path)["t"], layer(ALL))


class Head(nn.Module):
    """Uses a table only as a matrix."""

    def __init__(self, store):
        super().__init__()
        self.words = Embedding(store, "t", DIM, **SIZED)

    def forward(self, ids):
        return ids.unsqueeze(-1).expand(-1, -1, DIM).float() @ self.words.weight.T


MODELS = {
    "rows": lambda store: nn.Sequential(Embedding(store, "t", DIM, **SIZED), nn.Linear(DIM, 1)),
    "bags": lambda store: EmbeddingBag(store, "t", DIM, **SIZED),
    "collection": Features,
    "head": Head,
}
TRACERS = {
    "trace": lambda model: trace(model, LINES),
    "trace of a function": lambda model: trace(lambda ids: model(ids), LINES),
    "script": script,
    "fx": torch.fx.symbolic_trace,
    "make_fx": lambda model: make_fx(model)(LINES),
    "export": lambda model: torch.export.export(model, (LINES,), strict=False),
    "strict export": lambda model: torch.export.export(model, (LINES,), strict=True),
    "vmap": lambda model: torch.vmap(model)(LINES[None]),
    "grad": lambda model: torch.func.grad(lambda x: (x * model(LINES)).sum())(torch.ones(())),
    "jvp": lambda model: torch.func.jvp(lambda x: x * model(LINES), (WEIGHTS[0],), (WEIGHTS[0],)),
}


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_tracer_is_refused(store, kind, tracer):
    model = MODELS[kind](store)
    expected = model(LINES)
    for trains in True, False:
        with pytest.raises(embank.InvalidArgumentError, match=r"embank\.torch\.to_torch"):
            TRACERS[tracer](model.requires_grad_(trains))
    assert torch.equal(model(LINES), expected)


@pytest.mark.long
@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("kind", ["rows", "collection"])
def test_onnx_is_refused_and_takes_the_plain_copy(store, tmp_path, kind, dynamo):
    onnxruntime = pytest.importorskip("onnxruntime")
    model, path = MODELS[kind](store).eval(), str(tmp_path / "m.onnx")
    with pytest.raises(embank.InvalidArgumentError, match=r"embank\.torch\.to_torch"):
        torch.onnx.export(model, (LINES,), path, dynamo=dynamo)
    program = torch.export.export(to_torch(model), (LINES,))
    assert_close(program.module()(OTHER_LINES), model(OTHER_LINES))
    torch.onnx.export(to_torch(model), (LINES,), path, input_names=["ids"], dynamo=dynamo)
    (output,) = onnxruntime.InferenceSession(path).run(None, {"ids": OTHER_LINES.numpy()})
    assert_close(torch.from_numpy(output), model(OTHER_LINES).detach())


@pytest.mark.long
@pytest.mark.parametrize("kind", ["rows", "head"])
def test_compiling_is_no_tracing(store, kind):
    model = MODELS[kind](store)
    assert_close(torch.compile(model, backend="aot_eager")(LINES), model(LINES))
