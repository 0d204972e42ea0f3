"""The Python examples of the manual run as they are printed."""

import re

import pytest

from support import ROOT, run_embank, run_python

PAGES = ["README.md", "docs/python.md", "docs/pytorch.md", "docs/protocol.md", "docs/retention.md"]


def example_of(page, node):
    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return code.replace("7400", node.address.rsplit(":", 1)[1])


@pytest.fixture
def folder_with_schema(tmp_path):
    (tmp_path / "embank.capnp").write_text(run_embank("schema").stdout)
    return tmp_path


@pytest.mark.parametrize("page", PAGES)
def test_the_example_changes_its_store(page, serve, connect, folder_with_schema):
    node = serve()
    code = example_of(page, node).replace("embank.open()", f"embank.connect({node.address!r})")
    run_python(code, cwd=folder_with_schema)
    assert connect(node).table("users").steps > 0


# Each brings its own release of Cap'n Proto.
@pytest.mark.parametrize("imports", ["embank, capnp", "capnp, embank"])
def test_pycapnp_and_embank_share_a_process(imports, serve, folder_with_schema):
    node = serve()
    code = f"""
import {imports}
store = embank.connect({node.address!r})
{example_of("docs/protocol.md", node)}
print(len(store.table("users")))
"""
    assert run_python(code, cwd=folder_with_schema).endswith("\n2")
