import contextlib
import importlib.util
import itertools

import pytest

import embank
from cluster import Cluster
from data_directory import EmbeddedDirectory, ServedDirectory
from following import Follower
from proxy import Proxy
from raw_client import RawClient
from stock_connection import stock_connection
from support import Node, run_embank

# They count the shards of one node, or need a pull to come from one version.
ONE_NODE_ONLY = {
    "test_a_pull_sees_all_of_a_push_or_none_of_it",
    "test_a_table_that_exists_keeps_its_other_rows_its_layout_and_its_lr",
    "test_shards_default_to_the_setting_of_the_store",
    "test_tables_from_the_configuration",
    "test_unknown_shard_is_refused",
}


def pytest_addoption(parser):
    parser.addoption(
        "--nodes", type=int, default=1, help="how many serve the remote `store` and `shared_store`"
    )


def pytest_runtest_setup(item):
    if item.config.getoption("nodes") > 1 and item.originalname in ONE_NODE_ONLY:
        pytest.skip("holds for one node only")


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


@pytest.fixture(params=["embedded", "remote"])
def new_store(request, config_file, serve, new_cluster, connect):
    """new_store(config="", **options) gives an empty store: once in process, once over RPC."""
    nodes = request.config.getoption("nodes")
    with contextlib.ExitStack() as stack:

        def start(config="", **options):
            if request.param == "remote":
                server = serve(config) if nodes == 1 else new_cluster(nodes, config)
                return connect(server, **options)
            return stack.enter_context(embank.open(config=config_file(config), **options))

        yield start


@pytest.fixture
def store(new_store):
    return new_store()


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
def shared_node(request, tmp_path_factory):
    if (nodes := request.config.getoption("nodes")) > 1:
        with contextlib.closing(Cluster(tmp_path_factory.mktemp("cluster"), nodes)) as cluster:
            yield cluster.start()
        return
    node = Node("--listen", "127.0.0.1:0")
    yield node
    node.kill()


@pytest.fixture(params=["embedded", "remote"])
def shared_store(request):
    """Like `store`, but quicker: the tests of a file take turns on one node.

    It has no tables. Its version and dense parameters are what earlier tests left.
    """
    if request.param == "embedded":
        with embank.open() as store:
            yield store
        return
    with embank.connect(request.getfixturevalue("shared_node").address) as store:
        for name in store.tables():
            store.drop_table(name)
        yield store


@pytest.fixture
def proxy_for():
    """proxy_for(node) starts a Proxy in front of the node. It is closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda node: stack.enter_context(contextlib.closing(Proxy(node.address)))


@pytest.fixture
def raw():
    """raw(node, tls=None) gives a RawClient. It is closed after the test."""
    with contextlib.ExitStack() as stack:
        yield lambda node, tls=None: stack.enter_context(
            contextlib.closing(RawClient(node.address, tls))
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
