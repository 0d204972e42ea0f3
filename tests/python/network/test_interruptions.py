"""A KeyboardInterrupt or a fork at any moment of a call leaves nothing stuck."""

import pytest

from certificates import Authority
from client_shim import shimmed_fixture  # noqa: F401
from data_directory import settings
from guards import TOKEN, with_tokens
from support import run_python

# Python handles signals as a function begins and after a call into C. A profile hook runs at both
# moments, so the script uses one to interrupt a call at each in turn.
INTERRUPTER = """
import faulthandler, itertools, sys, time
import embank

def interrupt_everywhere(call, check, prepare=lambda: None):
    for moment in range(2000):
        faulthandler.dump_traceback_later(30, exit=True)
        prepare()
        events = itertools.count()
        def interrupt(frame, event, argument):
            if event in ("call", "c_return") and next(events) == moment:
                raise KeyboardInterrupt
        try:
            sys.setprofile(interrupt)
            call()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        check()
        if next(events) <= moment:
            assert moment > 3
            return
    raise AssertionError("the call never ends: interrupts leave work that each later call repeats")

def start():
    return embank.connect(sys.argv[1]) if ":" in sys.argv[1] else embank.open(sys.argv[1])

store = start()
table = store.create_table("t", 1, optimizer=embank.SGD(lr=1), initializer="zeros")
push = lambda: table.push([1], [[1.0]], wait=False)

def check():
    push().result(20)
    store.flush()
    assert table.pull([1]).item() == -table.steps
"""


@pytest.fixture(params=["embedded", "remote"])
def where(request, serve, tmp_path):
    data = tmp_path / "data"
    return serve(flags=["--data", data]).address if request.param == "remote" else data


@pytest.mark.parametrize(
    "script",
    [
        "interrupt_everywhere(lambda: (push().result(), push(), store.flush()), check)",
        "interrupt_everywhere(lambda: push().add_done_callback(id), check)",
        "interrupt_everywhere(lambda: (table.push([1], [[1.0]]), table.pull([1])), check)",
    ],
    ids=["result and flush", "callback", "push and pull"],
)
def test_ctrl_c_at_every_point_of_a_call(where, script):
    run_python(INTERRUPTER + script, where, timeout=300)


def test_ctrl_c_at_every_point_of_a_checkpoint(tmp_path):
    script = """
import concurrent.futures, gc
begin = lambda: store.checkpoint(wait=False)
interrupt_everywhere(lambda: (begin(), store.flush()), lambda: begin().result(20))
store.flush()
gc.collect()
kept = [each for each in gc.get_objects() if isinstance(each, concurrent.futures.Future)]
assert len(kept) <= 1, kept  # The background thread may still hold the last.
"""
    run_python(INTERRUPTER + script, tmp_path / "data", timeout=300)


def test_ctrl_c_at_every_point_of_a_stores_first_push(serve):
    script = """
def reconnect():
    global store, table
    store.close()
    store = start()
    table = store.table("t")
interrupt_everywhere(push, check, reconnect)
"""
    run_python(INTERRUPTER + script, serve().address, timeout=300)


def test_a_close_that_was_interrupted_can_be_repeated(tmp_path):
    script = """
closed = []
def reopen():
    global store
    store.close()
    closed.append(store)  # So that no finalizer frees the directory.
    store = start()
interrupt_everywhere(lambda: store.close(), reopen)
"""
    run_python(INTERRUPTER + script, tmp_path / "data", timeout=300)


@pytest.mark.long
def test_ctrl_c_at_every_point_of_a_prefetch(serve):
    pytest.importorskip("torch")
    script = """
import torch, embank.torch
layer, ids = embank.torch.Embedding(store, "e", 2), torch.tensor([1])
step = lambda: (layer.prefetch(ids), layer(ids))
step()
interrupt_everywhere(step, step)
"""
    run_python(INTERRUPTER + script, serve().address, timeout=300)


def test_a_worker_of_multiprocessing_ends_only_after_its_pushes(serve):
    script = """
        import multiprocessing, sys
        import embank
        table = embank.connect(sys.argv[1]).create_table("t", 64)
        def work():
            for _ in range(20):
                table.push(range(2000), [[1.0] * 64] * 2000, wait=False)
        worker = multiprocessing.get_context("fork").Process(target=work)
        worker.start()
        worker.join()
        print(table.steps)
    """
    assert run_python(script, serve().address) == "20"


def token_and_tls(folder):
    """A node's configuration, and the environment of its clients."""
    authority = Authority(folder)
    config = with_tokens(folder) + settings(tls=authority.issue())
    return config, {"EMBANK_TOKEN": TOKEN, "EMBANK_CA_FILE": str(authority.ca_file)}


@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "token and TLS"])
def test_forks_while_another_thread_makes_the_first_calls(serve, shimmed, tmp_path, guarded):
    script = """
        import faulthandler, os, signal, sys, threading, time
        import numpy as np
        import embank

        ids, grads = np.arange(40_000) // 2, np.ones((40_000, 8), np.float32)
        def work():
            with embank.connect(sys.argv[1], timeout=60) as store:
                tables = [store.create_table(name, 8).name for name in "ab"]
                store.push(dict.fromkeys(tables, (ids, grads)), wait=False).result()
                store.pull(dict.fromkeys(tables, ids))
                try:
                    store.table("absent")
                except embank.NotFoundError:
                    pass

        first = threading.Thread(target=work)
        first.start()
        children = []
        while first.is_alive() and len(children) < 40:
            if (pid := os.fork()) == 0:
                del os.environ["SLOW_LOCKS"]
                faulthandler.register(signal.SIGALRM, chain=True)
                signal.alarm(30)
                work()
                os._exit(0)
            children.append(pid)
            time.sleep(0.03)
        statuses = [os.waitpid(pid, 0)[1] for pid in children]
        assert not any(statuses), statuses
    """
    config, credentials = token_and_tls(tmp_path) if guarded else ("", {})
    address = serve(config).address.replace("127.0.0.1", "localhost")
    run_python(script, address, env=shimmed(SLOW_LOCKS="50", **credentials), timeout=120)


def test_a_fork_while_a_thread_that_used_tls_ends(serve, shimmed, tmp_path):
    script = """
        import os, signal, sys, threading, time
        import embank

        def connect_on_a_thread(**then):
            work = lambda: (embank.connect(sys.argv[1]).close(), os.environ.update(then))
            (thread := threading.Thread(target=work)).start()
            thread.join()  # It returns before the libraries have cleaned up after the thread.

        connect_on_a_thread(SLOW_LOCKS="100000")
        for _ in range(8):
            time.sleep(0.03)
            if os.fork() == 0:
                del os.environ["SLOW_LOCKS"]
                signal.alarm(20)
                connect_on_a_thread()
                os._exit(0)
        print({os.wait()[1] for _ in range(8)})
    """
    config, credentials = token_and_tls(tmp_path)
    assert run_python(script, serve(config).address, env=shimmed(**credentials)) == "{0}"
