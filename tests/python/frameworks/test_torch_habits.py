"""What training loops do, on a collection and on a converted model, against torch.nn."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import embank
from torch_twins import ALL, assert_alike, batches, twins


@pytest.fixture(params=["collection", "converted"])
def kind(request):
    return request.param


@pytest.fixture
def sides(shared_store, kind):
    return twins(shared_store, kind)


def test_a_table_used_twice_takes_one_update(shared_store, sides):
    def loop(side):
        for ids in batches(3):
            (side.model(ids) + side.model(ids.flip(1))).backward()
            side.step()

    assert_alike(sides, loop)
    assert [shared_store.table(name).steps for name in shared_store.tables()] == [3, 3]


def test_gradients_accumulate(sides):
    def loop(side):
        for number, ids in enumerate(batches(6), 1):
            (side.model(ids) / 3).backward()
            if number % 3 == 0:
                side.step()

    assert_alike(sides, loop)


def test_clipping(sides):
    def loop(side):
        norms = []
        for ids in batches(3):
            side.model(ids).backward()
            norms.append(side.clip(0.1))
            side.step()
        assert min(norms) > 0.1
        return norms

    assert_alike(sides, loop)


SCHEDULES = {
    "cosine": lambda sparse: torch.optim.lr_scheduler.CosineAnnealingLR(sparse, 4),
    "one cycle": lambda sparse: torch.optim.lr_scheduler.OneCycleLR(
        sparse, 0.5, total_steps=6, cycle_momentum=False
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules(sides, schedule):
    def loop(side):
        scheduler = SCHEDULES[schedule](side.sparse)
        for ids in batches(5):
            side.train(ids)
            scheduler.step()

    assert_alike(sides, loop)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_between_backward_and_step_leaves_no_trace(sides, mode):
    def loop(side):
        losses = []
        for ids in batches(3):
            side.model.train()(ids).backward()
            with mode():
                losses.append(side.model.eval()(ALL.view(4, 3)).item())
            side.step()
        return losses

    assert_alike(sides, loop)


def test_freezing_a_parent_for_a_while(sides):
    def loop(side):
        for number, ids in enumerate(batches(3)):
            side.model.requires_grad_(number != 1).head.requires_grad_()
            side.train(ids)

    assert_alike(sides, loop)


@pytest.mark.parametrize("max_norm", [None, 0.1])
def test_autocast_with_a_scale_that_overflows_float16(sides, max_norm):
    def loop(side):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, backoff_factor=1 / 32)
        scales = []
        for ids in batches(5):
            with torch.autocast("cpu", torch.float16):
                loss = side.model(ids)
            side.scaled_step(scaler, loss, max_norm)
            scales.append(scaler.get_scale())
        assert scales[0] < 2.0**20
        return scales

    assert_alike(sides, loop)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(sides, reentrant):
    def loop(side):
        for ids in batches(2):
            one = torch.ones((), requires_grad=True)
            run = lambda one, ids: side.model(ids) * one  # noqa: E731
            checkpoint(run, one, ids, use_reentrant=reentrant).backward()
            side.step()

    assert_alike(sides, loop)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
def test_a_compiled_model(kind, backend):
    torch.compiler.reset()
    with embank.open() as store:
        sides = twins(store, kind)
        sides[0].wrapped = torch.compile(sides[0].model, backend=backend)
        sides[0].wrapped(batches(1)[0])
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_alike(sides, lambda side: [side.train(ids) for ids in batches(3)])


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_data_loader_workers_fork_beside_the_store(sides):
    def loop(side):
        loader = DataLoader(batches(3), None, num_workers=2, multiprocessing_context="fork")
        return [side.train(ids) for _ in range(2) for ids in loader]

    assert_alike(sides, loop)


class LookedUp(torch.utils.data.Dataset):
    """Looks rows up inside the worker."""

    def __init__(self, features):
        self.features = features

    def __len__(self):
        return len(ALL)

    def __getitem__(self, index):
        with torch.no_grad():
            self.features.prefetch({"user": ALL[index]})
            return self.features({"user": ALL[index]})["user"]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
@pytest.mark.parametrize("start", ["fork", pytest.param("spawn", marks=pytest.mark.long)])
def test_data_loader_workers_read_a_connected_store(shared_node, start):
    with embank.connect(shared_node.address) as store:
        ours, theirs = twins(store, prefix=start)
        ours.model.features.prefetch({"user": ALL[0]})
        dataset = LookedUp(ours.model.features)
        loader = DataLoader(dataset, 4, num_workers=2, multiprocessing_context=start, timeout=120)
        assert_close(torch.cat(list(loader)), theirs.weights()["user"])
        assert_alike((ours, theirs), lambda side: side.train(batches(1)[0]))
