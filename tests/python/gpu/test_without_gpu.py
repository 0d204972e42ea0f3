"""A machine on which embank has no usable GPU."""

import os
import subprocess
import sys
import warnings

import pytest
import torch

import embank
import embank.torch
from checks import devices_of, exact_table, floats, ones, refused
from cuda_checks import assert_rows
from cuda_stand_in import pretend_cuda
from support import ROOT, on_devices, run_embank, run_python

PROBLEM = (embank._native.gpu_problem(0) or "").removeprefix("cuda:0 cannot be used: ")

pytestmark = pytest.mark.skipif(not PROBLEM, reason="this machine has a usable GPU")


@pytest.mark.parametrize("device", ["cuda", torch.device("cuda", 0)], ids=str)
def test_asking_for_a_gpu_is_an_error_that_says_why(shared_store, device):
    with refused(shared_store, match=str(device)) as caught:
        shared_store.create_table("t", 2, device=device)
    assert PROBLEM in str(caught.value)


def test_a_table_that_exists_is_returned_whatever_the_device(shared_store):
    exact_table(shared_store).push([1], ones(1, 2))
    again = exact_table(shared_store, device="cuda")
    assert (len(again), set(devices_of(again))) == (1, {"cpu"})


@pytest.mark.parametrize("config", ["", on_devices("cpu")])
def test_open_stays_on_the_cpu_without_a_word(config_file, config):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with embank.open(config=config_file(config)) as store:
            assert set(devices_of(exact_table(store))) == {"cpu"}


def test_open_on_auto_falls_back_with_a_warning(config_file):
    with pytest.warns(UserWarning, match="CPU") as caught:
        store = embank.open(config=config_file(on_devices("auto")))
    with store:
        assert set(devices_of(exact_table(store))) == {"cpu"}
    assert PROBLEM in str(caught[0].message)


def test_a_node_falls_back_and_logs_why(serve, connect, tmp_path):
    with (tmp_path / "log").open("w") as log:
        node = serve(stderr=log)
    assert set(devices_of(exact_table(connect(node)))) == {"cpu"}
    assert PROBLEM in (tmp_path / "log").read_text()


@pytest.mark.parametrize("device", ["cuda", "cuda:0"])
def test_a_configured_gpu_stops_the_start(config_file, device):
    config = config_file(on_devices(device))
    with pytest.raises(embank.InvalidArgumentError) as caught:
        embank.open(config=config)
    result = run_embank("serve", config, "--listen", "127.0.0.1:0")
    assert (result.returncode, result.stdout) == (1, "")
    assert PROBLEM in str(caught.value)
    assert PROBLEM in result.stderr


def test_cuda_tensors_go_through_the_host_and_come_back(shared_store):
    table, cuda = exact_table(shared_store), torch.device("cuda", 0)
    with pretend_cuda(1):
        ids = torch.tensor([[1, 2, 1]], device=cuda)
        table.push(ids, torch.ones(1, 3, 2, device=cuda))
        expected = table.pull([[1, 2, 1]])
        assert expected[0, :, 0].tolist() == [-2, -1, -2]
        assert_rows(table.pull(ids), cuda, expected)
        assert_rows(table.pull(ids, out=torch.empty(1, 3, 2, device=cuda)), cuda, expected)
        pooled, on_host = shared_store.pull({"t": (embank.Bags(ids[0], [0, 1, 3]), [2])})["t"]
        assert_rows(pooled, cuda, floats([[-2, -2], [-1.5, -1.5]]))
        assert on_host.tolist() == [[-1, -1]]
        with pytest.raises(embank.InvalidArgumentError, match=r"out must be \(1, 3, 2\)"):
            table.pull(ids, out=torch.empty(1, 3, 5, device=cuda))


def test_a_model_on_a_gpu_trains_through_the_host(shared_store):
    options = {"optimizer": embank.SGD(lr=1), "initializer": embank.Zeros()}
    with pretend_cuda(1):
        layer = embank.torch.Embedding(shared_store, "t", 2, **options).to("cuda")
        optimizer = embank.torch.Optimizer(layer)
        layer(torch.tensor([5, 5])).sum().backward()
        optimizer.step()
        assert_rows(layer(torch.tensor([5])), torch.device("cuda", 0), ones(1, 2) * -2)


def test_cuda_arrays_need_torch_and_nothing_else_does():
    script = """
        import sys
        sys.modules["torch"] = None
        import embank

        class CudaArray:
            __dlpack__ = None
            __dlpack_device__ = lambda self: (2, 0)

        table = embank.open().create_table("t", 2)
        table.push([1], table.pull([1]))
        for call in table.pull, table.remove, lambda grads: table.push([1], grads):
            try:
                call(CudaArray())
            except embank.InvalidArgumentError as error:
                print(error)
    """
    assert run_python(script).count("on a GPU can only be read through PyTorch") == 3


def test_the_gpu_benchmark_says_that_it_needs_a_gpu():
    result = subprocess.run(
        [sys.executable, ROOT / "bench" / "gpu_torch.py"],
        capture_output=True,
        text=True,
        timeout=120,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert "PyTorch sees no GPU" in result.stderr
