"""The page in a real browser."""

import shutil

import pytest
from small_models import digits, trained

import feint

NAMES = [
    "<script>document.title='run'</script>",
    "'\"><img src=x onerror=alert(1)>",
    *"cdefghi",
    "j" * 90,
]


@pytest.fixture
def page(tmp_path):
    api = pytest.importorskip("playwright.sync_api")
    if not (browser := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    data = tuple(part[1000:1200] for part in digits())
    feint.audit(trained("mlp"), data, eps="0.1,0.2", classes=NAMES, out=tmp_path, effort="quick")
    with api.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=browser).new_context(offline=True).new_page()
        page.seen = []
        for event in ("request", "console", "pageerror", "dialog"):
            page.on(event, lambda what: page.seen.append(getattr(what, "url", what)))
        page.goto((tmp_path / "report.html").as_uri())
        yield page


def test_it_works_offline_filters_prints_and_fits_a_phone(page):
    assert [one for one in page.seen if not str(one).startswith("data:")] == [page.url]
    assert page.title() == "Feint audit" and NAMES[0] in page.inner_text("body")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("h2").all_inner_texts()[1:] == [
        *("Accuracy against radius", "Examples"),
        *(
            "Scan for a planted neuron",
            "Exposure to a stealth attack",
            "Self-checks",
            "Not tested",
            "To repeat this run",
        ),
    ]
    page.select_option("select", f"was {NAMES[1]}")
    shown = page.locator(".gallery article:visible").all_inner_texts()
    assert 0 < len(shown) < 24 and all(NAMES[1] in text for text in shown)
    page.select_option("select", "")
    assert page.locator("article:visible").count() == 24
    assert page.pdf().startswith(b"%PDF")
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_no_table_is_cut_off_on_a_phone(page, tmp_path):
    feint.review(tmp_path, out=tmp_path / "review")
    page.set_viewport_size({"width": 380, "height": 700})
    for folder in (tmp_path, tmp_path / "review"):
        page.goto((folder / "report.html").as_uri())
        page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
        hidden = "all => all.map(one => one.scrollWidth - one.clientWidth)"
        widths = page.locator("html, .table").evaluate_all(hidden)
        assert len(widths) > 1 and not any(widths)
        assert page.locator("time").count() == 1
