"""Classes whose names are numbers, or hold commas."""

import numpy as np
import pytest
import torch

import feint
from feint import FeintError
from feint.data.classes import Classes, find_class, match_folders
from feint.data.source import Source
from feint.data.targets import read_targets

COUNTED, MIXED = Classes(["1", "2", "3"]), Classes(["cat", "dog", "1"])
COMMAS = Classes(["tench, Tinca tinca", "maillot", "maillot, tank suit", "1,000", "a, b", "a, c"])


@pytest.mark.parametrize(
    ("given", "known", "position"),
    [
        *[(text, COUNTED, 0) for text in ("1", "01", "1.0")],
        *[(number, COUNTED, 1) for number in (1, 1.0, np.int64(1))],
        ("3", COUNTED, 2),
        ("1", MIXED, 2),
        ("0", MIXED, 0),
        ("1", Classes(["0", "1", "2"]), 1),
        (1, Classes(["1", "2", "3"], by_value=True), 0),
        *[(text, COMMAS, 0) for text in ("tench, Tinca tinca", "Tench", "tinca_tinca")],
        ("maillot", COMMAS, 1),
        ("tank suit", COMMAS, 2),
        ("1", COMMAS, 1),
        ("a, c", COMMAS, 5),
    ],
)
def test_text_is_a_name_first_and_a_number_is_a_position(given, known, position):
    assert find_class(given, known, len(known.names)) == position


@pytest.mark.parametrize(("given", "known"), [("0", COUNTED), ("a", COMMAS), ("1e999", COUNTED)])
def test_a_target_that_names_no_one_class(given, known):
    with pytest.raises(FeintError, match="--target"):
        find_class(given, known, len(known.names))


def test_targets_for_each_input(tmp_path):
    def read(given, known=COUNTED):
        return read_targets(given, Source("", 2, None), known, 3).tolist()

    (tmp_path / "t.txt").write_text("1\n2\n"), np.save(tmp_path / "t.npy", [1, 2])
    assert read(tmp_path / "t.txt") == read(["1", 1]) == [0, 1]
    assert read(tmp_path / "t.npy") == read(list(torch.tensor([1, 2]))) == [1, 2]
    with pytest.raises(FeintError, match="1 is a class's name but 2 is only a position"):
        read(tmp_path / "t.txt", MIXED)


def test_folders():
    assert match_folders(["01", "02"], COUNTED, 3) == [0, 1]
    assert match_folders(["a, b", "tank_suit", "tench"], COMMAS, 6) == [4, 2, 0]


@pytest.mark.parametrize("first", [0, 1, 1.0])
def test_a_column_of_labels_holds_names_if_all_of_them_are(first, tmp_path):
    pytest.importorskip("pandas")
    (tmp_path / "t.csv").write_text(f"a,b,c,label\n5,2,2,{first}\n2,5,2,{first + 1}\n")
    result = feint.audit(lambda x: x, tmp_path / "t.csv", eps=0.1, classes=COUNTED.names)
    assert result.labels.tolist() == [0, 1]
