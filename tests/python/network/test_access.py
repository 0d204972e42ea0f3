"""Who may make which call on the client port."""

import hmac
import os
import ssl
import time
from types import SimpleNamespace

import pytest

import embank
from certificates import Authority
from checks import SLACK, exact_table, ones, state
from data_directory import eventually, settings
from guards import READ_TOKEN, TOKEN, WRONG_TOKEN, assert_no_token_in, with_tokens
from raw_client import call_message, header, is_closed, methods, part
from support import run_embank

SPEC = '{"dim": 2, "optimizer": {"kind": "sgd", "lr": 1.0}, "initializer": "zeros"}'
DENSE = [{"name": "w", "shape": [2], "values": ones(2).tobytes()}]
READS = {
    "hello": {},
    "describe": {"everything": True, "usage": True},
    "pull": {"tables": [part([1])]},
    "retrieve": {"tables": [part([1])]},
    "contains": {"tables": [part([1])]},
    "scan": {"table": "t"},
    "pullDense": {},
    "moreDense": {},
    "checkpoints": {},
    "inspect": {},
}


def changes(checkpoint):
    """The calls that change a store. Made in this order and with all rights, each succeeds."""
    return {
        "createTable": {"table": "new", "spec": SPEC},
        "push": {"tables": [part([1], [1, 1])]},
        "assign": {"tables": [part([2], [5, 5])]},
        "remove": {"tables": [part([1])]},
        "initDense": {"dense": DENSE},
        "assignDense": {"dense": DENSE},
        "beginSplit": {"bytes": 16},
        "addParts": {"tables": [part([3], [1, 1])]},
        "addExtra": {"name": "x", "bytes": b"y"},
        "readCheckpoint": {"directory": os.path.basename(checkpoint.path), "file": "manifest.json"},
        "alterTable": {"table": "new", "options": '{"combiner": "sum"}'},
        "renameTable": {"table": "new", "newName": "newer"},
        "createDraft": {"table": "t", "spec": SPEC},
        "publishDrafts": {"drafts": [{"table": "t", "draftId": 5}]},
        "dropTable": {"table": "t"},
        "checkpoint": {"job": 1, "tag": "best"},
        "awaitJob": {"job": 1},
        "resolve": {"change": {"client": 1, "sequence": 1}},
        "restore": {"job": 2},
        "untag": {"job": 3, "tag": "best"},
    }


@pytest.fixture(params=[1, 3], ids=["alone", "cluster"])
def guarded(request, tmp_path, monkeypatch, new_cluster, connect):
    monkeypatch.setenv("EMBANK_TOKEN", TOKEN)
    cluster = new_cluster(request.param, with_tokens(tmp_path), durable=True)
    monkeypatch.delenv("EMBANK_TOKEN")
    store = connect(cluster, token=TOKEN)
    exact_table(store).push([1], ones(1, 2))
    store.init_dense({"w": ones(2)})
    checkpoint = store.checkpoint()
    exact_table(store).push([1], ones(1, 2))
    yield SimpleNamespace(address=cluster.address, store=store, checkpoint=checkpoint)
    assert_no_token_in("".join(node.stderr() for node in cluster.nodes))


@pytest.fixture
def node(tmp_path, serve_logged):
    return serve_logged(with_tokens(tmp_path))


def without_status(reply):
    return {key: value for key, value in reply.items() if key != "status"}


def has_content(value):
    if isinstance(value, dict):
        return any(map(has_content, value.values()))
    return value not in (0, -1, 12, "", b"", [], "queued", "plain", "float32", None)


def test_every_method_with_every_token(guarded, raw):
    writes = changes(guarded.checkpoint)
    assert sorted([*READS, *writes, "login", "greet", "prove"]) == sorted(methods())
    before = state(guarded.store), guarded.store.version, len(guarded.store.checkpoints())

    for token in None, "", WRONG_TOKEN, TOKEN[:-1], TOKEN + TOKEN, READ_TOKEN:
        client = raw(guarded)
        if token is not None:
            assert (client.error("login", token=token) == "none") == (token == READ_TOKEN)
        for method, arguments in (READS | writes).items():
            reply = client.call(method, **arguments)
            if token == READ_TOKEN and method in READS:
                expected = "invalidArgument" if method == "moreDense" else "none"
                assert reply["status"]["error"] == expected, method
                continue
            assert reply["status"]["error"] == "unauthorized", (token, method)
            assert not has_content(without_status(reply)), method
            assert token == READ_TOKEN or reply["status"]["epoch"] == 0
    assert (state(guarded.store), guarded.store.version, len(guarded.store.checkpoints())) == before

    client = raw(guarded)
    client.send("login", token=TOKEN)  # The calls need not wait for it.
    client.send("push", tables=[part(range(10_000), ones(10_000, 2))])
    assert [client.receive()["status"]["error"] for _ in range(2)] == ["none", "none"]
    for method, arguments in writes.items():
        assert client.error(method, **arguments) == (
            "unknownClient" if method == "resolve" else "none"
        ), method


def test_the_read_only_token_serves_inference(guarded, connect):
    store = connect(guarded, token=READ_TOKEN)
    table = exact_table(store)
    assert table.pull([1, 2]).tolist() == [[-2, -2], [0, 0]]
    assert (len(table), store.tables(), store.pull_dense()["w"].tolist()) == (1, ["t"], [1, 1])
    assert [each.version for each in store.checkpoints()] == [guarded.checkpoint.version]
    with pytest.raises(embank.InvalidArgumentError, match="dim"):
        exact_table(store, dim=3)
    version = store.version
    for change in (
        lambda: table.push([1], ones(1, 2)),
        lambda: store.push({"t": ([1], ones(1, 2))}, wait=False).result(),
        lambda: table.assign([1], ones(1, 2)),
        lambda: table.remove([1]),
        lambda: exact_table(store, "new"),
        lambda: store.drop_table("t"),
        lambda: store.assign_dense({"w": ones(2)}),
        store.checkpoint,
        store.restore,
    ):
        with pytest.raises(embank.UnauthorizedError, match="read-only"):
            change()
    assert store.version == version

    guarded.store.restore()
    with pytest.raises(embank.RolledBackError):
        table.pull([1])
    assert table.pull([1]).tolist() == [[-1, -1]]


@pytest.mark.parametrize(("token", "words"), [(None, "needs a token"), (WRONG_TOKEN, "not know")])
def test_connect_fails_at_once(node, token, words):
    start = time.monotonic()
    with pytest.raises(embank.UnauthorizedError, match=words) as caught:
        embank.connect(node.address, token=token, timeout=10 * SLACK)
    assert time.monotonic() - start < SLACK
    assert "refused 127.0.0.1:" in node.log()
    assert_no_token_in(node.log() + str(caught.value))


def test_a_wrong_token_leaves_no_second_guess(node, raw):
    client = raw(node)
    assert [client.error("login", token=each) for each in (WRONG_TOKEN, TOKEN)] == [
        "unauthorized"
    ] * 2


@pytest.mark.parametrize("text", ["{}", "  {}\n\n", "\ufeff{}\r\n", "\t{} "])
def test_white_space_round_a_token(tmp_path, serve, connect, text):
    (path := tmp_path / "secret").write_bytes(text.format(TOKEN).encode())
    node = serve(flags=["--token-file", path])
    assert connect(node, token=TOKEN).version == connect(node, token=path.read_text()).version == 0
    with pytest.raises(embank.UnauthorizedError):
        connect(node)


def test_a_node_without_a_token_takes_any(serve, connect):
    assert exact_table(connect(serve(), token=TOKEN)).push([1], ones(1, 2)) == 2


def test_the_environment_has_the_default_token(node, tmp_path, monkeypatch, connect):
    monkeypatch.setenv("EMBANK_TOKEN_FILE", str(tmp_path / "token"))
    exact_table(connect(node))
    monkeypatch.setenv("EMBANK_TOKEN", READ_TOKEN)
    with pytest.raises(embank.UnauthorizedError, match="read-only"):
        connect(node).drop_table("t")
    assert connect(node, token=TOKEN).drop_table("t") == 2


def test_the_command_takes_a_token(node, tmp_path):
    refused = run_embank("status", node.address)
    assert (refused.returncode, "token" in refused.stderr) == (1, True)
    assert (
        run_embank("status", node.address, "--token-file", tmp_path / "read-token").returncode == 0
    )


def test_no_client_of_ours_sends_its_token(tmp_path, monkeypatch, new_cluster, connect, raw):
    monkeypatch.setenv("EMBANK_TOKEN", TOKEN)
    cluster = new_cluster(2, with_tokens(tmp_path), start=False, durable=True, proxies=True)
    for proxy in cluster.proxies():
        proxy.heard = bytearray()
    cluster.start()
    exact_table(connect(cluster)).push(range(100), ones(100, 2))
    with pytest.raises(embank.UnauthorizedError):
        connect(cluster, token=WRONG_TOKEN)
    for command in "status", "checkpoint":
        assert run_embank(command, cluster.address).returncode == 0
    # The node that routes for a stock client is itself a client of the others.
    stock = raw(SimpleNamespace(address=cluster["b"].keys["listen"]))
    assert stock.error("login", token=READ_TOKEN) == "none"
    assert stock.error("pull", tables=[part(range(100))]) == "none"
    for proxy in cluster.proxies():
        assert proxy.heard
        assert_no_token_in(proxy.heard.decode("latin-1"))


def proof(token, challenge, role=b"client tcp"):
    return hmac.digest(token.encode(), role + challenge, "sha256")


@pytest.mark.parametrize("token", [TOKEN, READ_TOKEN])
def test_a_proof_holds_for_its_own_connection_alone(node, raw, token):
    first, second, ungreeted = raw(node), raw(node), raw(node)
    challenge, its_own = (client.call("greet")["challenge"] for client in (first, second))
    assert first.error("hello") == "unauthorized"
    reply = first.call("prove", proof=proof(token, challenge))
    assert (reply["status"]["error"], reply["readOnly"]) == ("none", token == READ_TOKEN)
    assert first.error("hello") == "none"
    for client in second, ungreeted:
        assert client.error("prove", proof=proof(token, challenge)) == "unauthorized"
    assert second.error("prove", proof=proof(token, its_own)) == "unauthorized"
    assert second.error("hello") == "unauthorized"


def test_an_empty_token_or_proof_proves_nothing(tmp_path, serve, raw):
    (path := tmp_path / "secret").write_text(TOKEN)
    node = serve(flags=["--token-file", path])  # It has no read-only token.
    for make in lambda challenge: proof("", challenge), lambda _: b"", lambda _: bytes(32):
        client = raw(node)
        assert (
            client.error("prove", proof=make(client.call("greet")["challenge"])) == "unauthorized"
        )
        assert client.error("hello") == "unauthorized"


def test_a_client_without_a_ca_file_gives_nothing_away(tmp_path, serve, proxy_for, connect, raw):
    authority = Authority(tmp_path)
    node = serve(with_tokens(tmp_path) + settings(tls=authority.issue()))
    proxy = proxy_for(node)
    proxy.heard = bytearray()
    with pytest.raises(embank.UnauthorizedError, match="ca_file"):
        connect(proxy, token=TOKEN)
    assert_no_token_in(proxy.heard.decode("latin-1"))
    # A proof of the token that was made for plain TCP must be refused when replayed over TLS.
    trust = ssl.create_default_context(cafile=authority.ca_file)
    for role, claim, error in [
        (b"client tcp", False, "unauthorized"),
        (b"client tcp", True, "unauthorized"),
        (b"client tls", True, "none"),
    ]:
        client = raw(node, trust)
        made = proof(TOKEN, client.call("greet")["challenge"], role)
        assert client.error("prove", proof=made, tls=claim) == error


def test_a_new_token_locks_out_the_clients_of_the_old(tmp_path, serve, connect):
    config = with_tokens(tmp_path) + settings(node={"data_dir": "data"})
    node = serve(config)
    table = exact_table(connect(node, token=TOKEN))
    node.kill()
    (tmp_path / "token").write_text(WRONG_TOKEN)
    serve(config, listen=node.address)
    with pytest.raises(embank.UnauthorizedError):
        table.push([1], ones(1, 2))
    assert connect(node, token=WRONG_TOKEN).version == 1


def test_a_follower_is_guarded_too(tmp_path, embedded, follow, monkeypatch, connect):
    store = embedded.open()
    exact_table(store).push([1], ones(1, 2))
    store.checkpoint()
    monkeypatch.setenv("EMBANK_TOKEN", READ_TOKEN)
    follower = follow(embedded.path, with_tokens(tmp_path))
    assert exact_table(follower.store).pull([1]).tolist() == [[-1, -1]]
    with pytest.raises(embank.UnauthorizedError):
        connect(follower, token="")


def test_a_stranger_gets_no_memory(node, raw):
    client = raw(node)
    client.socket.sendall(header(1 << 20))
    assert "8 KiB until login" in client.abort_reason()
    client = raw(node)
    client.socket.sendall(b"".join(call_message(number, "hello") for number in range(1, 200)))
    eventually(lambda: is_closed(client.socket))


@pytest.mark.long
def test_a_stranger_is_closed_after_ten_seconds(node, raw):
    stranger, member = raw(node), raw(node)
    member.call("login", token=READ_TOKEN)
    eventually(lambda: is_closed(stranger.socket))
    assert member.error("hello") == "none"


def test_no_call_reaches_a_file_outside_the_checkpoints(served, raw):
    store = served.open()
    exact_table(store)
    name = os.path.basename(store.checkpoint().path)
    (served.path / "manifest.json").write_text("private")
    (served.path / "private.safetensors").write_text("private")
    client = raw(served.node)
    for directory, file in [
        ("..", "manifest.json"),
        (str(served.path), "manifest.json"),
        (f"{name}/../..", "private.safetensors"),
        (name, "../../private.safetensors"),
        (name, str(served.path / "private.safetensors")),
        ("", "history.json"),
        (name + "\0/..", "manifest.json"),
    ]:
        reply = client.call("readCheckpoint", directory=directory, file=file, size=100)
        assert (reply["status"]["error"], reply["bytes"]) == ("invalidArgument", b"")
    for target in "..", str(served.path / "checkpoints" / name):
        assert client.error("restore", job=len(target), target={"id": target}) == "notFound"
