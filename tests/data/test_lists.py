"""Listings, COCO files, and files of classes and of targets, as people save them."""

import json
from unicodedata import normalize

import numpy as np
import pytest
from PIL import Image

from feint import FeintError
from feint.data.classes import Classes, find_class, read_classes
from feint.data.labels import read_labels
from feint.data.load import open_data
from feint.data.readers.images import InputSpec
from feint.data.source import Object, Source
from feint.data.targets import read_targets

NAMES = ["cat", "sea lion", "crème"]


def written(path, text):
    path.write_text(text, "utf-8")
    return path


@pytest.fixture
def home(tmp_path):
    for name, level in [(normalize("NFD", "é.png"), 10), ("b.png", 20), ("c.png", 30)]:
        Image.new("L", (8, 4), level).save(tmp_path / name)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("c.csv", '"cat"\n""\n"lion, sea"\n', ["cat", "lion, sea"]),
        ("c.csv", "cat,\n,\ndog,\n", ["cat", "dog"]),
        ("c.csv", "cat;\nlion, sea;\n", ["cat", "lion, sea"]),
        ("c.csv", "sep=,\ncat\ndog\n", ["cat", "dog"]),
        ("c.tsv", "cat\t\nlion, sea\n", ["cat", "lion, sea"]),
        ("c.txt", '"cat"\nlion, sea\n"\n,\n', ["cat", "lion, sea", '"', ","]),
    ],
)
def test_class_files(name, text, expected, tmp_path):
    assert read_classes(written(tmp_path / name, text)).names == expected


@pytest.mark.parametrize("text", ["0,cat\n1,dog\n", "0;cat\n1;dog\n"])
def test_a_class_file_with_an_index_is_refused(text, tmp_path):
    with pytest.raises(FeintError, match=r"Line 1 .* 2 columns"):
        read_classes(written(tmp_path / "c.csv", text))


@pytest.mark.parametrize(
    "text", ["1.0\n0.0\n2.0\n", "1.000e+00\n0E+00\n2.\n", "1,\n0,\n2,\n", "sea\xa0lion\nCAT\n2\n"]
)
def test_target_files(text, tmp_path):
    file = written(tmp_path / "t.csv", text)
    assert read_targets(file, Source("", 3, None), Classes(NAMES), 3).tolist() == [1, 0, 2]


def test_a_target_that_only_looks_like_a_number():
    assert find_class("1.0", Classes(["1.0", "1.1"]), 2) == 0
    assert find_class(2.0, Classes(["2", "5"], by_value=True), 2) == 0
    with pytest.raises(FeintError, match=r"1\.5 is not"):
        find_class("1.5", Classes(), 3)


@pytest.mark.parametrize("gap", [None, np.nan])
def test_a_missing_name_is_not_a_class(gap):
    with pytest.raises(FeintError, match="Input 1 has no label"):
        read_labels(np.array(["cat", gap, "dog"], object))


def test_accents_are_the_same_however_they_are_stored(home):
    pytest.importorskip("pandas")
    text = f"file,label\né.png,crème\nb.png,{normalize('NFD', 'crème')}\nc.png,cat\n"
    source, _ = open_data(written(home / "list.csv", text), InputSpec())
    ((x, y),) = source.read(None)
    assert (x[:, 0, 0, 0].tolist(), y.tolist()) == ([10, 20, 30], [1, 1, 0])
    assert source.folders == ["cat", "crème"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("one,other,label\nb.png,c.png,1\nc.png,b.png,0\n", "both one and other"),
        ("file,label\nb.png,0\nc.png,1\nTotal,1\n", "'Total' in row 4"),
        ('file,price\nb.png,"1,000"\nc.png,"2,000"\n', "decimal comma or a thousands"),
    ],
)
def test_listings_that_could_be_misread(text, cause, home):
    pytest.importorskip("pandas")
    with pytest.raises(FeintError, match=cause):
        open_data(written(home / "list.csv", text), InputSpec())


def coco(home, kind=int, bbox=(2, 1, 4, 2), second=2):
    sizes = {"width": kind(8), "height": kind(4)}
    note = {"image_id": kind(1), "category_id": kind(7), "bbox": [*map(kind, bbox)]}
    content = {
        "images": [
            {"id": kind(1), "file_name": "é.png", **sizes},
            {"id": kind(second), "file_name": "b.png", **sizes},
        ],
        "annotations": [{**note, "iscrowd": kind(crowd)} for crowd in (0, 1)],
        "categories": [{"id": kind(7), "name": " cat "}],
    }
    return open_data(written(home / "coco.json", json.dumps(content)), InputSpec())[0]


@pytest.mark.parametrize("kind", [int, float, str])
def test_coco_numbers_of_any_type(kind, home):
    source = coco(home, kind)
    assert source.objects == [[Object((0.25, 0.25, 0.75, 0.75), 7, "cat")], []]
    assert next(source.read(None))[0][:, 0, 0, 0].tolist() == [10, 20]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"bbox": [np.nan, 1, 4, 2]}, r"Annotation 1 .*nan"),
        ({"bbox": [6, 3, -4, -2]}, r"Annotation 1 .*-4"),
        ({"second": 1}, "two images with the id 1"),
    ],
)
def test_coco_files_that_would_lose_objects(change, cause, home):
    with pytest.raises(FeintError, match=cause):
        coco(home, float, **change)
