"""embank.torch on CUDA tensors: against torch.nn, and how often the host must wait."""

import pytest
import torch

import embank
from checks import contents
from cuda_checks import IDS, STARTS, assert_close, host_trips
from embank.torch import Embedding, EmbeddingBag, Optimizer
from layer_twins import ALL, DIM, Twins, batches, clip, plain_step

WEIGHTS = [1, -3, 2, 0, 0.5, 2, 1, 4]


def build(kind, store, name="t", **options):
    return kind(store, name, DIM, optimizer=embank.SGD(lr=0.5), seed=1, **options)


@pytest.fixture
def twins(shared_store, cuda):
    """embank's model is on the GPU, and torch's stays on the CPU."""
    twins = Twins(shared_store)
    twins.model.to(cuda)
    return twins


def train(twins, cuda, step, trips):
    """Three steps on each side. Each of embank's makes `trips` trips to the host."""
    for number, ids in enumerate(batches(3)):
        on_gpu = ids.to(cuda)
        with host_trips(trips):
            step(twins.model, twins.sparse, on_gpu, number)
        step(twins.twin, twins.reference, ids, number)
    for name in "users", "items":
        assert_close(getattr(twins.model, name)(ALL).cpu(), getattr(twins.twin, name).weight)


def test_a_training_step_stays_on_the_gpu(twins, cuda):
    train(twins, cuda, lambda model, optimizer, ids, _: plain_step(model, optimizer, ids), trips=0)


@pytest.mark.parametrize("max_norm", [0.5, 1e6])
def test_clipping_stays_on_the_gpu(twins, cuda, max_norm):
    norms = []

    def step(model, optimizer, ids, _):
        model.zero_grad()
        model(ids).backward()
        norms.append(clip(model, optimizer, max_norm))
        optimizer.step()

    train(twins, cuda, step, trips=0)
    assert norms[0].device == cuda
    assert_close(torch.stack(norms[::2]).cpu(), torch.stack(norms[1::2]))
    assert_close(twins.model.head.weight.grad.cpu(), twins.twin.head.weight.grad)


@pytest.mark.parametrize("clipped", [False, True])
def test_grad_scaler_waits_only_to_learn_of_an_overflow(twins, cuda, clipped):
    scalers = {kind: torch.amp.GradScaler(kind, init_scale=1024.0) for kind in ("cuda", "cpu")}

    def step(model, optimizer, ids, number):
        scaler = scalers[ids.device.type]
        model.zero_grad()
        scaler.scale(model(ids) * (torch.inf if number == 1 else 1)).backward()
        if clipped:
            scaler.unscale_(optimizer)
            model.head.zero_grad()
            clip(model, optimizer, 0.5)
        scaler.step(optimizer)
        scaler.update()

    train(twins, cuda, step, trips=1)
    assert (scalers["cuda"].get_scale(), twins.model.users.table.steps) == (512, 2)


# The layer, its options, whether it takes offsets and weights, and its trips forward and backward.
CASES = {
    "rows": (Embedding, {}, False, None, 0, 0),
    "padded rows": (Embedding, {"padding_idx": 0}, False, None, 0, 1),
    "2-D bags": (EmbeddingBag, {}, False, None, 0, 0),
    "bags": (EmbeddingBag, {"mode": "sqrtn"}, True, None, 0, 0),
    "closed bags": (EmbeddingBag, {"include_last_offset": True}, True, None, 0, 0),
    "weights": (EmbeddingBag, {}, True, "fixed", 0, 0),
    "padded 2-D bags": (EmbeddingBag, {"padding_idx": 0}, False, "fixed", 1, 0),
    "padded bags": (EmbeddingBag, {"padding_idx": 0}, True, None, 2, 0),
    "learned 2-D weights": (EmbeddingBag, {"mode": "sum"}, False, "learned", 0, 0),
    "learned weights": (EmbeddingBag, {"mode": "sqrtn"}, True, "learned", 1, 0),
    "padded learned weights": (EmbeddingBag, {"padding_idx": 0}, True, "learned", 2, 0),
}


@pytest.mark.parametrize("case", CASES)
def test_a_layer_trains_as_it_does_on_the_cpu(shared_store, cuda, case):
    kind, options, with_offsets, weighted, forward_trips, backward_trips = CASES[case]

    def run(device, name, trips):
        layer = build(kind, shared_store, name, device=device.type, **options)
        optimizer = Optimizer(layer)
        shape = (8,) if with_offsets else (2, 4)
        ids = torch.tensor(IDS, device=device).view(shape)
        offsets = torch.tensor(STARTS, device=device) if with_offsets else None
        weights = torch.tensor(WEIGHTS, device=device).view(shape) if weighted else None
        if weighted == "learned":
            weights.requires_grad_()
        with host_trips(forward_trips * trips):
            output = layer(ids) if kind is Embedding else layer(ids, offsets, weights)
        with host_trips(backward_trips * trips):
            output.sin().sum().backward()
            norm = optimizer.clip_grad_norm_(1.0)
            optimizer.step()
        results = [output, norm, torch.as_tensor(layer.table.pull(ALL.to(device)))]
        results += [weights.grad] if weighted == "learned" else []
        assert {result.device for result in results} == {device}
        return [result.cpu() for result in results], sorted(contents(layer.table))

    assert_close(run(cuda, "gpu", trips=1), run(torch.device("cpu"), "cpu", trips=0))


def test_empty_and_wholly_padded_batches_store_nothing(shared_store, cuda):
    rows, bags = (build(kind, shared_store, padding_idx=0) for kind in (Embedding, EmbeddingBag))
    optimizer = Optimizer([rows, bags])
    zeros = torch.zeros(4, dtype=torch.int64, device=cuda)
    learned = torch.ones(2, 2, device=cuda, requires_grad=True)
    outputs = [rows(zeros), rows(zeros[:0]), bags(zeros.view(2, 2)), bags(zeros[:0], zeros[:0])]
    outputs += [bags(zeros[:0].view(2, 0)), bags(zeros.view(2, 2), None, learned)]
    assert torch.equal(torch.cat(outputs).cpu(), torch.zeros(10, DIM))
    torch.cat(outputs).sum().backward()
    assert optimizer.clip_grad_norm_(1.0) == 0
    optimizer.step()
    assert (len(rows.table), rows.table.steps) == (0, 1)


@pytest.mark.parametrize("kind", [Embedding, EmbeddingBag])
def test_only_the_ids_travel_to_a_model_on_the_gpu(shared_store, cuda, kind):
    layer = build(kind, shared_store).to(cuda, torch.bfloat16)
    optimizer = Optimizer(layer)
    before = layer.table.pull(ALL)
    with host_trips(1):
        output = layer(ALL.view(-1, 1))
        output.sum().backward()
        optimizer.step()
    assert (output.device, output.dtype) == (cuda, torch.bfloat16)
    assert_close(layer.table.pull(ALL), before - 0.5)


@pytest.mark.parametrize("other", ["cpu", pytest.param("cuda:1", marks=pytest.mark.gpus(2))])
def test_layers_on_several_devices_share_a_table(shared_store, cuda, other):
    here, there = build(Embedding, shared_store), build(EmbeddingBag, shared_store).to(other)
    optimizer = Optimizer([there, here])
    before = here.table.pull(ALL)
    far = there(ALL.view(-1, 1))
    assert far.device == torch.device(other)
    (here(ALL.to(cuda)).sum() + far.to(cuda).sum()).backward()
    norm = (4 * before.size) ** 0.5
    assert float(optimizer.clip_grad_norm_(norm / 2)) == pytest.approx(norm)
    optimizer.step()
    assert_close(here.table.pull(ALL), before - 0.5)
    assert here.table.steps == 1


def test_tensors_may_be_edited_before_the_step(shared_store, cuda):
    rows, bags = build(Embedding, shared_store), build(EmbeddingBag, shared_store, mode="sum")
    optimizer = Optimizer([rows, bags])
    expected = rows.table.pull(ALL)
    inputs = [torch.tensor(values, device=cuda) for values in ([1, 2], [0, 1], [2.0, 4.0])]
    outputs = [rows(inputs[0]), rows(inputs[0]).mul_(3), bags(*inputs)]
    gradient = torch.ones(2, DIM, device=cuda)
    torch.autograd.backward(outputs, [gradient] * 3)
    for tensor in *inputs, gradient:
        tensor.zero_()
    optimizer.step()
    expected[1:3] -= [[0.5 * (4 + 2)], [0.5 * (4 + 4)]]
    assert_close(rows.table.pull(ALL), expected)


def test_the_gradients_leaf_is_on_the_gpu(shared_store, cuda):
    """After backward, the caller's stream waits only for the streams of leaves."""
    output = build(Embedding, shared_store)(ALL.to(cuda))
    leaves = [node.variable for node, _ in output.grad_fn.next_functions if node is not None]
    assert cuda in [leaf.device for leaf in leaves]


@pytest.mark.parametrize("path", ["plain", "padded", "learned"])
def test_bad_offsets_are_refused_on_every_path(shared_store, cuda, path):
    padding_idx = 0 if path == "padded" else None
    ids = torch.tensor(IDS, device=cuda)
    weights = torch.ones(8, device=cuda, requires_grad=path == "learned")
    for offsets, closed, cause in [
        ([1, 3], False, "start at 0"),
        ([], True, "start at 0"),
        ([0, 4, 3], False, "decrease"),
        ([0, 9], False, "number of ids"),
        ([0, 7], True, "last offset is 7"),
    ]:
        layer = build(
            EmbeddingBag, shared_store, padding_idx=padding_idx, include_last_offset=closed
        )
        with pytest.raises(embank.InvalidArgumentError, match=cause):
            layer(ids, torch.tensor(offsets, device=cuda), weights)


def test_a_nan_is_refused_and_training_goes_on(twins, cuda):
    ids = ALL.to(cuda)
    (twins.model.users(ids).sum() + twins.model.items(ids).sum() * torch.nan).backward()
    assert twins.sparse.clip_grad_norm_(1.0).isnan()
    with pytest.raises(embank.InvalidArgumentError, match="items"):
        twins.sparse.step()
    train(twins, cuda, lambda model, optimizer, ids, _: plain_step(model, optimizer, ids), trips=0)
