"""`embank copy` with URLs, on fsspec's file system in memory, which has no rename either."""

import itertools
import secrets
import signal
import subprocess
import sys
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import embank
from copies import assert_newest_is, copy, names, names_of, refusal, train
from data_directory import contents, settings
from embank._copy import _command, _lease
from embank._terminal import STOP_SIGNALS


class Bucket(MemoryFileSystem):
    """Calls `before_change` ahead of each change, and `on_read` with what is read."""

    protocol = "bucket"
    before_change = staticmethod(lambda: None)
    on_read = staticmethod(lambda path, data: data)

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("bucket://"))

    def _open(self, path, mode="rb", **options):
        if "w" in mode:
            self.before_change()
        return super()._open(path, mode, **options)

    def pipe_file(self, path, value, **options):
        with self.open(path, "wb") as file:
            file.write(value)

    def makedirs(self, path, exist_ok=False):
        """A bucket has no directories."""

    def rm_file(self, path):
        self.before_change()
        super().rm_file(path)

    def cat_file(self, path, start=None, end=None):
        return self.on_read(path, super().cat_file(path, start, end))


fsspec.register_implementation("bucket", Bucket, clobber=True)
FS = Bucket()


@pytest.fixture
def url():
    yield f"bucket://{secrets.token_hex(4)}/model"
    FS.store.clear()


@pytest.fixture
def run(capsys):
    """run(*arguments) gives the status and the output of a copy inside this process."""
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}

    def run_copy(*arguments):
        return _command.run(list(map(str, arguments))), "".join(capsys.readouterr())

    yield run_copy
    for number, handler in handlers.items():
        signal.signal(number, handler)


def objects(url):
    root = FS._strip_protocol(url)
    return {path.removeprefix(f"{root}/"): FS.store[path].getvalue() for path in FS.find(root)}


def test_there_and_back(served, run, url, tmp_path):
    store = served.open()
    best = train(store, 1, tag="best")
    train(store, 2, full=True)
    assert run(served.address, url)[0] == 0
    assert run(url, second := url.replace("bucket:", "memory:") + "2")[0] == 0
    assert run(f"{second}/", tmp_path / "back")[0] == 0
    assert_newest_is(tmp_path / "back", store.checkpoints()[-1])
    assert embank.Checkpoint(tmp_path / "back", "best").id == best.id
    assert run(f"{url}/{names_of(best)[0]}", tmp_path / "one")[0] == 0
    assert_newest_is(tmp_path / "one", best)


def test_an_outage_at_any_point_leaves_whole_checkpoints(embedded, run, url, tmp_path, monkeypatch):
    store = embedded.open(settings(checkpoint={"keep": 1}))
    old = train(store, 1)
    assert run(embedded.path, url)[0] == 0
    start = dict(FS.store)
    new = [train(store, 2, full=True), train(store, 3)]
    wanted = contents(embedded.path / "checkpoints", "*/*")
    monkeypatch.setattr(_lease, "_EXPIRE_SECONDS", -1)
    for point in itertools.count():
        FS.store.clear()
        FS.store.update(start)
        changes = itertools.count()

        def fail(changes=changes, point=point):
            if next(changes) >= point:
                raise ConnectionError("the bucket is away")

        with monkeypatch.context() as patch:
            patch.setattr(Bucket, "before_change", staticmethod(fail))
            status, output = run(embedded.path, url, "--keep", 1)
        assert status == 0 or ("the bucket is away" in output and "\nok " not in output)
        assert run(url, seen := tmp_path / f"seen{point}")[0] == 0
        assert embank.Checkpoint(seen).id in [each.id for each in (old, *new)]
        assert run(embedded.path, url, "--keep", 1)[0] == 0
        assert objects(url) == wanted
        if next(changes) <= point:
            break
    assert point > 10


def test_damage_in_a_bucket(embedded, run, url, tmp_path, monkeypatch):
    checkpoint = train(embedded.open(), 1)

    def garble(path, data):
        return data[:-1] + b"?" if path.endswith(".safetensors") and len(data) > 1000 else data

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "on_read", staticmethod(garble))
        status, output = run(checkpoint.path, url)
    assert (status, "does not read back as it was written" in output) == (1, True)
    assert not [name for name in objects(url) if name.endswith("manifest.json")]

    assert run(checkpoint.path, url)[0] == 0
    whole = objects(url)
    for name in max(whole, key=lambda name: len(whole[name])), min(whole):
        FS.pipe_file(f"{url}/{name}", whole[name][:-9] + b"123456789")
        status, output = run(url, tmp_path / "back")
        assert (status, f"{name} " in output) == (1, True)
        assert run(checkpoint.path, url)[1].startswith("repaired")
        assert objects(url) == whole


def test_a_bucket_that_is_pruned_while_it_is_read(embedded, run, url, tmp_path, monkeypatch):
    store = embedded.open()
    first, second = train(store, 1), train(store, 2, full=True)
    assert run(second.path, url)[0] == 0
    pruned = dict(FS.store)
    FS.rm(url, recursive=True)
    assert run(first.path, url)[0] == 0

    def prune(path, data):
        if path.endswith(".safetensors") and names_of(first)[0] in path:
            FS.store.update(pruned)
            for name in set(FS.store) - set(pruned):
                FS.store.pop(name, None)
        return data

    monkeypatch.setattr(Bucket, "on_read", staticmethod(prune))
    assert run(url, tmp_path / "back")[0] == 0
    assert names(tmp_path / "back") == names_of(second)


def test_a_lease_holds_until_it_is_closed_or_no_longer_renewed(url, monkeypatch):
    def lease():
        return _lease.Lease(FS, f"{url}/.lock", lambda _: set(objects(url)))

    first, second = lease(), lease()
    assert first.try_to_take()
    assert not second.try_to_take()
    first.close()
    FS.pipe_file(f"{url}/.lock-elsewhere-1-a", b"0")
    assert not second.try_to_take()
    monkeypatch.setattr(_lease, "_EXPIRE_SECONDS", 0)
    assert second.try_to_take()
    second.close()
    assert not objects(url)


def test_the_command_takes_a_url_or_says_what_it_lacks(embedded, tmp_path):
    checkpoint = train(embedded.open(), 1)
    assert copy(f"file://{checkpoint.path}", f"file://{tmp_path}/dest") == ["copied"]
    assert_newest_is(tmp_path / "dest", checkpoint)
    assert "Protocol not known" in refusal(checkpoint.path, "nothing://here", cwd=tmp_path)
    script = "import sys; sys.modules['fsspec'] = None; import embank.__main__"
    arguments = [sys.executable, "-c", script, "copy", checkpoint.path, "memory://dest"]
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "pip install 'embank[fsspec]'" in done.stderr) == (1, True)
    assert not list(Path(tmp_path).glob("*:"))


def test_a_log_shows_the_progress_of_a_long_upload(embedded, run, url, monkeypatch):
    source = train(embedded.open(), 1).path
    monkeypatch.setattr(_command, "_LOG_EVERY_SECONDS", 0)
    status, output = run(source, url)
    assert status == 0
    assert "(100%)" in output
    assert "no second copy" in run(url, url)[1]
