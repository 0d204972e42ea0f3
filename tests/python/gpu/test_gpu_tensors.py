"""Pulls and pushes of CUDA tensors give the bits that numpy arrays give on a CPU table."""

import numpy as np
import pytest
import torch

import embank
from checks import OPTIMIZERS, assert_same_bits, contents, exact_table, noise, ones, refused
from cuda_checks import ForeignArray, assert_rows, host_trips

DIM = 12
IDS = np.array([3, -1, 3, 2**62, 7, 7, 0, 3])
OFFSETS = np.array([0, 3, 3, 4, 8])
WEIGHTS = np.array([1, -3, 2, 0, 0.5, 2, 1, 4], np.float32)

LAYOUTS = [
    pytest.param({"device": "cuda:0", "shards": 1}, id="one shard"),
    pytest.param({"device": "cuda", "shards": 3}, id="three shards"),
    pytest.param({"device": "cuda:1"}, id="another GPU", marks=pytest.mark.gpus(2)),
    pytest.param({"device": "cpu", "shards": 2}, id="CPU table"),
]


@pytest.fixture
def reference():
    with embank.open() as store:
        yield store


@pytest.fixture
def pair(shared_store, reference):
    """pair(name, **options) makes a table, and its twin on the CPU of another store."""

    def create(name="t", dim=DIM, **options):
        options = {"optimizer": OPTIMIZERS["adam"], **options}
        twin = reference.create_table(name, dim, **options | {"device": "cpu", "shards": 1})
        return shared_store.create_table(name, dim, **options), twin

    return create


@pytest.fixture
def gpu(cuda):
    """gpu(values) copies them to the first GPU."""
    return lambda values, device=cuda: torch.from_numpy(np.array(values)).to(device)


def test_the_tensors_of_these_tests_cannot_reach_the_host_unseen(gpu):
    doubled = gpu(IDS) * 2
    with pytest.raises(TypeError, match="cuda:0"):
        np.asarray(doubled)
    with pytest.raises(RuntimeError, match="same device"):
        doubled + torch.from_numpy(IDS)
    with host_trips(3):
        doubled.cpu(), doubled[0].item(), doubled.nonzero()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_training_gives_the_same_bits_with_no_trip_to_the_host(pair, cuda, gpu, layout):
    table, twin = pair(dtype="bfloat16", **layout)
    random = np.random.default_rng(0)
    for step, count in enumerate([5, 700, 1]):
        ids = random.zipf(1.3, count) % 300 - 100
        offsets = np.sort([0, *random.integers(0, count + 1, count // 4), count])
        weights = random.random(count, np.float32)
        combiner = ["sum", "mean", "sqrtn"][step]
        features = ids, embank.Bags(ids, offsets, weights, combiner), embank.Bags(ids, offsets)
        on_gpu = (
            gpu(ids),
            embank.Bags(gpu(ids), gpu(offsets), gpu(weights), combiner),
            embank.Bags(gpu(ids), gpu(offsets)),
        )
        with host_trips(0):
            got = table.store.pull({"t": on_gpu})
            version = table.store.push({"t": list(zip(on_gpu, got["t"], strict=True))})
        assert version == got.version + 1
        expected = twin.store.pull({"t": features})["t"]
        twin.store.push({"t": list(zip(features, expected, strict=True))})
        for rows, twin_rows in zip(got["t"], expected, strict=True):
            assert_rows(rows, cuda, twin_rows)
    assert contents(table) == contents(twin)


def test_ids_of_any_shape_stride_and_integer_type(pair, cuda, gpu):
    table, twin = pair()
    small = gpu(np.arange(-12, 12))
    forms = [small[5], small[1:], small[::3], small.view(2, 3, 4).permute(2, 0, 1)]
    forms += [small[:1].expand(4), small[:0], small[:0].view(3, 0), small[:0].float()]
    forms += [small.to(dtype) for dtype in (torch.int8, torch.uint8, torch.int16, torch.int32)]
    forms += [gpu(np.array([0, 2**63, 2**64 - 1], np.uint64)), gpu(np.array([2**31], np.uint32))]
    for ids in forms:
        with host_trips(0):
            rows = table.pull(ids)
            table.push(ids, rows)
        expected = twin.pull(ids.cpu())
        twin.push(ids.cpu(), expected)
        assert_rows(rows, cuda, expected)
    assert (contents(table), table.steps) == (contents(twin), twin.steps)


def test_gradients_of_any_real_type_and_stride(pair, gpu):
    table, twin = pair()
    ids, wide = gpu(IDS), gpu(noise(0, 8, 2 * DIM) * 4)
    plain = wide[:, :DIM].contiguous()
    forms = [wide[:, ::2], plain.T.contiguous().T, wide[0, :DIM].expand(8, DIM)]
    forms += [plain.to(dtype) for dtype in (torch.half, torch.bfloat16, torch.double, torch.int8)]
    forms += [plain.clone().requires_grad_(), torch._neg_view(plain)]
    forms += [wide.view(-1)[1 : 1 + 8 * DIM].view(8, DIM)]  # Not aligned to 16 bytes.
    for gradients in forms:
        with host_trips(0):
            table.push(ids, gradients)
        twin.push(IDS, gradients.cpu())
        assert contents(table) == contents(twin)


def test_the_ids_of_bags_decide_and_the_rest_follows(pair, cuda, gpu):
    table, twin = pair()
    expected = twin.pull(embank.Bags(IDS, OFFSETS, WEIGHTS))
    frozen = np.broadcast_to(WEIGHTS, WEIGHTS.shape)
    for offsets, weights in [(OFFSETS.tolist(), frozen), (gpu(OFFSETS).int(), gpu(WEIGHTS).half())]:
        assert_rows(table.pull(embank.Bags(gpu(IDS), offsets, weights)), cuda, expected)
    assert_same_bits(table.pull(embank.Bags(IDS, gpu(OFFSETS), gpu(WEIGHTS))), expected)
    for offsets in [0], [0, 0, 0]:
        empty = table.pull(embank.Bags(gpu(IDS[:0]), gpu(offsets)))
        assert_rows(empty, cuda, np.zeros((len(offsets) - 1, DIM), np.float32))


def test_in_a_push_the_gradients_decide_and_the_ids_follow(pair, gpu):
    table, twin = pair()
    gradients = noise(0, 8, DIM)
    gpu_ids, gpu_gradients = gpu(IDS), gpu(gradients)
    with host_trips(1):
        table.push(IDS.tolist(), gpu_gradients)
    with host_trips(1):
        table.push(gpu_ids, gradients)
    table.push(IDS[:1][::-1], gpu_gradients[:1])
    for count in 8, 8, 1:
        twin.push(IDS[:count], gradients[:count])
    assert contents(table) == contents(twin)


def test_pull_fills_an_out_on_the_gpu(pair, cuda, gpu):
    table, twin = pair()
    ids, expected = gpu(IDS), twin.pull(IDS)
    for view in (
        lambda memory: memory[DIM : 9 * DIM].view(8, DIM),
        lambda memory: memory[1 : 1 + 8 * DIM].view(8, DIM),
        lambda memory: memory.view(8, 2 * DIM)[:, 2 : 2 + DIM],
    ):
        memory = torch.zeros(16 * DIM, device=cuda)
        out = view(memory)
        with host_trips(0):
            assert table.pull(ids, out=out) is out
        assert_rows(out, cuda, expected)
        out.zero_()
        assert not memory.any()
    parameter = torch.zeros(8, DIM, device=cuda, requires_grad=True)
    assert_rows(table.pull(IDS.tolist(), out=parameter), cuda, expected)
    assert_same_bits(table.pull(ids, out=ones(8, DIM)), expected)


def test_an_unfit_out_is_refused_and_left_alone(pair, cuda, gpu):
    table, _ = pair()
    for out in (
        torch.ones(7, DIM, device=cuda),
        torch.ones(8, DIM + 1, device=cuda),
        torch.ones(8, 0, device=cuda),
        torch.ones(8 * DIM, device=cuda),
        torch.ones(8, DIM, device=cuda, dtype=torch.half),
        torch.ones(DIM, device=cuda).expand(8, DIM),
    ):
        with pytest.raises(embank.InvalidArgumentError, match=r"'t'.*out must"):
            table.pull(gpu(IDS), out=out)
        assert (out == 1).all()
    with pytest.raises(embank.InvalidArgumentError, match=rf"out must be \(0, {DIM}\)"):
        table.pull(gpu(IDS[:0]), out=torch.ones(0, DIM + 1, device=cuda))


@pytest.mark.parametrize("other", ["cuda:0", pytest.param("cuda:1", marks=pytest.mark.gpus(2))])
def test_one_call_may_mix_the_host_and_gpus(pair, shared_store, reference, gpu, other):
    tables = [pair("mixed"), pair("host", 3), pair("far", 5, device="cpu"), pair("near", 1)]
    homes = {
        "mixed": (None, other, "cuda:0"),
        "host": (None,),
        "far": (other,),
        "near": ("cuda:0",),
    }

    def placed(values, home):
        return values if home is None else gpu(values, home)

    features = {name: tuple(IDS + n for n in range(len(homes[name]))) for name in homes}
    moved = {name: tuple(map(placed, features[name], homes[name])) for name in homes}
    got, expected = shared_store.pull(moved), reference.pull(features)
    for name in homes:
        for rows, twin_rows, home in zip(got[name], expected[name], homes[name], strict=True):
            if home is None:
                assert_same_bits(rows, twin_rows)
            else:
                assert_rows(rows, torch.device(home), twin_rows)
    for store, ids, rows in (shared_store, moved, got), (reference, features, expected):
        store.push({name: list(zip(ids[name], rows[name], strict=True)) for name in homes})
    for table, twin in tables:
        assert (contents(table), table.steps) == (contents(twin), 1)


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_bad_input_gets_the_message_of_the_host_and_changes_nothing(shared_store, gpu, device):
    table = shared_store.create_table("t", 2, vocabulary_size=10, device=device)
    shared_store.create_table("good", 2, device=device)
    ids, grads = np.array([1, 2, 3]), ones(3, 2)

    def push(put, ids, grads):
        return shared_store.push({"good": (put([1]), put(ones(1, 2))), "t": (ids, grads)})

    def bags(put, offsets, weights=None, combiner=None):
        weights = None if weights is None else put(np.array(weights, np.float32))
        return embank.Bags(put(ids), put(np.array(offsets, np.int64)), weights, combiner)

    bad_features = [
        lambda put: put(ids.astype(np.float32)),
        lambda put: put(ids > 1),
        lambda put: put(ids + 8),
        lambda put: put(ids - 2),
        lambda put: bags(put, []),
        lambda put: bags(put, [[0, 1, 2, 3]]),
        lambda put: bags(put, [1, 1, 2, 3]),
        lambda put: bags(put, [0, 2, 1, 3]),
        lambda put: bags(put, [0, 1, 2, 2]),
        lambda put: bags(put, [0, 1, 2, 2**40]),
        lambda put: bags(put, [0, 1, 2, 3], [1, 1]),
        lambda put: bags(put, [0, 1, 2, 3], [1, np.nan, 1]),
        lambda put: bags(put, [0, 1, 2, 3], combiner="max"),
    ]
    bad_gradients = [ones(2, 2), ones(3, 3), ones(6), grads > 0, grads.astype(np.complex64)]
    bad_gradients += [grads * [[1], [bad], [1]] for bad in (np.nan, -np.inf, 1e300)]
    calls = [lambda put, bad=bad: table.pull(bad(put)) for bad in bad_features]
    calls += [lambda put, bad=bad: push(put, bad(put), put(grads)) for bad in bad_features]
    calls += [lambda put, bad=bad: push(put, put(ids), put(bad)) for bad in bad_gradients]
    for call in calls:
        with pytest.raises(embank.InvalidArgumentError) as on_host:
            call(np.array)
        with refused(shared_store) as on_gpu:
            call(gpu)
        assert str(on_gpu.value) == str(on_host.value)


def test_an_unknown_table_and_a_sparse_tensor_are_refused(shared_store, gpu):
    table = exact_table(shared_store)
    with refused(shared_store, embank.NotFoundError, "nobody"):
        shared_store.pull({"nobody": gpu([1])})
    with refused(shared_store, embank.NotFoundError, "nobody"):
        shared_store.push({name: (gpu([1]), gpu(ones(1, 2))) for name in ("t", "nobody")})
    with refused(shared_store, match="sparse"):
        table.push(gpu([1]), gpu(ones(1, 2)).to_sparse())


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_tensors_may_be_reused_after_a_push_that_does_not_wait(shared_store, cuda, device):
    table = exact_table(shared_store, dim=4, combiner="sum", device=device)
    every = torch.arange(100, device=cuda)
    ids, offsets = every.clone(), every[:2].clone()
    grads, weights = torch.empty(100, 4, device=cuda), torch.empty(100, device=cuda)
    futures = []
    for _ in range(8):
        ids.copy_(every), offsets.copy_(every[:2] * 100), grads.fill_(1), weights.fill_(1)
        pairs = [(ids, grads), (embank.Bags(ids, offsets, weights), grads[:1])]
        futures.append(shared_store.push({"t": pairs}, wait=False))
        ids.fill_(-1), offsets.fill_(-1), grads.fill_(torch.nan), weights.fill_(torch.nan)
    assert np.diff([future.result(30) for future in futures]).tolist() == [1] * 7
    assert len(table) == 100
    assert (table.pull(every) == -16).all()


def test_a_pull_of_tensors_is_the_base_of_the_next_push(new_store, gpu):
    table = exact_table(new_store("[training]\nmax_staleness = 0\n"))
    update = gpu([1]), gpu(ones(1, 2))
    table.pull(gpu([1]))
    table.push(*update)
    with refused(table.store, embank.StalePushError):
        table.push(*update)


def test_a_pull_of_tensors_waits_for_min_version(new_store, gpu):
    table = exact_table(new_store(timeout=1))
    assert table.store.pull({"t": gpu([1])}, min_version=1).version == 1
    with pytest.raises(embank.TimeoutError):
        table.store.pull({"t": gpu([1])}, min_version=2)


@pytest.mark.parametrize("call", ["pull", "out", "old out", "push"])
def test_a_table_that_was_replaced_by_a_wider_one(serve, connect, cuda, gpu, call):
    node = serve()
    table, other = exact_table(connect(node)), connect(node)
    table.pull(gpu([1]))
    other.drop_table("t")
    exact_table(other, dim=3).push([1], ones(1, 3))
    if call == "push":
        table.push(gpu([1]), gpu(ones(1, 3)))
        assert table.pull([1]).tolist() == [[-2, -2, -2]]
    elif call == "old out":
        with pytest.raises(embank.InvalidArgumentError, match=r"out must be \(1, 3\)"):
            table.pull(gpu([1]), out=gpu(ones(1, 2)))
    else:
        out = gpu(ones(1, 3)) if call == "out" else None
        assert_rows(table.pull(gpu([1]), out=out), cuda, -ones(1, 3))


def test_other_libraries_arrays_are_read_through_dlpack(pair, cuda, gpu):
    table, twin = pair()
    ids, gradients = ForeignArray(gpu(IDS)), ForeignArray(gpu(noise(0, 8, DIM)))
    out = ForeignArray(torch.empty(8, DIM, device=cuda))
    with host_trips(0):
        table.push(ids, gradients)
        rows = table.pull(ids)
        assert table.pull(ids, out=out) is out
    twin.push(IDS, noise(0, 8, DIM))
    assert_rows(rows, cuda, twin.pull(IDS))
    assert_rows(out.tensor, cuda, twin.pull(IDS))
    assert table.contains(ids).all()


def test_other_calls_take_cuda_tensors_through_the_host(store, gpu):
    table = exact_table(store)
    table.assign(gpu([1, 2]), gpu(ones(2, 2)))
    table.remove(gpu([2]))
    assert table.contains(gpu([1, 2])).tolist() == [True, False]
    store.init_dense({"w": gpu(ones(2))}, optimizer=embank.SGD(lr=1))
    store.push({"t": (gpu([1]), gpu(ones(1, 2) * 3))}, dense={"w": gpu(ones(2) * 5)})
    assert_same_bits(table.retrieve(gpu([1])).rows, ones(1, 2) * -2)
    assert_same_bits(store.pull_dense()["w"], ones(2) * -4)


def test_work_is_ordered_on_the_callers_stream(shared_store, cuda, request):
    if request.config.getoption("gpu") != "real":
        pytest.skip("the stand-in for CUDA tensors has one stream")
    table = exact_table(shared_store, dim=64)
    ids = torch.zeros(10_000, dtype=torch.int64, device=cuda)
    grads = torch.zeros(10_000, 64, device=cuda)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        # Work on any other stream would overtake the sleeps, and read what was there before.
        torch.cuda._sleep(100_000_000)
        torch.arange(10_000, out=ids)
        table.push(ids, grads.fill_(1), wait=False)
        shared_store.flush()
        torch.cuda._sleep(100_000_000)
        total = table.pull(ids.add_(5_000)).sum()
        assert total.item() == -5_000 * 64


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("rules", [{"admit_after": 3, "max_rows": 40}, {"ttl_steps": 2}])
def test_retention_counts_and_expires_ids_that_lie_on_a_gpu(pair, gpu, layout, rules):
    table, twin = pair(**layout, **rules)
    for step in range(5):
        ids, grads = np.random.default_rng(step).integers(0, 150, 120), noise(step, 124, DIM)
        assert_same_bits(table.pull(gpu(ids)).cpu().numpy(), twin.pull(ids))
        bags = embank.Bags(gpu(IDS), gpu(OFFSETS))
        table.store.push({"t": [(gpu(ids), gpu(grads[4:])), (bags, gpu(grads[:4]))]})
        twin.store.push({"t": [(ids, grads[4:]), (embank.Bags(IDS, OFFSETS), grads[:4])]})
    assert contents(table) == contents(twin)
