import contextlib
import importlib.util
import itertools
import signal

import pytest

import embank
from cluster import Cluster
from data_directory import EmbeddedDirectory, ServedDirectory
from following import Follower
from proxy import Proxy
from raw_client import RawClient
from stock_connection import stock_connection
from support import Node, run_embank

# Where the fixtures `new_store`, `store` and `shared_store` keep a store: in the test's process,
# on one node, or on a cluster of three. The node is reached through shared memory and the cluster
# over TCP, so the tests in api/ run on both.
LAYOUTS = ["embedded", "remote", "cluster"]
TRANSPORTS = {"remote": "auto", "cluster": "tcp"}

# A test run in a shell's background ignores SIGINT, and so would the processes that it starts.
signal.signal(signal.SIGINT, signal.default_int_handler)


def layout_of(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("new_store") or parameters.get("shared_store")


def runs_in_layout(item):
    if layout_of(item) != "cluster":
        return True
    return not item.get_closest_marker("one_node") and not item.config.getoption("gpu")


def is_long_in_layout(item):
    """Whether the test's layout adds little, since the tests in api/ run in every layout.

    On a cluster, one seed of a random test is enough.
    """
    if layout_of(item) == "cluster":
        return item.path.parent.name != "api" or item.callspec.params.get("seed", 0) != 0
    over_rpc = layout_of(item) == "remote" and not item.config.getoption("gpu")
    return over_rpc and item.path.name.startswith("test_torch_")


@pytest.hookimpl(tryfirst=True)  # The marks must be in place before -m selects by them.
def pytest_collection_modifyitems(items):
    items[:] = filter(runs_in_layout, items)
    for item in filter(is_long_in_layout, items):
        item.add_marker("long")


@pytest.fixture
def config_file(tmp_path):
    """config_file(text) writes a TOML file and returns its path."""
    numbers = itertools.count()

    def write(text):
        path = tmp_path / f"config{next(numbers)}.toml"
        path.write_text(text)
        return path

    return write


@pytest.fixture
def serve(config_file):
    """serve(config="") starts a node on a free port. It is killed after the test."""
    nodes = []

    def start(config="", listen="127.0.0.1:0", flags=(), **options):
        nodes.append(Node(config_file(config), "--listen", listen, *flags, **options))
        return nodes[-1]

    yield start
    for node in nodes:
        node.kill()


@pytest.fixture
def new_cluster(tmp_path):
    """new_cluster(size=3, config="", **options) gives a Cluster, by default a running one."""
    with contextlib.ExitStack() as stack:
        numbers = itertools.count()

        def make(size=3, config="", start=True, **options):
            cluster = Cluster(tmp_path / f"cluster{next(numbers)}", size, config, **options)
            stack.callback(cluster.close)
            return cluster.start() if start else cluster

        yield make


@pytest.fixture
def connect(serve, new_cluster):
    """connect(node, **options) makes a client that is closed before the nodes are killed."""
    stores = []

    def start(node, **options):
        stores.append(embank.connect(node.address, **options))
        return stores[-1]

    yield start
    for store in stores:
        with contextlib.suppress(embank.Error):
            store.close()


@pytest.fixture(params=LAYOUTS)
def new_store(request, config_file, serve, new_cluster, connect):
    """new_store(config="", **options) gives an empty store. The test runs once in each layout."""
    with contextlib.ExitStack() as stack:

        def start(config="", **options):
            if request.param == "embedded":
                return stack.enter_context(embank.open(config=config_file(config), **options))
            server = serve(config) if request.param == "remote" else new_cluster(3, config)
            return connect(server, transport=TRANSPORTS[request.param], **options)

        yield start


@pytest.fixture
def store(new_store):
    return new_store()


@pytest.fixture
def embedded_store():
    """A store in this process, for tests that would be no different on a node."""
    with embank.open() as store:
        yield store


@pytest.fixture
def embedded(tmp_path, config_file):
    """An empty data directory, which `embedded.open(config="")` opens in this process."""
    directory = EmbeddedDirectory(tmp_path / "embedded", config_file)
    yield directory
    directory.release()


@pytest.fixture
def served(tmp_path, serve, connect):
    """An empty data directory, on which `served.open(config="")` starts a node."""
    return ServedDirectory(tmp_path / "served", serve, connect)


@pytest.fixture(params=["embedded", "served"], ids=["embedded", "remote"])
def directory(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="module")
def shared_node():
    node = Node("--listen", "127.0.0.1:0")
    yield node
    node.kill()


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"), 3)) as cluster:
        yield cluster.start()


@pytest.fixture(params=LAYOUTS)
def shared_store(request):
    """Like `store`, but quicker: the tests of a file take turns on one node or cluster.

    It has no tables. Its version and dense parameters are what earlier tests left.
    """
    if request.param == "embedded":
        with embank.open() as store:
            yield store
        return
    server = "shared_node" if request.param == "remote" else "shared_cluster"
    address = request.getfixturevalue(server).address
    with embank.connect(address, transport=TRANSPORTS[request.param]) as store:
        for name in store.tables():
            store.drop_table(name)
        yield store


@pytest.fixture
def proxy_for():
    """proxy_for(node) starts a Proxy in front of the node. It is closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda node: stack.enter_context(contextlib.closing(Proxy(node.address)))


@pytest.fixture
def link():
    """What raw clients connect by. A module overrides it to run its tests over "shared" too."""
    return "tcp"


@pytest.fixture
def raw(link):
    """raw(node, tls=None) gives a RawClient. It is closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda node, tls=None: stack.enter_context(
            contextlib.closing(RawClient(node.address, tls, link))
        )


@pytest.fixture(scope="session")
def schema(tmp_path_factory):
    """A file with what `embank schema` prints."""
    path = tmp_path_factory.mktemp("schema") / "embank.capnp"
    path.write_text(run_embank("schema").stdout)
    return path


@pytest.fixture
def dial(schema):
    """dial(node) connects a pycapnp client that uses none of our code, until the test ends."""
    if not importlib.util.find_spec("capnp"):
        pytest.skip("needs pycapnp")
    with contextlib.ExitStack() as stack:
        yield lambda node: stack.enter_context(stock_connection(schema, node.address))


@pytest.fixture
def serve_logged(serve, tmp_path):
    """Like `serve`, and the node's log() gives its standard error."""
    numbers = itertools.count()

    def start(*arguments, **options):
        path = tmp_path / f"node{next(numbers)}.log"
        with path.open("w") as log:
            node = serve(*arguments, stderr=log, **options)
        node.log = path.read_text
        return node

    return start


@pytest.fixture
def follow(tmp_path, config_file):
    """follow(path, config="") gives a Follower, by default a ready one."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(path, config="", listen="127.0.0.1:0", ready=True):
            log = tmp_path / f"follower{next(numbers)}.log"
            follower = Follower(path, config_file(config), listen, log)
            stack.callback(follower.kill)
            stack.callback(lambda: follower.store and follower.store.close())
            return follower.await_ready() if ready else follower

        yield start
