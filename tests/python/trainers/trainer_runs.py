"""What the tests of all trainers share: comparing models, and running programs that get killed."""

import json
import os
import signal
import subprocess
import sys

import torch

import embank
import embank.torch

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, 0.05, eps=1e-4),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01),
}


def weights(model):
    """A copy of all of them, with each table as a matrix."""
    return {name: each.detach().float().clone() for name, each in model.named_parameters()}


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_follows(ours, theirs, tolerance=1e-5):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def tags(store):
    checkpoints = store.checkpoints() if store.status()["storage"] else []
    return [tag for each in checkpoints for tag in each.tags]


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def run_program(module, ranks=1, **options):
    """Runs the module's `main` with these options in new processes, and gives the exit status."""
    command = [module.__file__, json.dumps(options, default=str)]
    if ranks > 1:
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *loopback, *command]
    environment = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    process = subprocess.Popen([sys.executable, *command], env=os.environ | environment)
    try:
        return process.wait(600)
    finally:
        process.terminate()  # Unlike a kill, this lets torchrun end its ranks.
        process.wait()


def start_program(main):
    """The other side of `run_program`. The option `store` is a path, an address or None."""
    options = json.loads(sys.argv[1])
    where = options.pop("store")
    is_node = where is not None and where.startswith("127.0.0.1:")
    with embank.connect(where) if is_node else embank.open(where) as store:
        result = main(store, **options)
    if os.environ.get("RANK", "0") == "0":
        torch.save(result, os.path.join(options["folder"], "result.pt"))


def result_in(folder):
    return torch.load(folder / "result.pt")
