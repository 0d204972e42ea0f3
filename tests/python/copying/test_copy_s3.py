"""`embank copy` against a real S3 server, on loopback and with made-up keys."""

import contextlib
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import embank
from checks import noise, state
from cluster import free_address
from copies import copy, names_of, refusal, running, train
from data_directory import contents, eventually

pytestmark = pytest.mark.long

KEY, SECRET = "made-up-key", "made-up-secret"


def weed_command(program, folder, s3_port):
    identity = {
        "name": "test",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "List", "Write"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = {
        "dir": folder,
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 256,
        "volume.max": 100,
        "volume.minFreeSpace": "1MiB",
        "filer.localSocket": folder / "filer.sock",
        "s3": "true",
        "s3.config": folder / "s3.json",
        "s3.ip.bind": "127.0.0.1",
        "s3.localSocket": folder / "s3.sock",
        "s3.port": s3_port,
        "s3.port.iceberg": 0,
    }
    ports = [f"{part}.port" for part in ("master", "volume", "filer")]
    for name in *ports, *(f"{port}.grpc" for port in (*ports, "s3.port")):
        flags[name] = free_address().split(":")[1]
    return [program, "server", *(f"-{name}={value}" for name, value in flags.items())]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A client of a SeaweedFS server. The environment leads every command to the same server."""
    s3fs = pytest.importorskip("s3fs")
    program = shutil.which("weed", path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if program is None:
        pytest.skip("needs SeaweedFS: run scripts/setup long")
    folder, address = tmp_path_factory.mktemp("weed"), free_address()
    with pytest.MonkeyPatch.context() as patch, (folder / "log").open("w") as log:
        for name in list(os.environ):
            if name.startswith(("AWS_", "FSSPEC_", "WEED_")) or name.lower().endswith("_proxy"):
                patch.delenv(name)
        server = subprocess.Popen(
            weed_command(program, folder, address.split(":")[1]), cwd=folder, stdout=log, stderr=log
        )
        for name, value in {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_ENDPOINT_URL": f"http://{address}",
            "FSSPEC_S3_ENDPOINT_URL": f"http://{address}",
            "FSSPEC_CONFIG_DIR": str(folder / "none"),
        }.items():
            patch.setenv(name, value)
        client = s3fs.S3FileSystem(endpoint_url=f"http://{address}", use_listings_cache=False)

        def is_ready():
            assert server.poll() is None, (folder / "log").read_text()
            with contextlib.suppress(Exception):
                client.makedirs("models", exist_ok=True)
                client.pipe_file("models/ready", b"yes")
                return True

        try:
            eventually(is_ready)
            yield client
        finally:
            server.kill()
            server.wait()


@pytest.fixture
def url(s3):
    return f"s3://models/{secrets.token_hex(4)}/ranker"


def objects(s3, url):
    root = url.removeprefix("s3://")
    return {path.removeprefix(f"{root}/"): s3.cat_file(path) for path in s3.find(root)}


def uploads(s3):
    return s3.call_s3("list_multipart_uploads", Bucket="models").get("Uploads", [])


def test_a_killed_upload_goes_on_and_leaves_nothing(s3, url, embedded, tmp_path):
    store = embedded.open()
    store.create_table("large", 256, shards=2).assign(np.arange(150_000), noise(0, 150_000, 256))
    checkpoint = train(store, 1)
    with running(tmp_path / "log", embedded.path, url) as killed:
        eventually(lambda: uploads(s3) or killed.process.poll() is not None)
    assert "there is no checkpoint" in refusal(url, tmp_path / "back")

    assert copy(embedded.path, url) == ["copied"]
    whole = contents(embedded.path / "checkpoints", "*/*")
    assert objects(s3, url) == whole
    assert not uploads(s3)

    name = max(whole, key=lambda name: len(whole[name]))
    s3.pipe_file(f"{url}/{name}", whole[name][:-4] + b"1234")
    assert name in refusal(url, tmp_path / "back")
    assert copy(embedded.path, url) == ["repaired"]
    assert copy(url, tmp_path / "back") == ["copied"]
    assert contents(tmp_path / "back", "*/*") == whole
    assert embank.Checkpoint(tmp_path / "back").id == checkpoint.id


def test_two_copies_at_once_and_a_wrong_key(s3, url, embedded, tmp_path):
    store = embedded.open()
    train(store, 1)
    train(store, 2)
    wrong = os.environ | {"AWS_SECRET_ACCESS_KEY": "another-made-up-secret"}
    assert "PermissionError" in refusal(embedded.path, url, env=wrong)
    with (
        running(tmp_path / "one", embedded.path, url) as one,
        running(tmp_path / "other", embedded.path, url) as other,
    ):
        assert (one.wait(), other.wait()) == (0, 0)
    assert (one.output() + other.output()).count("copied") == 2
    assert objects(s3, url) == contents(embedded.path / "checkpoints", "*/*")


def test_from_a_node_through_a_bucket_to_a_follower(s3, url, served, follow, tmp_path):
    store, local = served.open(), tmp_path / "local"
    first = train(store, 1, tag="first")
    with (
        running(tmp_path / "up", served.address, url, "--watch", "--keep", 1) as up,
        running(tmp_path / "down", url, local, "--watch", "--keep", 1) as down,
    ):
        follower = follow(local)
        up.await_version(first.version)
        second = train(store, 2, full=True)
        follower.assert_reaches(second)
        follower.assert_reaches(train(store, 3, full=True))
        eventually(lambda: not s3.find(f"{url}/{names_of(second)[0]}"))
        store.restore(first)
        down.await_version(first.version)
        assert state(embank.Checkpoint(local)) == state(store)
        up.process.terminate()
        down.process.send_signal(signal.SIGINT)
        assert (up.wait(), down.wait()) == (0, 0)
    assert not [name for name in objects(s3, url) if ".partial" in name or ".lock" in name]
    with embank.open(tmp_path / "new", restore=local) as new:
        assert state(new) == state(store)
