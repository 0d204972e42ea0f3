"""Writes the reference cases as C++, for machines without a JSON library.

Usage: cases_to_cpp.py OPTIMIZERS.json POOLING.json OUTPUT
"""

import json
import sys
from pathlib import Path


def braces(items):
    return "{" + ", ".join(items) + "}"


def ids(values):
    return "std::vector<Id>" + braces(f"Id({value % 2**64}ULL)" for value in values)


def floats(values):
    rows = (row if isinstance(row, list) else [row] for row in values or [])
    return "Floats" + braces(f"float({float(value)!r})" for row in rows for value in row)


def optimizer(options):
    options = dict(options)
    kind, flavor = options.pop("kind"), options.pop("flavor", "torch")
    if "betas" in options:
        options["beta1"], options["beta2"] = options.pop("betas")
    start = f"Optimizer::of(Optimizer::Kind::{kind}, Optimizer::Flavor::{flavor})"
    settings = "".join(f"o.{key} = {json.dumps(value)}; " for key, value in options.items())
    return f"[] {{ auto o = {start}; {settings}return o; }}()"


def optimizer_case(case):
    steps = (
        braces([ids(step["ids"]), floats(step["grads"]), str(step.get("lr", "std::nullopt"))])
        for step in case["steps"]
    )
    slots = (
        braces([f'"{name}"', floats(rows)]) for name, rows in case["expected"]["slots"].items()
    )
    return [
        optimizer(case["optimizer"]),
        ids(case["ids"]),
        floats(case["initial"]),
        braces(steps),
        floats(case["expected"]["rows"]),
        "std::map<std::string, Floats>" + braces(slots),
    ]


def pooling_case(case):
    return [
        f"Combiner::{case['combiner']}",
        *(ids(case[key]) for key in ("table_ids", "ids", "offsets")),
        *(
            floats(case[key])
            for key in ("table_rows", "weights", "expected", "output_grad", "expected_row_grads")
        ),
    ]


def function(name, kind, path, fields):
    cases = json.loads(Path(path).read_text())["cases"]
    rows = (braces([f'"{case["name"]}"', str(case["dim"]), *fields(case)]) for case in cases)
    body = "".join(f"  all.push_back({row});\n" for row in rows)
    return f"std::vector<{kind}> {name}() {{\n  std::vector<{kind}> all;\n{body}  return all;\n}}\n"


optimizers, pooling, output = sys.argv[1:]
Path(output).write_text(
    '#include "tests/storage/cases.h"\nnamespace embank::testing {\n'
    + function("optimizer_cases", "OptimizerCase", optimizers, optimizer_case)
    + function("pooling_cases", "PoolingCase", pooling, pooling_case)
    + "}\n"
)
