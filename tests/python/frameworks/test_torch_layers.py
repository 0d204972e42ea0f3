"""Embedding and EmbeddingBag, against torch.nn and the pooling formulas."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import embank
from embank.torch import Embedding, EmbeddingBag, Optimizer
from layer_checks import ALL, DIM, IDS, ROWS, STARTS, assert_trains_like, build, rows_of


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_embedding_takes_ids_of_any_shape(store):
    layer = build(Embedding, store)
    shaped = [IDS, IDS[0], IDS.view(2, 2, 2), IDS.view(2, 4).T, IDS[:0], IDS[:0].view(3, 0)]
    for ids in [*shaped, IDS.int()]:
        assert_trains_like(layer, lambda weight, ids: torch.embedding(weight, ids), ids)


def test_embedding_takes_any_64_bit_id(store):
    layer = build(Embedding, store)
    ids = np.array([0, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)
    expected = torch.from_numpy(layer.table.pull(ids))
    for form in (ids, torch.from_numpy(ids), torch.from_numpy(ids.view(np.int64))):
        assert torch.equal(layer(form), expected)


def test_padding_reads_zeros_and_is_never_stored(store):
    layer = build(Embedding, store, padding_idx=3)
    for ids in (IDS.view(2, 4), IDS[0], IDS[1]):
        assert_trains_like(layer, lambda weight, ids: weight[ids] * (ids != 3)[..., None], ids)
    assert layer.table.contains([3, 1]).tolist() == [False, True]


def test_negative_padding_counts_back_only_in_a_vocabulary(store):
    assert build(Embedding, store, "open", padding_idx=-1).padding_idx == -1
    assert build(Embedding, store, "fixed", padding_idx=-1, vocabulary_size=9).padding_idx == 8
    with pytest.raises(embank.InvalidArgumentError, match="padding_idx 9"):
        build(Embedding, store, "bad", padding_idx=9, vocabulary_size=9)
    assert "bad" not in store.tables()


@pytest.mark.parametrize("mode", ["sum", "mean"])
def test_bags_match_torch(store, mode):
    for padding_idx in (None, 0):
        for inputs, include_last_offset in [
            ((IDS, STARTS), False),
            ((IDS.int(), STARTS.int()), True),
            ((IDS.view(4, 2), None), False),
            ((IDS.view(4, 2), None), True),
            ((IDS[:0], STARTS[:1]), False),
        ]:
            options = dict(
                mode=mode, padding_idx=padding_idx, include_last_offset=include_last_offset
            )

            def reference(weight, ids, offsets, options=options):
                return torch.nn.functional.embedding_bag(ids, weight, offsets, **options)

            assert_trains_like(build(EmbeddingBag, store, **options), reference, *inputs)


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrtn"])
def test_weighted_bags_follow_the_formula(store, mode):
    def pooled(weight, ids, weights, padding):
        weights = weights * (ids != padding)
        divisor = {"sum": 1, "mean": weights.sum(), "sqrtn": weights.norm()}[mode]
        return weights @ weight[ids] / divisor if divisor != 0 else torch.zeros(DIM)

    for padding in (None, 0):

        def reference(weight, ids, offsets, weights, padding=padding):
            bags = zip(
                ids.tensor_split(offsets[1:]), weights.tensor_split(offsets[1:]), strict=True
            )
            return torch.stack([pooled(weight, *bag, padding) for bag in bags])

        layer = build(EmbeddingBag, store, mode=mode, padding_idx=padding)
        for learned in (False, True):
            # The first bag's weights cancel, and the third's only weight is 0.
            weights = torch.tensor([1, -3, 2, 0, 0.5, 2, 1, 4], requires_grad=learned)
            assert_trains_like(layer, reference, IDS, STARTS, weights)


def test_learned_weights_of_2d_bags_match_torch(store):
    def reference(weight, ids, _, weights):
        return torch.nn.functional.embedding_bag(
            ids, weight, mode="sum", per_sample_weights=weights
        )

    weights = torch.randn(2, 4, requires_grad=True)
    layer = build(EmbeddingBag, store, mode="sum")
    assert_trains_like(layer, reference, IDS.view(2, 4), None, weights)


def test_no_bags_and_bags_of_no_length(store):
    layer = build(EmbeddingBag, store)
    optimizer = Optimizer(layer)
    outputs = [layer(IDS[:0], IDS[:0]), layer(IDS[:0].view(0, 3)), layer(IDS[:0].view(2, 0))]
    assert torch.equal(torch.cat(outputs), torch.zeros(2, DIM))
    torch.cat(outputs).sum().backward()
    optimizer.step()
    assert len(layer.table) == 0


def test_bad_input_names_the_table_and_the_cause(store):
    rows = build(Embedding, store, vocabulary_size=ROWS)
    bags = build(EmbeddingBag, store, vocabulary_size=ROWS)
    closed = build(EmbeddingBag, store, vocabulary_size=ROWS, include_last_offset=True)
    for call, cause in [
        (lambda: rows(IDS.bfloat16()), "integers"),
        (lambda: rows(IDS > 1), "integers"),
        (lambda: rows(IDS + ROWS), "vocabulary"),
        (lambda: bags(IDS), "1-D ids without offsets"),
        (lambda: bags(IDS.view(2, 4), STARTS), "2-D ids with offsets"),
        (lambda: bags(IDS, STARTS[1:]), "start at 0"),
        (lambda: bags(IDS, torch.tensor([0, 4, 2])), "decrease"),
        (lambda: bags(IDS, torch.tensor([0, 9])), "number of ids"),
        (lambda: bags(IDS, STARTS, torch.ones(3)), "per_sample_weights"),
        (lambda: closed(IDS, STARTS[:-1]), "last offset is 4"),
        (lambda: build(EmbeddingBag, store, mode="max"), "'max'"),
    ]:
        with pytest.raises(embank.InvalidArgumentError, match=cause) as refused:
            call()
        assert any(quoted in str(refused.value) for quoted in ("'t'", '"t"'))
    with pytest.raises(TypeError, match="max_norm"):
        build(Embedding, store, max_norm=1)


def test_the_first_layer_sets_the_combiner_and_others_may_pool_otherwise(store):
    summed = build(EmbeddingBag, store, mode="sum")
    averaged = build(EmbeddingBag, store)
    assert averaged.table.spec.combiner == "sum"
    assert_close(summed(IDS.view(2, 4)), 4 * averaged(IDS.view(2, 4)))


def test_a_layer_has_one_parameter_and_it_holds_no_numbers(store):
    model = torch.nn.ModuleList([build(Embedding, store), build(EmbeddingBag, store)])
    assert [each.numel() for each in model.parameters()] == [0, 0]
    assert not list(embank.torch.dense_parameters(model))


def test_inputs_outputs_and_gradients_may_be_edited_before_the_step(store):
    rows, bags = build(Embedding, store), build(EmbeddingBag, store, mode="sum")
    optimizer = Optimizer([rows, bags])
    before = rows_of(rows)
    ids, offsets, weights = torch.tensor([1, 2]), torch.tensor([0, 1]), torch.tensor([2.0, 4.0])
    outputs = [rows(ids).mul_(3), bags(ids, offsets, weights)]
    for given in (ids, offsets, weights):
        given.zero_()
    gradient = torch.ones(2, DIM)
    torch.autograd.backward(outputs, [gradient, gradient])
    gradient.zero_()
    optimizer.step()
    before[1:3] -= 0.5 * torch.tensor([[3 + 2], [3 + 4]])
    assert_close(rows_of(rows), before)


def test_a_dense_gradient_that_shares_memory_cannot_change_the_rows(store):
    layer = build(Embedding, store)
    optimizer = Optimizer(layer)
    positions = torch.zeros(2, DIM, requires_grad=True)
    before = rows_of(layer)
    ((layer(torch.tensor([[0, 1]])) + positions[None]) * 2).sum().backward()
    positions.grad.zero_()
    optimizer.step()
    assert_close(rows_of(layer)[:2], before[:2] - 1)


def test_only_grad_mode_and_freezing_stop_gradients(store):
    layer = build(Embedding, store)
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            output = layer(ALL)
        assert not output.requires_grad
        assert torch.equal(output, rows_of(layer))
    assert layer.eval()(IDS).requires_grad
    assert not layer.requires_grad_(False)(IDS).requires_grad


def test_a_gradient_taken_for_something_else_does_not_train(store):
    layer = build(EmbeddingBag, store, mode="sum")
    optimizer = Optimizer(layer)
    weights = torch.ones(len(IDS), requires_grad=True)
    output = layer(IDS, STARTS, weights)
    torch.autograd.grad(output.sum(), [weights, output])
    optimizer.step()
    assert len(layer.table) == 0


def test_autocast_matches_torch(store):
    linear = torch.nn.Linear(DIM, 2)
    model = torch.nn.Sequential(build(Embedding, store), linear)
    twin = torch.nn.Embedding.from_pretrained(rows_of(model[0]), freeze=False)
    optimizer = Optimizer(model)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(IDS).float().square().sum() + linear(twin(IDS)).float().square().sum()
    loss.backward()
    optimizer.step()
    assert_close(rows_of(model[0]), twin.weight - 0.5 * twin.weight.grad)


def test_output_follows_the_models_dtype(store):
    layer = build(Embedding, store).double()
    assert_trains_like(layer, lambda weight, ids: weight[ids].double(), IDS)


@pytest.mark.long
def test_a_compiled_model_trains(store):
    model = torch.nn.Sequential(build(Embedding, store), torch.nn.Tanh())
    compiled = torch.compile(model, backend="aot_eager")
    optimizer = Optimizer(compiled)
    before = rows_of(model[0])
    compiled(ALL).sum().backward()
    optimizer.step()
    assert_close(rows_of(model[0]), before - 0.5 * (1 - before.tanh() ** 2))


def test_a_deep_copy_shares_the_rows_but_not_the_gradients(store):
    layer = build(Embedding, store)
    optimizer = Optimizer(layer)
    before = rows_of(layer)
    layer(ALL).sum().backward()
    clone = copy.deepcopy(layer)
    Optimizer(clone).step()
    assert torch.equal(clone(ALL), before)
    optimizer.step()
    assert_close(layer(ALL), before - 0.5)


def test_a_pickled_model_trains_as_a_new_client(serve, connect):
    store = connect(serve())
    model = torch.nn.ModuleList([build(Embedding, store, "a"), build(Embedding, store, "b")])
    clone, optimizer = pickle.loads(pickle.dumps((model, Optimizer(model))))
    before = rows_of(model[1])
    with optimizer.store:
        clone[1](ALL).sum().backward()
        clone.zero_grad()
        clone[1](ALL).sum().backward()
        optimizer.step()
    assert_close(rows_of(model[1]), before - 0.5)


def test_gradients_that_pile_up_while_the_dense_weights_step_are_an_error(store):
    layer, head = build(Embedding, store), torch.nn.Linear(DIM, 1)
    Optimizer(layer)  # gone at once, so it claims nothing
    dense = torch.optim.SGD(head.parameters(), lr=0.1)
    head(layer(IDS)).sum().backward()
    dense.step()
    head(layer(IDS)).sum().backward()
    with pytest.raises(embank.InvalidArgumentError, match=r"'t'.*not being trained"):
        dense.step()
    Optimizer(layer).step()
    assert len(layer.table) == 0


def test_an_optimizer_keeps_any_number_of_gradients_even_from_before_it(store):
    layer = build(Embedding, store, initializer=embank.Zeros())
    layer(ALL).sum().backward()
    optimizer = Optimizer(layer)
    for _ in range(99):
        layer(ALL).sum().backward()
    optimizer.step()
    assert torch.equal(rows_of(layer), torch.full((ROWS, DIM), -50.0))
