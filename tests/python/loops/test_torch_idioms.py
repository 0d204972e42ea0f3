"""Less common things that programs do with a weight: each is as on torch.nn, or is refused."""

from unittest import mock

import pytest
import torch
from torch import nn, optim
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_, parametrize, prune
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import embank
from embank.torch import Embedding, EmbeddingCollection, convert

ROWS, DIM = 6, 3
ALL, SOME = torch.arange(ROWS), torch.tensor([1, 1, 3])
AS_ON_TORCH, REFUSED, REFUSED_WITHOUT_MATRIX = [], [], []


def as_on_torch(idiom):
    AS_ON_TORCH.append(pytest.param(idiom, id=idiom.__name__))
    return idiom


def refused(advice, cases=REFUSED):
    def note(idiom):
        cases.append(pytest.param(idiom, advice, id=idiom.__name__))
        return idiom

    return note


def needs_matrix(idiom):
    return refused("dense_parameters", REFUSED_WITHOUT_MATRIX)(idiom)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.items, self.head = nn.Embedding(ROWS, DIM), nn.Linear(DIM, 1)

    def forward(self, ids=ALL):
        return (self.head(self.items(ids)) - 1).square().mean()


def sgd(model):
    return optim.SGD(model.parameters(), lr=0.1)


def train(model, optimizer=None, loss=None):
    optimizer = optimizer or sgd(model)
    for _ in range(3):
        optimizer.zero_grad()
        (loss or model)().backward()
        optimizer.step()


@as_on_torch
def optimizer_hooks_see_the_gradients(model):
    def before(optimizer, *_):
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.param_groups[0]["lr"] *= 2

    norms, optimizer = [], sgd(model)
    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(lambda *_: norms.append(model.items.weight.grad.norm()))
    train(model, optimizer)
    return norms


@as_on_torch
def embeddings_are_found_by_their_type(model):
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            nn.init.constant_(module.weight, 0.5)
            module.weight.requires_grad = False
    train(model)


@as_on_torch
def a_subclass_clips_before_its_step(model):
    class Clipping(optim.Adagrad):
        def step(self, closure=None):
            clip_grad_norm_(model.parameters(), 0.1)
            return super().step(closure)

    train(model, Clipping(model.parameters(), lr=0.1, initial_accumulator_value=0.1))


@as_on_torch
@needs_matrix
def lookahead(model):
    class Lookahead(optim.Optimizer):
        def __init__(self, inner):
            super().__init__(inner.param_groups, inner.defaults)
            self.inner, self.slow = inner, [p.detach().clone() for p in model.parameters()]

        def step(self):
            self.inner.step()
            for fast, slow in zip(model.parameters(), self.slow, strict=True):
                fast.data.copy_(slow.lerp_(fast.data, 0.5))

    train(model, Lookahead(sgd(model)))


@as_on_torch
@needs_matrix
def averaged_weights_are_swapped_in_and_out(model):
    optimizer = sgd(model)
    train(model, optimizer)
    backup = [p.data for p in model.parameters()]
    for p in model.parameters():
        p.data = p.data * 0.5
    loss = model().item()
    for p, old in zip(model.parameters(), backup, strict=True):
        p.data = old
    return loss


@as_on_torch
@needs_matrix
def weights_are_clamped_between_steps(model):
    optimizer = sgd(model)
    train(model, optimizer)
    for p in model.parameters():
        p.data.clamp_(-0.5, 0.5)


@as_on_torch
@needs_matrix
def sgd_by_hand(model):
    model(SOME).backward()
    with torch.no_grad():
        for p in model.parameters():
            p -= 0.1 * p.grad


@as_on_torch
def parameters_are_cast_one_by_one(model):
    for p in model.parameters():
        p.data = p.data.double()
    return model.items(SOME).dtype is torch.float64


@as_on_torch
def parameters_go_to_a_vector_and_back(model):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector.detach() * 2, model.parameters())


@as_on_torch
def orthogonal_initial_rows(model):
    torch.manual_seed(1)
    nn.init.orthogonal_(model.items.weight)


@as_on_torch
def the_data_of_a_trained_view_is_edited(model):
    model.items.weight[0].data.zero_()
    model.items.weight.T[1].detach().add_(1)


@as_on_torch
def the_weight_takes_a_sparse_gradient(model):
    train(model, loss=lambda: functional.embedding(SOME, model.items.weight, sparse=True).sum())


@as_on_torch
def a_hook_sees_a_pass_of_many_lookups(model):
    model.items.weight.register_hook(lambda gradient: gradient * 2)
    (sum(model(SOME) for _ in range(260)) / 260).backward()
    sgd(model).step()


@as_on_torch
def hooks_and_recomputations_run_under_autograd_grad(model):
    weight = model.items.weight
    weight.register_hook(lambda gradient: gradient.clamp(-0.5, 0.5))
    loss = checkpoint(lambda: (model.items(SOME) @ weight.T).square().mean(), use_reentrant=False)
    return torch.autograd.grad(loss, weight)[0].tolist()


@as_on_torch
def a_gradient_is_logged_in_inference_mode(model):
    model().backward()
    with torch.inference_mode():
        model.items.weight.grad.mean()
    model.items.weight.grad.mul_(2)
    sgd(model).step()


@as_on_torch
def the_whole_step_is_compiled(model):
    optimizer = sgd(model)

    @torch.compile(backend="eager")
    def step():
        optimizer.zero_grad()
        model().backward()
        clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()

    torch.compiler.reset()
    step()
    step()


@refused("in each forward pass")
def a_view_is_kept_over_a_step(model):
    transposed = model.items.weight.T
    train(model, loss=lambda: (model.items(SOME) @ transposed).square().mean())


@refused("differentiated again")
def a_penalty_on_the_gradient(model):
    model().backward(create_graph=True)
    model.items.weight.grad.detach().norm()
    sum(p.grad.square().sum() for p in model.parameters())


@refused(r"weight\.clone")
def a_custom_function_takes_the_weight(model):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, weight):
            return weight * 2

    Double.apply(model.items.weight)


@refused("module.weight = layer.weight")
def the_weight_is_wrapped_in_a_parameter(model):
    nn.Parameter(model.items.weight)


@refused("shape.numel")
def gradients_are_cut_from_a_vector(model):
    for p in model.parameters():
        p.grad = torch.zeros(p.numel()).view_as(p)


@refused("to_torch")
def a_parametrization(model):
    parametrize.register_parametrization(model.items, "weight", nn.Tanh())


@refused("to_torch")
def pruning(model):
    prune.l1_unstructured(model.items, "weight", 0.5)


@refused("to_sparse")
def the_gradient_is_taken_for_a_sparse_one(model):
    model(SOME).backward()
    assert model.items.weight.grad.to_sparse(1).indices().tolist() == [[1, 3]]
    model.items.weight.grad.coalesce()


@refused("copy_")
def the_storage_is_replaced(model):
    model.items.weight.data.set_(torch.ones(ROWS, DIM))


@pytest.mark.parametrize("idiom", AS_ON_TORCH)
def test_it_is_as_on_torch(embedded_store, idiom):
    results = []
    for model in convert(Model(), embedded_store), Model():
        result = idiom(model)
        with torch.no_grad():
            results.append([result, model.items(ALL).float(), model.head.weight])
    assert_close(*results)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize(("idiom", "advice"), REFUSED)
def test_it_is_refused_and_the_layer_still_works(embedded_store, idiom, advice):
    model = convert(Model(), embedded_store)
    with pytest.raises(embank.InvalidArgumentError, match=advice):
        idiom(model)
    train(model)


@pytest.mark.parametrize(("idiom", "advice"), REFUSED_WITHOUT_MATRIX)
def test_it_is_refused_without_a_vocabulary(embedded_store, idiom, advice):
    model = Model()
    model.items = Embedding(embedded_store, "items", DIM)
    with pytest.raises(embank.InvalidArgumentError, match=advice):
        idiom(model)


@pytest.mark.long
def test_compiled_autograd_is_refused(embedded_store):
    loss = Embedding(embedded_store, "items", DIM)(SOME).sum()
    compiled = torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager"))
    with compiled, pytest.raises(embank.InvalidArgumentError, match="compiled autograd"):
        loss.backward()


def test_a_hook_gives_no_gradient_to_a_table_that_was_not_read(embedded_store):
    collection = EmbeddingCollection(embedded_store, {"read": DIM, "unread": DIM})
    _, unread = collection.parameters()
    unread.register_hook(lambda gradient: gradient * 2)
    collection({"read": SOME})["read"].sum().backward()
    assert unread.grad is None


def test_backward_reaches_only_the_tables_of_a_collection_that_it_names(embedded_store):
    collection = EmbeddingCollection(embedded_store, {"named": DIM, "other": DIM})
    named, other = collection.parameters()
    sum(collection({"named": SOME, "other": SOME}).values()).sum().backward(inputs=[named])
    assert named.grad.sum() == len(SOME) * DIM
    assert other.grad is None


def test_clipping_takes_all_gradients_in_one_call(embedded_store):
    model = convert(Model(), embedded_store)
    model().backward()
    with mock.patch.object(torch, "_foreach_norm", wraps=torch._foreach_norm) as norms:
        clip_grad_norm_(model.parameters(), 0.1)
    assert len(norms.call_args_list[0].args[0]) == len(list(model.parameters()))


def test_gradients_of_the_whole_matrix_do_not_pile_up(embedded_store):
    model = convert(Model(), embedded_store)
    reference = Model()
    for each in model, reference:
        optimizer = sgd(each)
        for _ in range(20):
            each.items.weight.square().mean().backward()
        optimizer.step()
    assert len(model.items.weight.gradient.tensors()) <= 2
    assert_close(model.items(ALL), reference.items(ALL))
