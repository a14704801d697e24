"""Files that hold several pictures, and sizes that a COCO file gives."""

import json

import numpy as np
import pytest
from PIL import Image, TiffImagePlugin

from feint import FeintError
from feint.data.load import open_data
from feint.data.masks import read_mask
from feint.data.readers.images import InputSpec

PIXELS = np.random.default_rng(0).integers(0, 256, (40, 4, 6), np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(exist_ok=True)
    first, *rest = map(Image.fromarray, pixels)
    first.save(path, save_all=True, append_images=rest, **options)
    return path


def read(path, rows=None):
    source = open_data(path, InputSpec(1))[0]
    x, y = map(np.concatenate, zip(*source.read(rows), strict=True))
    return source, x[:, 0], y.tolist()


def test_every_page_of_a_tiff_is_an_input_with_its_files_label(tmp_path):
    save(tmp_path / "a/scan.TIF", PIXELS[:37], compression="tiff_lzw")
    save(tmp_path / "b/one.tiff", PIXELS[37:38]), save(tmp_path / "b/two.tif", PIXELS[38:])
    source, x, y = read(tmp_path)
    assert (x == PIXELS).all() and y == [0] * 37 + [1] * 3 and source.size == 40
    assert source.files[36:39] == ["a/scan.TIF, page 37", "b/one.tiff", "b/two.tif, page 1"]
    _, x, y = read(tmp_path, rows := np.array([5, 36, 39]))
    assert (x == PIXELS[rows]).all() and y == [0, 0, 1]


def test_each_page_is_turned_by_its_own_tag_and_thumbnails_are_passed_over(tmp_path):
    pages = [
        (PIXELS[0, :2, :3], {254: 1}),
        (np.rot90(PIXELS[0]), {274: 6}),
        (PIXELS[1], {}),
        (np.rot90(PIXELS[2], 2), {274: 3}),
    ]
    for count in (2, 4):
        with TiffImagePlugin.AppendingTiffWriter(tmp_path / "a.tif", True) as file:
            for pixels, tags in pages[:count]:
                Image.fromarray(pixels).save(file, "TIFF", tiffinfo=tags)
                file.newFrame()
        assert read(tmp_path / "a.tif")[1].tolist() == PIXELS[: count - 1].tolist()


@pytest.mark.parametrize("name", ["a.gif", "a.png", "a.webp"])
def test_an_animation_is_refused(name, tmp_path):
    with pytest.raises(FeintError, match="holds 3 frames"):
        read(save(tmp_path / name, PIXELS[:3]))


def test_a_phones_preview_is_no_input_and_a_mask_has_one_page(tmp_path):
    pixels = np.full((2, 8, 8), 200, np.uint8) * np.uint8([1, 0])[:, None, None]
    assert read(save(tmp_path / "a.jpg", pixels, format="MPO"))[1].tolist() == pixels[:1].tolist()
    with pytest.raises(FeintError, match="holds 2 frames"):
        read_mask(save(tmp_path / "mask.tif", pixels))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_coco_sizes_are_those_of_the_upright_picture(name, tmp_path):
    (exif := Image.Exif())[274] = 6
    Image.fromarray(PIXELS[0]).save(tmp_path / name, exif=exif)

    def listing(width, height):
        content = {
            "images": [{"id": 1, "file_name": name, "width": width, "height": height}],
            "categories": [{"id": 1, "name": "thing"}],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": [0, 0, 2, 2]}],
        }
        (tmp_path / "a.json").write_text(json.dumps(content))
        return tmp_path / "a.json"

    assert read(listing(4, 6))[1].shape == (1, 6, 4)
    with pytest.raises(FeintError, match="4 wide and 6 high once it is turned upright"):
        read(listing(6, 4))
    with pytest.raises(FeintError, match="4 wide and 6 high; give"):
        read(listing(8, 12))
