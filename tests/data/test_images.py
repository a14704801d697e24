import unicodedata

import numpy as np
import pytest
from PIL import Image
from torch import nn

import feint
from feint.data.classes import Classes, match_folders, read_classes
from feint.data.load import open_data
from feint.data.readers.folders import from_folder
from feint.data.readers.images import InputSpec

GREY = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5


def put(root, name, image=None, **options):
    (root / name).parent.mkdir(parents=True, exist_ok=True)
    (image or Image.fromarray(GREY)).save(root / name, **options)


def test_every_way_to_save_a_picture_gives_the_same_pixels(tmp_path):
    image, exif = Image.fromarray(GREY), Image.Exif()
    exif[0x0112], deep = 6, Image.fromarray(GREY.astype(np.uint16) * 257)
    for mode in ("L", "LA", "P", "RGB", "RGBA"):
        put(tmp_path, f"a/{mode}.PNG", image.convert(mode))
    put(tmp_path, "a/deep.png", deep)
    put(tmp_path, "a/turned.png", image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    put(tmp_path, "a/turned.tif", image.transpose(Image.Transpose.ROTATE_90), exif=exif)
    put(tmp_path, "a/deep.pgm", deep)
    put(tmp_path, "a/film.tif", Image.fromarray(~np.asarray(deep)), tiffinfo={262: 0})
    put(tmp_path, "a/nested/bild ü.bmp")
    put(tmp_path, "a/print.tiff", image.convert("CMYK"))
    put(tmp_path, ".ipynb_checkpoints/old.png")
    for stray in ("a/._L.PNG", "a/Thumbs.db", ".DS_Store", "README.txt"):
        (tmp_path / stray).write_text("not a picture")
    source = from_folder(tmp_path, InputSpec())
    ((x, _),) = source.read(None)
    assert source.folders == ["a"] and x.shape == (12, 3, 6, 8)
    assert (x == GREY).all()


def test_a_folder_is_audited_with_its_names(tmp_path):
    for name, level in [("dark/1.png", 20), ("dark/2.png", 120), ("light/1.png", 230)]:
        put(tmp_path, name, Image.new("L", (4, 4), level))
    model = nn.Sequential(nn.Flatten(), nn.Linear(16, 2))
    model[1].weight.data[0], model[1].weight.data[1] = 0, 1 / 16
    model[1].bias.data[0], model[1].bias.data[1] = 0.5, 0
    result = feint.audit(model, tmp_path, eps="10/255")
    assert result.robust.tolist() == [True, False, True] and result.clean.all()
    assert (result.files[1], result.class_names) == ("dark/2.png", ["dark", "light"])

    put(tmp_path, "light/big.png", Image.new("L", (9, 7), 255))
    with pytest.raises(feint.FeintError, match=r"big\.png is 7 × 9.*--size"):
        feint.audit(model, tmp_path, eps=0.01)
    assert feint.audit(model, tmp_path, eps=0.01, size=4).robust.all()
    (tmp_path / "light/broken.jpg").write_text("no")
    with pytest.raises(feint.FeintError, match=r"broken\.jpg cannot be read"):
        feint.audit(model, tmp_path, eps=0.01, size=4)


def test_folders_without_classes(tmp_path):
    with pytest.raises(feint.FeintError, match="no images"):
        from_folder(tmp_path, InputSpec())
    put(tmp_path, "loose.png")
    assert not from_folder(tmp_path, InputSpec()).labelled
    put(tmp_path, "cat/1.png")
    with pytest.raises(feint.FeintError, match="has no class"):
        from_folder(tmp_path, InputSpec())


@pytest.mark.parametrize(
    ("folders", "known", "count", "expected"),
    [
        (["10", "2", "9"], Classes(), 11, [10, 2, 9]),
        (["cat", "dog"], Classes(), 2, [0, 1]),
        (["Sea_Lion", "cat"], Classes(["cat", "dog", "sea lion"]), 3, [2, 0]),
        (["A", "a"], Classes(["a", "A"]), 2, [1, 0]),
        (["n2"], Classes(["cat", "dog"], ["n1", "n2"]), 2, [1]),
        (["1", "2"], Classes(["1", "2"]), 2, [0, 1]),
        ([unicodedata.normalize("NFD", "é")], Classes(["e", "é"]), 2, [1]),
    ],
)
def test_folders_to_classes(folders, known, count, expected):
    assert match_folders(folders, known, count) == expected


@pytest.mark.parametrize(
    ("folders", "known"),
    [
        (["cat", "dog"], Classes()),
        (["1", "2", "3"], Classes()),
        (["cat", "cow"], Classes(["cat", "dog", "hen"])),
        (["crane"], Classes(["crane", "crane", "hen"])),
    ],
)
def test_folders_that_could_shift_the_labels(folders, known):
    with pytest.raises(feint.FeintError, match="--classes"):
        match_folders(folders, known, 3)


def test_a_class_file_from_notepad(tmp_path):
    (tmp_path / "classes.txt").write_bytes("\ufeffcat \r\ndög\r\n\r\n".encode())
    assert read_classes(tmp_path / "classes.txt").names == ["cat", "dög"]


def test_a_list_of_paths_and_hugging_face_parquet(tmp_path):
    arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    for level in (20, 230):
        put(tmp_path, f"é/{level}.JPG", Image.new("L", (4, 4), level), format="PNG")
    (tmp_path / "list.csv").write_text("file;kind\né\\230.JPG;light\né/20.JPG;dark\n", "utf-8-sig")
    cells = [{"bytes": (tmp_path / f"é/{n}.JPG").read_bytes(), "path": None} for n in (230, 20)]
    names = '{"info": {"features": {"label": {"names": ["dark", "light"]}}}}'
    table = arrow.table({"image": cells, "label": [1, 0]}, metadata={"huggingface": names})
    parquet.write_table(table, tmp_path / "test.parquet")
    for name, kept_as in (("list.csv", "folders"), ("test.parquet", "class_names")):
        source, _ = open_data(tmp_path / name, InputSpec())
        ((x, y),) = source.read(None)
        assert (x[:, 0, 0, 0].tolist(), y.tolist()) == ([230, 20], [1, 0])
        assert getattr(source, kept_as) == ["dark", "light"]


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "a/huge.pgm").write_bytes(b"P5 13000 13000 255 ")
    with pytest.raises(feint.FeintError, match="past the limit"), pytest.warns(Warning):
        next(from_folder(tmp_path, InputSpec()).read(None))
