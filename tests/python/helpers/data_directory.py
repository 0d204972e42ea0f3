"""A data directory, and the stores that take turns on it."""

import contextlib
import json
import shutil
import time

import embank

PATIENCE = 60  # Seconds, for what should take a moment.


def settings(**sections):
    """TOML for settings(node={"shards": 2}, checkpoint={"keep": 1})."""
    lines = []
    for name, keys in sections.items():
        lines.append("[[node]]" if name == "node" else f"[{name}]")
        lines += [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
    return "\n".join([*lines, ""])


def eventually(condition):
    """Waits for work that the store does by itself, and gives the condition's value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return value


def versions(store):
    return [checkpoint.version for checkpoint in store.checkpoints()]


def contents(folder, pattern="**/*"):
    """{relative path: bytes} of the files that match."""
    files = (path for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@contextlib.contextmanager
def unmounted(folder):
    """What is left of a mount that drops away is an empty folder."""
    real = folder.rename(folder.with_name("real"))
    folder.mkdir()
    yield
    folder.rename(folder.with_name("hidden"))
    real.rename(folder)


def used(log):
    """The bytes of a segment of the log, without the zeros that pad its end."""
    return len(log.read_bytes().rstrip(b"\0"))


def flip_bit(path, offset):
    """Changes the file in place, so that a node that is reading it never finds it cut short."""
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    with path.open("r+b") as file:
        file.write(data)


class _Directory:
    def __init__(self, path):
        self.path = path
        self.store = None

    def folders(self):
        """The published checkpoints on disk, listed or not."""
        return sorted(each.parent for each in self.path.glob("checkpoints/*/manifest.json"))

    def logs(self):
        return sorted(self.path.glob("log/*.log"))


class EmbeddedDirectory(_Directory):
    def __init__(self, path, config_file):
        super().__init__(path)
        self._config_file = config_file

    def open(self, config="", restore=None, accept_loss=False):
        self.store = embank.open(
            self.path, config=self._config_file(config), restore=restore, accept_loss=accept_loss
        )
        return self.store

    def stop(self):
        self.store.close()

    def crash(self):
        """Leaves the files as a kill would, provided that no checkpoint is running."""
        left = shutil.copytree(self.path, self.path.with_name(self.path.name + ".left"))
        self.release()
        shutil.rmtree(self.path)
        left.rename(self.path)

    def release(self):
        if self.store is not None:
            with contextlib.suppress(embank.Error):
                self.store.close()


class ServedDirectory(_Directory):
    """Its nodes all listen on one address, so that clients find the next one."""

    def __init__(self, path, serve, connect):
        super().__init__(path)
        self._serve, self._connect = serve, connect
        self.node = None
        self.address = "127.0.0.1:0"

    def open(self, config="", restore=None, accept_loss=False, **options):
        flags = ["--data", self.path, *([] if restore is None else ["--restore", restore])]
        flags += ["--accept-loss"] * accept_loss
        self.node = self._serve(config, self.address, flags, **options)
        self.address = self.node.address
        self.store = self._connect(self.node)
        return self.store

    def stop(self):
        self.node.process.terminate()
        assert self.node.process.wait(PATIENCE) == 0

    def crash(self):
        self.node.kill()
