"""What an import or export tells its user."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from embank._terminal import printable

Advance: TypeAlias = Callable[[int], object]


class Item(NamedTuple):
    """One tensor. A "kept" one cannot be trained, and is only carried along for an export."""

    role: Literal["table", "slot", "dense", "kept"]
    name: str
    dtype: str
    shape: tuple[int, ...]
    remark: str = ""


@dataclass
class Report:
    """What was written at `path`. `warnings` says what was lost or had to be assumed.

    It prints as the command's output, and serves wherever its path does.
    """

    path: str = ""
    version: int = 0
    items: list[Item] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def tables(self) -> list[str]:
        return [item.name for item in self.items if item.role == "table"]

    @property
    def dense(self) -> list[str]:
        return [item.name for item in self.items if item.role == "dense"]

    @property
    def kept(self) -> list[str]:
        return [item.name for item in self.items if item.role == "kept"]

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def __fspath__(self) -> str:
        return self.path

    def __str__(self) -> str:
        lines = [
            f"{item.role:6} {printable(item.name)}: {item.dtype} {list(item.shape)}"
            + (f", {printable(item.remark)}" if item.remark else "")
            for item in self.items
        ]
        return "\n".join([*lines, f"wrote  {printable(self.path)}, version {self.version}"])


def finished(report: Report) -> Report:
    """Issues the report's warnings, attributed to the caller of the public function."""
    for warning in report.warnings:
        warnings.warn(warning, stacklevel=3)
    return report


def listed(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


@contextlib.contextmanager
def progress_bar(shown: bool | None, title: str, total: int | None) -> Iterator[Advance]:
    """Counts bytes on standard error: by default, only if that is a terminal."""
    if not (sys.stderr is not None and sys.stderr.isatty() if shown is None else shown):
        yield lambda count: None
        return
    from tqdm import tqdm

    with tqdm(desc=title, total=total, unit="B", unit_scale=True) as bar:
        yield bar.update
