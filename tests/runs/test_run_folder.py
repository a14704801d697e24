import pytest
import torch
from truth import linear_problem

import feint
from feint.data import shards as data_module

MODEL, X, Y = linear_problem(3, (20,), 30, seed=0)


def run(out, eps=0.05, data=(X, Y), **options):
    return feint.audit(MODEL, data, eps=eps, out=out, **options)


def contents(folder):
    return {str(f.relative_to(folder)): f.is_file() and f.read_bytes() for f in folder.rglob("*")}


def test_a_folder_that_is_not_empty_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(feint.FeintError, match="--overwrite"):
        run(tmp_path)
    assert contents(tmp_path) == {"notes.txt": b"mine"}


def test_overwrite_replaces_only_our_files(tmp_path):
    run(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "examples" / "cat.png").write_text("mine too")
    run(tmp_path, eps=0, overwrite=True)
    after = contents(tmp_path)
    assert (after["notes.txt"], after["examples/cat.png"]) == (b"mine", b"mine too")
    assert not list(tmp_path.glob("examples/shard-*"))
    assert b'"eps": 0.0,' in after["report.json"]


@pytest.mark.parametrize("name", ["report.json", "report.html", "inputs.csv", "examples"])
def test_someone_elses_file_under_one_of_our_names(tmp_path, name):
    (tmp_path / name).write_text("[1]")
    with pytest.raises(feint.FeintError, match="not written by Feint"):
        run(tmp_path, overwrite=True)
    assert contents(tmp_path) == {name: b"[1]"}


def test_bad_input_found_late_keeps_the_old_run(tmp_path, monkeypatch):
    monkeypatch.setattr(data_module, "_SHARD_INPUTS", 10)
    run(tmp_path)
    before = contents(tmp_path)
    items = [*zip(X, Y, strict=True)] * 2 + [(X[0] * torch.nan, Y[0])]
    with pytest.raises(feint.FeintError, match="Input 60 has a missing value"):
        run(tmp_path, data=items, overwrite=True)
    assert contents(tmp_path) == before


def test_bad_input_leaves_no_folder(tmp_path):
    with pytest.raises(feint.FeintError):
        run(tmp_path / "run", eps=8)
    assert not contents(tmp_path)


def test_out_is_a_file(tmp_path):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(feint.FeintError, match="choose another --out"):
        run(tmp_path / "run", overwrite=True)
    assert contents(tmp_path) == {"run": b"mine"}


def test_two_runs_cannot_write_one_folder(tmp_path):
    def second(_):
        with pytest.raises(feint.FeintError, match="Another run"):
            run(tmp_path)

    result = run(tmp_path, progress=second)
    assert len(dict(result.examples)) == result.fooled.sum() > 0


def test_a_result_never_reads_a_later_runs_examples(tmp_path):
    first = run(tmp_path)
    run(tmp_path, eps=0.3, overwrite=True)
    with pytest.raises(feint.FeintError, match="replaced"):
        dict(first.examples)
