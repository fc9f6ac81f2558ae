"""Tests that `reports/` imports no metric computation.

import-linter sees only modules, and reports need the constants and result types in `metrics/`.
"""

import ast
import importlib
import inspect
from pathlib import Path

import pytest

import lgffn_jax.reports

COMPUTATION_PACKAGES = ("lgffn_jax.metrics", "scipy", "sklearn")
REPORT_MODULE_PATHS = sorted(Path(lgffn_jax.reports.__file__).parent.rglob("*.py"))


def is_computation(value):
    """Returns whether `value` is a module, a function, or a class other than a named tuple."""
    if inspect.isclass(value):
        return not issubclass(value, tuple)
    return inspect.ismodule(value) or inspect.isroutine(value)


def find_computation_imports(source):
    """Returns the dotted names of the computations that `source` imports, at any depth."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [
                alias.name for alias in node.names if alias.name.startswith(COMPUTATION_PACKAGES)
            ]
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                if not name.startswith(COMPUTATION_PACKAGES):
                    continue
                # A submodule is not an attribute of its package until it is imported.
                value = getattr(importlib.import_module(node.module), alias.name, None)
                if value is None or is_computation(value):
                    names.append(name)
    return names


def test_reports_import_only_constants_and_result_types_from_metrics():
    assert REPORT_MODULE_PATHS
    for path in REPORT_MODULE_PATHS:
        assert find_computation_imports(path.read_text("utf-8")) == [], path


@pytest.mark.parametrize(
    "source",
    [
        "import sklearn.metrics",
        "from lgffn_jax.metrics import dice",
        "from lgffn_jax.metrics.classification import MetricCalculator",
        "def plot():\n    from lgffn_jax.metrics.dice import summarize_dice",
    ],
)
def test_computation_import_is_detected(source):
    assert find_computation_imports(source)
