import base64
import csv
import io
from html.parser import HTMLParser

import numpy as np
import pytest
from PIL import Image
from truth import linear_problem

import feint
from feint.evaluation.report import record
from feint.evaluation.report.summary import percent, sections
from feint.report.page import page

NAMES = ["<script>alert(1)</script>", "=1+1", "[red]é"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def audited(shape):
    model, x, y = linear_problem(3, shape, 30, seed=0)
    return x, feint.audit(model, (x, y), eps=0.1, classes=NAMES)


@pytest.mark.parametrize("shape", [(1,), (900,), (6, 6), (1, 6, 6), (6, 6, 3), (5, 2, 3, 3)])
def test_the_page_is_self_contained_for_any_rank(shape):
    _, result = audited(shape)
    parsed = Page(page("Title", sections(result)))
    assert len(parsed.links) == 3 * min(24, len(result.examples)) > 0
    assert all(link.startswith("data:image/") for link in parsed.links)
    assert ("Robust accuracy is" in parsed.text) == bool(result.robust.any())


def test_the_pictures_are_the_original_and_the_example():
    x, result = audited((3, 6, 6))
    index, links = min(result.examples), Page(page("Title", sections(result))).links
    for link, values in [(links[0], x[index]), (links[2], result.examples[index])]:
        pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(link.split(",")[1]))))
        np.testing.assert_allclose(pixels / 255, values.permute(1, 2, 0), atol=0.5 / 255 + 1e-6)


def test_names_stay_text():
    _, result = audited((8,))
    html = page(NAMES[0], sections(result))
    parsed = Page(html)
    assert html.count("<script") == 1 and all(name in parsed.text for name in NAMES)
    cells = {row["class"] for row in csv.DictReader(io.StringIO(record.table(result)))}
    assert cells == {NAMES[0], "'=1+1", NAMES[2]}


def test_a_share_is_never_rounded_to_all_or_nothing():
    shares = [percent(count, 50_000) for count in (0, 1, 49_999, 50_000)]
    assert shares == ["0.0%", "0.1%", "99.9%", "100.0%"]
