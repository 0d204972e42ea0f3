"""The package's modules import one another in one direction only."""

import ast
import graphlib

from support import ROOT, run_python

SOURCES = ROOT / "python"


def imports_of(path, modules):
    """Those inside functions and under TYPE_CHECKING count too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in modules else node.module


def test_no_modules_import_each_other():
    modules = {
        ".".join(path.relative_to(SOURCES).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (SOURCES / "embank").rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    graph = {name: set(imports_of(path, modules)) for name, path in modules.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # Raises if there is a cycle.
    assert order.index("embank._table") < order.index("embank._store") < order.index("embank")


def test_the_formats_are_imported_at_their_first_use():
    script = """
        import sys, embank
        assert "embank.formats" not in sys.modules and "export_checkpoint" in dir(embank)
        assert not hasattr(embank, "export")
        from embank import *
        print(export_checkpoint is embank.formats.export_checkpoint)
    """
    assert run_python(script) == "True"
