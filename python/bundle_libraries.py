"""Turns a wheel that needs Debian's libraries into one that carries them, with their licences.

Usage: bundle_libraries.py WHEEL FOLDER. It prints the path of the new wheel.
"""

import importlib.metadata
import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from private_library import copy_privately

_ROOT = Path(__file__).resolve().parents[1]
_DEBIAN_DOCS = Path("/usr/share/doc")

# Compiled in, so auditwheel cannot see them. Boost's licence asks for no notice in binaries.
_HEADER_PACKAGES = ["libcli11-dev", "libxxhash-dev", "nlohmann-json3-dev"]


def _run_module(*words: str | Path) -> None:
    subprocess.run([sys.executable, "-m", *words], check=True, stdout=sys.stderr)


def _unpack(wheel: Path, folder: Path) -> Path:
    _run_module("wheel", "unpack", wheel, "--dest", folder)
    (tree,) = folder.iterdir()
    return tree


def _pack(tree: Path, folder: Path) -> Path:
    folder.mkdir()
    _run_module("wheel", "pack", tree, "--dest-dir", folder)
    (wheel,) = folder.iterdir()
    return wheel


def _debian_licences(info: Path) -> dict[str, bytes]:
    bill = json.loads((info / "sboms" / "auditwheel.cdx.json").read_text())
    bundled = {part["name"] for part in bill["components"]} - {"embank"}
    texts = {}
    for package in bundled.union(_HEADER_PACKAGES):
        notice = texts[package] = (_DEBIAN_DOCS / package / "copyright").read_bytes()
        # Debian gives only the path of this one's text.
        if b"common-licenses/Apache-2.0" in notice:
            texts["Apache-2.0"] = Path("/usr/share/common-licenses/Apache-2.0").read_bytes()
    return texts


def _nanobind_licences() -> dict[str, bytes]:
    files = {file.name: file for file in importlib.metadata.files("nanobind") or []}
    first_comment, end, _ = files["robin_map.h"].read_binary().partition(b"*/\n")
    return {"nanobind": files["LICENSE"].read_binary(), "robin-map": first_comment + end}


def _cuda_licence() -> bytes:
    found = subprocess.check_output([_ROOT / "gpu" / "find_toolkit.sh", "g++"], text=True)
    toolkit = Path(found.splitlines()[0]).parents[1]
    # As NVIDIA's installer, wheels and Debian packages lay it out.
    for folder, pattern in [
        (toolkit, "EULA.txt"),
        (toolkit, "*/nvidia_cuda_runtime-*/licenses/License.txt"),
        (_DEBIAN_DOCS, "cuda-cudart-*/copyright"),
    ]:
        for path in folder.glob(pattern):
            return path.read_bytes()
    sys.exit(f"The wheel holds CUDA's runtime. Put NVIDIA's licence for it in {toolkit}/EULA.txt.")


def _add_licences(tree: Path) -> None:
    (info,) = tree.glob("*.dist-info")
    texts = _debian_licences(info) | _nanobind_licences()
    if b"libcuda.so" in (tree / "embank" / "bin" / "embank").read_bytes():
        texts["cuda-runtime"] = _cuda_licence()
    folder = info / "licenses" / "bundled"
    folder.mkdir()
    for name, text in texts.items():
        (folder / f"{name}.txt").write_bytes(text)
    listing = "".join(f"License-File: bundled/{name}.txt\n" for name in sorted(texts))
    metadata = info / "METADATA"
    own = re.compile(rb"^License-File: LICENSE\n", re.MULTILINE)
    metadata.write_bytes(own.sub(rb"\g<0>" + listing.encode(), metadata.read_bytes(), count=1))


def bundle(wheel: Path, destination: Path) -> Path:
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # auditwheel would leave these to the module, and bundle the same again for the node.
        tree = _unpack(wheel, scratch / "plain")
        shutil.rmtree(tree / "embank" / "lib")
        bare = _pack(tree, scratch / "bare")

        _run_module("auditwheel", "repair", bare, "-z", "0", "--wheel-dir", scratch / "repaired")
        (repaired,) = (scratch / "repaired").iterdir()
        tree = _unpack(repaired, scratch / "bundled")
        for library in (tree / "embank.libs").iterdir():
            copy_privately(library, library)
        _add_licences(tree)

        finished = _pack(tree, scratch / "finished")
        destination.mkdir(parents=True, exist_ok=True)
        return Path(shutil.copy(finished, destination))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    print(bundle(*map(Path, sys.argv[1:])))
