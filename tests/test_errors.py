import json
from importlib import metadata
from types import SimpleNamespace

import pytest

from feint.errors import FeintError, extra


def refusal(monkeypatch, origin, module="no_such_package.part"):
    """The message for a missing extra, if pip recorded this origin for Feint."""
    installed = SimpleNamespace(read_text=lambda _: origin and json.dumps(origin))
    monkeypatch.setattr(metadata, "distribution", lambda _: installed)
    with pytest.raises(FeintError) as caught:
        extra(module, "onnx")
    return str(caught.value)


def test_a_missing_extra_is_installed_from_where_feint_came(monkeypatch, tmp_path):
    (wheel := tmp_path / "my wheels.whl").touch()
    said = refusal(monkeypatch, {"url": wheel.as_uri()})
    assert "no_such_package, which is not installed" in said and "ModuleNotFound" not in said
    assert said.endswith(f'pip install "{wheel}[onnx]"')
    clone = {"url": tmp_path.as_uri(), "dir_info": {"editable": True}}
    assert refusal(monkeypatch, clone).endswith(f'pip install -e "{tmp_path}[onnx]"')


def test_an_origin_that_is_gone_or_remote_is_not_named(monkeypatch, tmp_path):
    gone, remote = (tmp_path / "gone.whl").as_uri(), f"https://example.invalid{tmp_path}"
    for origin in (None, {}, {"url": gone}, {"url": remote}):
        assert 'pip install ".[onnx]"' in refusal(monkeypatch, origin)


def test_a_broken_package_is_not_called_missing(monkeypatch, tmp_path):
    (tmp_path / "broken_package.py").write_text("import what_it_needs")
    monkeypatch.syspath_prepend(tmp_path)
    said = refusal(monkeypatch, None, "broken_package")
    assert "cannot be imported" in said and "what_it_needs" in said
