"""/metrics says what the store and its clients did."""

import re
import shutil
import subprocess
import time

import numpy as np
import pytest

import embank
from certificates import Authority
from cluster import sync
from data_directory import eventually, settings
from embank._drafts import create_draft
from support import ROOT, run_embank
from web import (
    HOSTILE_NAMES,
    start_with_fronts,
    web_node_fixture,  # noqa: F401
    write_checkpoint,
)

MANUAL = (ROOT / "docs/monitoring.md").read_text()


def push(table, ids):
    return table.push(np.asarray(ids), np.ones((len(ids), table.spec.dim), np.float32))


@pytest.fixture
def fronts_of_every_kind(new_cluster, connect, web_node):
    """A lead, a member and a follower, which between them have every metric."""
    cluster = new_cluster(2, durable=True, start=False)
    cluster.lead.keys["memory"] = "1GiB"
    fronts = start_with_fronts(cluster)
    store = connect(cluster)
    for name in HOSTILE_NAMES:
        push(store.create_table(name, 2, ttl_steps=5), range(100))
    return [*fronts, web_node(flags=["--follow", store.checkpoint().path])]


def test_a_draft_has_its_own_gauge(web_node, connect):
    node = web_node()
    with create_draft(connect(node), "t", '{"dim": 4}') as draft:
        draft.assign(np.arange(1000), np.ones((1000, 4), np.float32))
        assert node.metrics()("embank_draft_bytes") >= 16_000
    eventually(lambda: node.metrics()("embank_draft_bytes") == 0)


def test_a_scrape_shows_the_calls_before_it(web_node, connect):
    node = web_node()
    table = connect(node).create_table("t", 4)
    for step in range(1, 21):
        table.pull(np.arange(7))
        version = push(table, range(10 * step, 10 * step + 10))
        metrics = node.metrics()
        assert metrics("embank_version") == version
        assert metrics("embank_table_rows", table="t") == 10 * step
        assert metrics("embank_table_steps", table="t") == step
        for method, ids in ("pull", 7), ("push", 10):
            assert metrics("embank_calls_total", method=method) == step
            assert metrics("embank_ids_total", method=method) == ids * step
            assert metrics("embank_call_duration_seconds_bucket", method=method, le="30") == step
            assert 0 < metrics("embank_call_duration_seconds_sum", method=method) < 30
    assert metrics("embank_received_bytes_total") > 20 * 10 * (8 + 16)
    assert metrics("embank_sent_bytes_total") > 20 * 7 * 16
    assert metrics("embank_connections") >= 1
    assert sum(metrics.by("embank_call_errors_total", "method").values()) == 0


def test_staleness_and_errors(web_node, connect):
    node = web_node(settings(training={"max_staleness": 3}))
    store = connect(node)
    store.create_table("t", 1)
    base, gradients = store.version, {"t": ([1], [[1.0]])}
    for _ in range(4):
        store.push(gradients, base_version=base)
    with pytest.raises(embank.StalePushError):
        store.push(gradients, base_version=base)
    metrics = node.metrics()
    buckets = metrics.by("embank_push_staleness_steps_bucket", "le")
    assert [buckets[bound] for bound in ("0", "1", "2", "4", "1024", "+Inf")] == [1, 2, 3, 4, 4, 4]
    assert metrics("embank_push_staleness_steps_sum") == 0 + 1 + 2 + 3
    assert metrics("embank_call_errors_total", method="push") == 1
    assert metrics("embank_refusals_total", reason="stale") == 1


def test_a_push_that_waits_for_its_round_is_in_the_queue(web_node, connect):
    node = web_node(sync(2))
    first, second = connect(node, rank=0), connect(node, rank=1)
    first.create_table("t", 1)
    waiting = first.push({"t": ([1], [[1.0]])}, wait=False)
    eventually(lambda: node.metrics()("embank_waiting_pushes") == 1)
    assert node.metrics()("embank_calls_in_progress") == 1
    assert push(second.table("t"), [2]) == waiting.result()
    assert node.metrics()("embank_waiting_pushes") == 0
    eventually(lambda: node.metrics()("embank_calls_in_progress") == 0)


def test_tables_and_memory_agree_with_the_status(web_node, connect):
    node = web_node(settings(node={"name": 'a"b', "memory": "1GiB"}))
    store = connect(node)
    table = store.create_table("t", 4, admit_after=2, max_rows=50, ttl_steps=3)
    for ids in range(80), range(80), range(80, 105), range(80, 90), [80], [80], [80]:
        push(table, ids)
    metrics, status = node.metrics(), store.status()
    for name in "rows", "bytes", "pending_ids", "admissions_total", "evictions_total":
        assert (
            metrics(f"embank_table_{name}", table="t")
            == status["tables"]["t"][name.split("_")[0]]
            > 0
        )
    assert (
        metrics("embank_table_expirations_total", table="t")
        == status["tables"]["t"]["expirations"]
        > 0
    )
    assert metrics("embank_memory_limit_bytes") == 1 << 30
    assert metrics("embank_memory_used_bytes") == status["nodes"][0]["memory"]["used"]
    release = run_embank("--version").stdout.split()[-1]
    assert metrics("embank_build_info", name='a"b', version=release) == 1

    store.drop_table("t")
    assert node.metrics().by("embank_table_rows", "table") == {}


def test_the_process(web_node):
    start = time.time()
    node = web_node()
    metrics = node.metrics()
    assert start - 1 < metrics("process_start_time_seconds") < time.time()
    assert 0 < metrics("process_cpu_seconds_total") < 10
    assert (
        1 << 20 < metrics("process_resident_memory_bytes") < metrics("process_virtual_memory_bytes")
    )
    assert metrics("process_open_fds") < metrics("process_max_fds")
    with node.dial(), node.dial():
        eventually(lambda: node.metrics()("process_open_fds") == metrics("process_open_fds") + 2)


def test_the_log_and_checkpoints(web_node, connect, tmp_path):
    node = web_node(flags=["--data", tmp_path / "data"])
    store = connect(node)
    table = store.create_table("t", 16)
    push(table, range(1000))
    metrics = node.metrics()
    assert metrics("embank_log_bytes") > 1000 * 64
    assert metrics("embank_checkpoint_age_seconds") is metrics("embank_checkpoint_version") is None

    start = time.monotonic()
    checkpoint = store.checkpoint()
    metrics = node.metrics()
    assert metrics("embank_log_bytes") < 1000
    assert metrics("embank_checkpoint_version") == checkpoint.version
    assert 0 <= metrics("embank_checkpoint_age_seconds") < time.monotonic() - start + 1
    assert metrics("embank_checkpoint_running") == metrics("embank_checkpoint_failed") == 0
    (listed,) = node.store_json()["store"]["storage"]["checkpoints"]
    assert (listed["version"], listed["bytes"]) == (checkpoint.version, checkpoint.bytes)

    shutil.rmtree(tmp_path / "data/checkpoints")
    (tmp_path / "data/checkpoints").touch()
    push(table, [1])
    with pytest.raises(embank.Error):
        store.checkpoint()
    assert node.metrics()("embank_checkpoint_failed") == 1


def test_a_follower(web_node, connect, tmp_path):
    checkpoint = write_checkpoint(tmp_path / "data")
    follower = web_node(flags=["--follow", tmp_path / "data/checkpoints"])
    connect(follower).table("t").pull([1, 2])
    metrics = follower.metrics()
    assert (
        metrics("embank_version") == metrics("embank_follower_newest_version") == checkpoint.version
    )
    assert metrics("embank_follower_lag_seconds") == metrics("embank_follower_stuck") == 0
    assert 0 < metrics("embank_follower_age_seconds") < 60
    assert metrics("embank_table_rows", table="t") == 3
    assert metrics("embank_ids_total", method="pull") == 2


def test_the_shares_of_a_cluster_add_up_and_a_lost_node_shows(new_cluster, connect):
    cluster = new_cluster(3, start=False)
    fronts = start_with_fronts(cluster)
    store = connect(cluster)
    shares = [10, 20, 30]
    ids = np.concatenate([node.ids(n) for node, n in zip(cluster.nodes, shares, strict=True)])
    table = store.create_table("t", 2)
    push(table, ids)
    table.pull(ids)
    scrapes = [front.metrics() for front in fronts]
    assert [metrics("embank_table_rows", table="t") for metrics in scrapes] == shares
    assert [metrics("embank_ids_total", method="push") for metrics in scrapes] == shares
    assert scrapes[0].by("embank_node_up", "node") == {"a": 1, "b": 1, "c": 1}
    for front in fronts:
        (shown,) = front.store_json()["store"]["tables"]
        assert (shown["rows"], len(shown["shard_rows"])) == (60, 6)

    cluster["c"].kill()
    eventually(lambda: fronts[0].metrics()("embank_node_up", node="c") == 0)
    nodes = fronts[1].store_json()["store"]["nodes"]
    assert [node["state"] for node in nodes] == ["up", "up", "down"]


def test_any_name_is_a_label(fronts_of_every_kind):
    lead, member, follower = (
        front.metrics().by("embank_table_rows", "table") for front in fronts_of_every_kind
    )
    assert follower == dict.fromkeys(HOSTILE_NAMES, 100)
    assert follower == {name: lead[name] + member[name] for name in lead}
    tables = fronts_of_every_kind[0].store_json()["store"]["tables"]
    assert sorted(table["name"] for table in tables) == sorted(HOSTILE_NAMES)


@pytest.fixture
def peer_tls(tmp_path):
    """With TLS on the peer port alone, plain HTTP gets the metrics."""
    return Authority(tmp_path).issue(days=40) | {"clients": False}


def test_the_expiry_is_that_of_the_certificate_in_use(web_node, peer_tls, tmp_path):
    node = web_node(settings(tls=peer_tls))
    Authority(tmp_path).issue(days=80)
    seconds_left = node.metrics()("embank_certificate_expiry_timestamp_seconds") - time.time()
    assert seconds_left == pytest.approx(40 * 86400, abs=300)


def test_the_manual_names_every_metric_and_no_other(fronts_of_every_kind, web_node, peer_tls):
    fronts = [*fronts_of_every_kind, web_node(settings(tls=peer_tls))]
    served = {name for front in fronts for name in front.metrics().families}
    named = re.findall(r"\b(?:embank|process)_[a-z_]+", MANUAL)
    assert {name.removesuffix("_bucket") for name in named} == served


def promtool(*arguments, text):
    result = subprocess.run(["promtool", *arguments], input=text.encode(), capture_output=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.long
def test_promtool_accepts_the_metrics_and_the_rules(fronts_of_every_kind, web_node, tmp_path):
    not_ready = web_node(flags=["--follow", tmp_path / "nothing"], ready=False)
    for front in *fronts_of_every_kind, not_ready:
        promtool("check", "metrics", text=front.get("/metrics").text)
    scraping, rules = re.findall(r"```yaml\n(.*?)```", MANUAL, re.DOTALL)
    promtool("check", "config", "--syntax-only", "/dev/stdin", text=scraping)
    promtool("check", "rules", "/dev/stdin", text=rules)
