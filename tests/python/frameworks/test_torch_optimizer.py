"""embank.torch.Optimizer in the loops that people write, against the same loops on torch.nn."""

import copy
import io
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import embank
from embank.torch import Embedding, Optimizer
from layer_twins import ALL, DIM, ROWS, Twins, batches, clip, on_embank, plain_step


@pytest.fixture
def twins(store):
    return Twins(store)


def test_a_step_is_one_version_and_one_update_of_each_table(store, twins):
    version = store.version
    twins.train(plain_step)
    twins.assert_same()
    assert (store.version, twins.model.items.table.steps) == (version + 3, 3)


def test_gradients_accumulate(twins):
    def step(model, optimizer, ids):
        optimizer.zero_grad()
        model(ids[:2]).backward()
        model(ids.flip(1))  # never sees backward
        loss = model(ids[2:])
        loss.backward(retain_graph=True)
        loss.backward()
        optimizer.step()

    twins.train(step)
    twins.assert_same()


def test_a_step_consumes_its_gradients_and_pushes_even_nothing(store, twins):
    twins.train(plain_step, steps=1)
    version = store.version
    twins.sparse.step()
    twins.assert_same()
    assert (store.version, twins.model.users.table.steps) == (version + 1, 1)


@pytest.mark.parametrize("through", ["optimizer", "model", "layer"])
def test_zero_grad_discards_a_batch(twins, through):
    def step(model, optimizer, ids):
        optimizer.zero_grad()
        model(ids.flip(1)).backward()
        {"optimizer": optimizer, "model": model, "layer": model.users}[through].zero_grad()
        model(ids).backward()
        optimizer.step()

    twins.train(step)
    twins.assert_same()


def test_zero_grad_of_a_part_or_a_copy_reaches_only_its_own(store):
    model = torch.nn.ModuleList([on_embank(store)])
    optimizer = Optimizer(model)
    clone = copy.deepcopy(model)
    model[0](batches(1)[0]).backward()
    clone.zero_grad()
    assert optimizer.clip_grad_norm_(1e9) > 0
    model[0].zero_grad(set_to_none=True)
    assert optimizer.clip_grad_norm_(1e9) == 0
    assert model[0].head.weight.grad is None


def test_zero_grad_between_forward_and_backward_loses_nothing(twins):
    def step(model, optimizer, ids):
        loss = model(ids)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    twins.train(step)
    twins.assert_same()


def test_step_runs_a_closure_and_returns_its_loss(twins):
    def step(model, optimizer, ids):
        def closure():
            optimizer.zero_grad()
            model(ids).backward()
            return 7

        with torch.no_grad():
            assert optimizer.step(closure) == 7

    twins.train(step)
    twins.assert_same()


def test_a_scheduler_sets_the_rate_from_zero_up(twins):
    for model, optimizer in twins.sides:
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 2)
        for ids in batches(4):
            plain_step(model, optimizer, ids)
            scheduler.step()
    twins.assert_same()


def test_state_dict_restores_the_rates_by_table_name(twins):
    users, items = twins.model.users, twins.model.items
    twins.sparse.param_groups[0]["lr"] = 0.0
    saved = io.BytesIO()
    torch.save(twins.sparse.state_dict(), saved)
    state = torch.load(io.BytesIO(saved.getvalue()), weights_only=True)
    restored = Optimizer([items, users])
    restored.load_state_dict(state)
    plain_step(twins.model, restored, batches(1)[0])
    assert torch.equal(users(ALL), twins.twin.users.weight)
    assert not torch.equal(items(ALL), twins.twin.items.weight)
    with pytest.raises(embank.InvalidArgumentError, match="items"):
        Optimizer(users).load_state_dict(state)


def test_a_copied_optimizer_trains_the_copied_model(twins):
    twins.model, twins.sparse = twins.sides[0] = copy.deepcopy(twins.sides[0])
    twins.train(plain_step)
    twins.assert_same()


@pytest.mark.parametrize("max_norm", [0.5, 1e6])
def test_clipping_uses_the_joint_norm_of_summed_rows(twins, max_norm):
    norms = []

    def step(model, optimizer, ids):
        model.zero_grad()
        model(ids).backward()
        norms.append(clip(model, optimizer, max_norm))
        optimizer.step()

    twins.train(step)
    twins.assert_same()
    assert_close(norms[:3], norms[3:])
    assert_close(twins.model.head.weight.grad, twins.twin.head.weight.grad)


@pytest.mark.parametrize("clipped", [False, True])
def test_grad_scaler_unscales_and_skips_an_overflow(store, twins, clipped):
    version = store.version
    for model, optimizer in twins.sides:
        scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
        dense = torch.optim.SGD(model.head.parameters(), lr=0.01)
        for ids, blow_up in zip(batches(3), [1, torch.inf, 1], strict=True):
            scaler.scale(model(ids) * blow_up).backward()
            if clipped:
                scaler.unscale_(optimizer)
                scaler.unscale_(dense)
                clip(model, optimizer, 0.5)
            scaler.step(dense)
            scaler.step(optimizer)
            scaler.update()
            dense.zero_grad()
            twins.reference.zero_grad()  # ours needs none, even after an overflow
        assert scaler.get_scale() == 512
    twins.assert_same()
    assert store.version == version + 2


def test_grad_scaler_steps_with_no_gradients(store, twins):
    version = store.version
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    scaler.step(twins.sparse)
    scaler.update()
    assert store.version == version + 1


def test_a_nan_in_one_table_changes_none_and_training_goes_on(store, twins):
    version = store.version
    (twins.model.users(ALL).sum() + twins.model.items(ALL).sum() * torch.nan).backward()
    with pytest.raises(embank.InvalidArgumentError, match="items"):
        twins.sparse.step()
    assert store.version == version
    for model, optimizer in twins.sides:
        model(batches(1)[0]).backward()
        optimizer.step()
    twins.assert_same()


@pytest.mark.parametrize("scaled", [False, True])
def test_a_push_is_as_stale_as_its_oldest_forward_pass(new_store, scaled):
    store = new_store("[training]\nmax_staleness = 1\n")
    layer = Embedding(store, "t", 1, optimizer=embank.SGD(lr=1), initializer=embank.Zeros())
    optimizer = Optimizer(layer)
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    old = layer(ALL)
    for _ in range(3):
        layer.table.pull([99])
        layer.table.push([99], torch.ones(1, 1))
    scaler.scale(layer(ALL).sum() + old.sum()).backward()
    with pytest.raises(embank.StalePushError):
        scaler.step(optimizer)
    scaler.update()
    scaler.scale(layer(ALL).sum()).backward()
    scaler.step(optimizer)
    assert torch.equal(layer(ALL), -torch.ones(ROWS, 1))


def test_misuse_is_refused(new_store):
    model = on_embank(new_store())
    with pytest.raises(TypeError, match="not its parameters"):
        Optimizer(model.parameters())
    with pytest.raises(embank.InvalidArgumentError, match="no embank layers"):
        Optimizer(model.head)
    with pytest.raises(embank.InvalidArgumentError, match="different stores"):
        Optimizer([model, Embedding(new_store(), "users", DIM)])
    with pytest.raises(embank.InvalidArgumentError, match="only tables"):
        Optimizer(model).add_param_group({"params": model.parameters()})


def train_one_rank(rank, address, rendezvous, average):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
    with embank.connect(address) as store:
        model = torch.nn.parallel.DistributedDataParallel(on_embank(store))
        optimizer = Optimizer(model, average=average)
        for ids in batches(3):
            model.zero_grad()
            model(ids[rank::2]).backward()
            optimizer.clip_grad_norm_(4.0, model.parameters())
            optimizer.step()
    torch.distributed.destroy_process_group()


@pytest.mark.long
@pytest.mark.parametrize("average", [True, False])
def test_two_ranks_train_like_one_on_both_halves(serve, connect, tmp_path, monkeypatch, average):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    node = serve('[training]\nmode = "sync"\ngrads_to_wait = 2\n')
    twins = Twins(connect(node))
    torch.multiprocessing.spawn(train_one_rank, (node.address, tmp_path / "meet", average), 2)
    for ids in batches(3):
        twins.twin.zero_grad()
        twins.twin(ids).backward()
        for parameter in (twins.twin if average else twins.twin.head).parameters():
            parameter.grad /= 2
        clip(twins.twin, twins.reference, 4.0)
        twins.reference.step()
    twins.assert_same()


def test_a_rank_without_gradients_still_completes_the_round(serve, connect):
    node = serve('[training]\nmode = "sync"\ngrads_to_wait = 2\n')
    options = {"optimizer": embank.SGD(lr=1), "initializer": embank.Zeros()}
    layers = [Embedding(connect(node, rank=rank), "t", 1, **options) for rank in range(2)]
    optimizers = [Optimizer(layer) for layer in layers]
    for optimizer in optimizers:
        optimizer.param_groups[0]["lr"] = 0.5
    for busy in layers:
        busy(ALL).sum().backward()
        with ThreadPoolExecutor(2) as ranks:
            list(ranks.map(Optimizer.step, optimizers))
    assert torch.equal(layers[0](ALL), -torch.ones(ROWS, 1))
