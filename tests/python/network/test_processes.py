"""fork, pickling, Ctrl-C and the end of the interpreter."""

import pickle
import textwrap

import pytest

import embank
from checks import SLACK, exact_table, ones, within
from support import run_python

PRELUDE = """
import faulthandler, os, pickle, signal, sys, threading
import numpy as np
import embank

def start(**options):
    return embank.connect(sys.argv[1], **options) if sys.argv[1:] else embank.open(**options)

def table_of(store):
    return store.create_table("t", 1, optimizer=embank.SGD(lr=1), initializer="zeros")

def fork(work):
    pid = os.fork()
    if pid == 0:
        faulthandler.register(signal.SIGALRM, chain=True)
        signal.alarm(15)
        work()
        sys.exit()  # Not os._exit: what was inherited must survive its finalizers.
    return pid

def join(pid):
    assert os.waitpid(pid, 0)[1] == 0

def interrupt_soon():
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
"""


def run(script, *args):
    return run_python(PRELUDE + textwrap.dedent(script), *args)


@pytest.fixture(params=["embedded", "remote"])
def where(request, serve):
    """The arguments that make `start()` open a store, or connect to a node."""
    return [serve().address] if request.param == "remote" else []


def test_forked_children_go_on_as_new_clients(serve):
    script = """
        store = start()
        table = table_of(store)
        def work():
            for _ in range(20):
                table.push([1], [[1.0]])
        work()
        children = [fork(work) for _ in range(3)]
        work()
        for child in children:
            join(child)
        print(table.pull([1]).item(), table.steps)
    """
    assert run(script, serve().address) == "-100.0 100"


def test_a_child_that_closes_or_exits_leaves_the_parent_working(where):
    script = """
        store = start()
        table = table_of(store)
        for work in store.close, lambda: None:
            store.push({"t": ([1], [[1.0]])}, wait=False)
            join(fork(work))
        store.flush()
        print(table.pull([1]).item())
    """
    assert run(script, *where) == "-2.0"


def test_fork_while_another_thread_is_in_a_call(serve):
    script = """
        store = start()
        table = table_of(store)
        done = threading.Event()
        def keep_busy():
            while not done.is_set():
                store.push({"t": ([2], [[1.0]])}, wait=False).result()
        threading.Thread(target=keep_busy, daemon=True).start()
        def work():
            store.push({"t": ([1], [[1.0]])}, wait=False)
            store.flush()
        for _ in range(10):
            join(fork(work))
        done.set()
        print(table.pull([1]).item())
    """
    assert run(script, serve().address) == "-10.0"


def test_an_embedded_store_raises_in_a_forked_child_which_may_open_its_own():
    script = """
        store = start(timeout=600)
        table = table_of(store)
        def work():
            for call in store.tables, lambda: table.pull([1]), lambda: table.push([1], [[1.0]]):
                try:
                    call()
                except embank.Error as error:
                    print("fork" in str(error))
            with embank.open() as own:
                print(table_of(own).push([1], [[1.0]]))
        join(fork(work))
        print(table.steps)
    """
    assert run(script).split() == ["True", "True", "True", "2", "0"]


def test_unpickled_stores_and_tables_go_on_as_new_clients(serve, connect):
    store = connect(serve())
    table = exact_table(store)
    table.push([1], ones(1, 2))
    pickled = pickle.dumps((store, table))
    for _ in range(2):
        other_store, other_table = pickle.loads(pickled)
        other_table.push([1], ones(1, 2))
        other_store.push({"t": ([1], ones(1, 2))})
        other_store.close()
    script = "print(pickle.loads(bytes.fromhex(sys.argv[1])).push([1], [[1.0, 1.0]]))"
    assert run(script, pickle.dumps(table).hex()) == "7"
    table.push([1], ones(1, 2))
    assert table.pull([1]).tolist() == [[-7, -7]]


def test_pickling_keeps_the_rank_and_the_lr_of_the_client(serve, connect):
    node = serve('[training]\nmode = "sync"\ngrads_to_wait = 2\n')
    first, second = connect(node, rank=0, timeout=10), connect(node, rank=1, timeout=10)
    table = exact_table(first)
    second.create_table("t", 2, optimizer=embank.SGD(lr=4), initializer="zeros")
    waiting = first.push({"t": ([1], ones(1, 2))}, lr={"t": 4}, wait=False)
    with pickle.loads(pickle.dumps(second)) as copy:
        assert copy.push({"t": ([1], ones(1, 2))}) == waiting.result()
    assert table.pull([1]).tolist() == [[-8, -8]]


def test_an_embedded_store_does_not_travel_by_pickle():
    with embank.open() as store:
        table = exact_table(store)
        with pytest.raises((embank.Error, TypeError, pickle.PicklingError)):
            pickle.loads(pickle.dumps(table)).pull([1])


def test_errors_survive_pickling(shared_store):
    """multiprocessing sends a worker's exception to its parent."""
    table = exact_table(shared_store)
    for call in lambda: shared_store.table("absent"), lambda: table.pull([0.5]):
        with pytest.raises(embank.Error) as caught:
            call()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy)) == (caught.type, str(caught.value))


def test_ctrl_c_interrupts_a_waiting_pull(where):
    script = """
        with start(timeout=600) as store:
            table = table_of(store)
            interrupt_soon()
            try:
                store.pull({"t": [1]}, min_version=3)
            except KeyboardInterrupt:
                print([table.push([1], [[1.0]]) for _ in range(3)])
    """
    with within(SLACK):
        assert run(script, *where) == "[2, 3, 4]"


@pytest.mark.parametrize(
    "call",
    ["table.push([1], [[1.0]])", "store.push({'t': ([1], [[1.0]])}, wait=False); store.flush()"],
    ids=["push", "flush"],
)
def test_ctrl_c_interrupts_a_wait_for_a_round(serve, call):
    script = f"""
        store = start(rank=0, timeout=600)
        table = table_of(store)
        interrupt_soon()
        try:
            {call}
        except KeyboardInterrupt:
            print("interrupted at", store.version, flush=True)
            os._exit(0)
    """
    node = serve('[training]\nmode = "sync"\ngrads_to_wait = 2\n')
    with within(SLACK):
        assert run(script, node.address) == "interrupted at 1"


def test_a_program_may_end_without_closing_its_store(where):
    script = """
        store = start(timeout=600)
        table_of(store)
        wait = lambda: store.pull({"t": [1]}, min_version=999)
        threading.Thread(target=wait, daemon=True).start()
        for _ in range(50):
            store.push({"t": (np.arange(1000), np.ones((1000, 1)))}, wait=False)
        print("done")
    """
    with within(SLACK):
        assert run(script, *where) == "done"


def test_a_signal_handler_can_use_the_store_while_a_call_waits(where):
    script = """
        store = start()
        table = table_of(store)
        signal.signal(signal.SIGUSR1, lambda *_: table.push([1], [[1.0]]))
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGUSR1]).start()
        print(store.pull({"t": [1]}, min_version=2)["t"][0, 0])
    """
    assert run(script, *where) == "-1.0"
