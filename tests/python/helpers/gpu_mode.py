"""The pytest option --gpu: tables default to device="cuda", and only the tests that suit them run.

    pytest --gpu=emulated:BUILD_DIR    the build's emulated GPUs, and a stand-in for CUDA tensors
    pytest --gpu=real                  this machine's GPUs, and real CUDA tensors

It is a plugin, loaded before conftest.py, because it must act before embank is imported.
"""

import importlib.util
import itertools
import os
import re
import sys
import tempfile
from pathlib import Path

import pytest

# What runs on GPU tables besides test_gpu_*.py, which runs on nothing else.
SHARED_FILES = {
    "test_async_mode.py",
    "test_checkpoint_exactness.py",
    "test_dtypes.py",
    "test_follower.py",
    "test_following_trainers.py",
    "test_futures.py",
    "test_ids.py",
    "test_initializers.py",
    "test_many_tables.py",
    "test_model.py",
    "test_optimizers.py",
    "test_pooling.py",
    "test_removed_ids.py",
    "test_reproducible.py",
    "test_retention.py",
    "test_retention_model.py",
    "test_rows.py",
    "test_scan.py",
    "test_sync_mode.py",
    "test_threads.py",
    "test_torch_layers.py",
    "test_torch_optimizer.py",
}

# Emulated GPUs are slow, so of the shared files they skip these tests, which add least.
NOT_EMULATED = re.compile(
    r"""
    remote(?!-0\])  # The RPC layer is the same for any table. The model test keeps one seed.
    | like_a_dict\[embedded-2\]
    | all_of_a_push_or_none_of_it.*-20000
    | at_any_dim.*-16384
    | lose_no_row.*2\^
    | ids_that_stay_come_once.*1\ shards
    | removes_between_checkpoints
    """,
    re.VERBOSE,
)


def pytest_addoption(parser):
    parser.addoption(
        "--gpu", metavar="MODE", help="test GPU tables: 'real', or 'emulated:BUILD_DIR'"
    )


def pytest_load_initial_conftests(early_config):
    mode = early_config.known_args_namespace.gpu
    if mode is None:
        return
    if mode.startswith("emulated:"):
        _use_emulated_build(Path(mode.removeprefix("emulated:")).resolve(), early_config)
    elif mode != "real":
        raise pytest.UsageError(f"--gpu must be 'real' or 'emulated:BUILD_DIR', not {mode!r}")
    import embank

    if problem := embank._native.gpu_problem(0):
        raise pytest.UsageError(f"--gpu={mode} needs a usable GPU: {problem}")
    embank.Store.create_table.__kwdefaults__["device"] = "cuda"


def _use_emulated_build(build, config):
    """Puts a package of links first on the path, of this process and of those that it starts."""
    emulated = build / "tests" / "gpu"
    modules = list(emulated.glob("_native.*.so"))
    if len(modules) != 1 or not (emulated / "embank").is_file():
        raise pytest.UsageError(f"{emulated} must hold one _native module and embank: build them")
    folder = tempfile.TemporaryDirectory(prefix="embank-emulated-")
    config.add_cleanup(folder.cleanup)
    package = Path(folder.name) / "embank"
    (package / "bin").mkdir(parents=True)
    (package / "bin" / "embank").symlink_to(emulated / "embank")
    (package / modules[0].name).symlink_to(modules[0])
    for path in Path(importlib.util.find_spec("embank").origin).parent.iterdir():
        if path.suffix == ".py" or (path / "__init__.py").exists():
            (package / path.name).symlink_to(path)
    sys.path.insert(0, folder.name)
    paths = [folder.name, *filter(None, [os.environ.get("PYTHONPATH")])]
    os.environ["PYTHONPATH"] = os.pathsep.join(paths)


def is_emulated(config):
    return (config.getoption("gpu") or "").startswith("emulated:")


def count_gpus():
    import embank

    return next(n for n in itertools.count() if embank._native.gpu_problem(n))


def _belongs(path, config):
    needs_gpu = path.name.startswith("test_gpu_")
    if config.getoption("gpu") is None:
        return not needs_gpu
    return needs_gpu or path.name in SHARED_FILES


def pytest_ignore_collect(collection_path, config):
    """Other files are not even imported: a GPU machine may lack what they need."""
    if collection_path.match("test_*.py") and not _belongs(collection_path, config):
        return True
    return None


def _too_slow_to_emulate(item):
    return item.path.name in SHARED_FILES and NOT_EMULATED.search(item.name)


def pytest_collection_modifyitems(config, items):
    if is_emulated(config):
        slow = [item for item in items if _too_slow_to_emulate(item)]
        config.hook.pytest_deselected(items=slow)
        items[:] = [item for item in items if not _too_slow_to_emulate(item)]


def pytest_runtest_setup(item):
    if item.path.name.startswith("test_gpu_") and item.config.getoption("gpu") is None:
        pytest.skip("needs --gpu")
    for mark in item.iter_markers("gpus"):
        if count_gpus() < mark.args[0]:
            pytest.skip(f"needs {mark.args[0]} GPUs")


@pytest.fixture
def cuda(request):
    """The device "cuda:0", for torch. Under emulation its tensors are stand-ins."""
    import torch

    if is_emulated(request.config):
        from cuda_stand_in import pretend_cuda

        with pretend_cuda(count_gpus()):
            yield torch.device("cuda", 0)
    else:
        yield torch.device("cuda", 0)
