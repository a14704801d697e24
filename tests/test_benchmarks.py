"""The benchmarks are run by hand, so a name that they import could go without notice."""

import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("name", sorted(file.stem for file in ROOT.glob("benchmarks/[a-z]*.py")))
def test_a_benchmark_imports_and_its_cases_can_be_called(name, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    module = importlib.import_module(f"benchmarks.{name}")
    assert all(map(callable, getattr(module, "CASES", {}).values()))
