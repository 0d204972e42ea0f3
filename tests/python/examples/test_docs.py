"""The examples of the manual run as they are printed, and its links lead somewhere."""

import os
import re
import subprocess

import pytest

from support import BINARY, ROOT, run_embank, run_python

TOPICS = ["concepts", "tables", "python", "pytorch", "protocol", "retention"]
PAGES = ["README.md", *(f"docs/{topic}.md" for topic in TOPICS)]


def example_of(page, node):
    code = "".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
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


def test_the_guide_prints_what_its_comments_say(served, tmp_path):
    served.open().close()  # This starts the node.
    page = (ROOT / "docs/guide.md").read_text().replace("127.0.0.1:7400", served.address)
    code = "import subprocess\n"
    for language, block in re.findall(r"```(python|sh)\n(.*?)```", page, re.DOTALL):
        command = block.replace("embank", str(BINARY), 1)
        in_shell = f"subprocess.run({command!r}, shell=True, check=True, capture_output=True)\n"
        code += block if language == "python" else in_shell
    expected = re.findall(r"^ *print\(.*\)  # (.*)", page, re.MULTILINE)
    assert expected
    assert run_python(code, cwd=tmp_path).splitlines() == expected


def test_the_backup_succeeds_only_with_a_new_checkpoint(served, serve, tmp_path):
    page = (ROOT / "docs/operations.md").read_text()
    (recipe,) = re.findall(r"## Backup.*?```sh\n(.*?)```", page, re.DOTALL)

    def back_up(address):
        script = recipe.replace("127.0.0.1:7400", address).replace("/backup", "backup")
        environment = os.environ | {"PATH": f"{BINARY.parent}:{os.environ['PATH']}"}
        return subprocess.run(["sh", "-c", script], cwd=tmp_path, env=environment).returncode

    served.open().create_table("users", 2)
    assert back_up(served.address) == 0
    assert "users" in run_embank("inspect", tmp_path / "backup").stdout
    without_directory = serve()
    assert back_up(without_directory.address) != 0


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


def prose_of(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors_of(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = []
    for page in *ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "examples/README.md":
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors_of(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []
