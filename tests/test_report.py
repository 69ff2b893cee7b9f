import sys
from functools import cache

import numpy as np
import polars as pl
import pytest
from external_models import OwnGroup
from synthetic_data import generate_follows, generate_purchases

import kinrec
from kinrec.evaluation.text_tables import TextTable

DOMAIN = "<img src=x onerror=alert(1)> & \x1b"
TITLE = "<b>Title</b>"
LABEL = "</title><script>document.title='run'</script>"


@cache
def get_comparison():
    events = generate_purchases("book").with_columns(timestamp=1.7e9 + 3600 * np.random.default_rng(0).permutation(400))
    items = events.select("item", title=pl.format(TITLE + " {}", "item")).unique()
    data = kinrec.load({DOMAIN: events}, generate_follows(), items={DOMAIN: items})
    models = {"bpr": "bpr dim=4 max_epochs=50 check_every=10", LABEL: OwnGroup()}
    split = kinrec.Split.of(data, horizon="4d")
    return kinrec.compare(split, models, sources=True, refit=False)


def test_report_opens_with_the_verdict_and_fits_a_phone_without_network_requests(page, tmp_path):
    (comparison := get_comparison()).save(path := tmp_path / "report.html")
    requests, console_messages = [], []
    page.context.set_offline(True)
    page.set_viewport_size({"width": 360, "height": 740})
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(path.as_uri())
    assert (requests, console_messages, page.title()) == ([path.as_uri()], [], "kinrec comparison")
    assert page.text_content("#verdict") == comparison.verdict
    assert all(text in comparison.verdict for text in (LABEL, "beats trending significantly", "95% interval"))
    assert "2023-11-27 to 2023-12-01" in page.inner_text("#protocol")
    assert page.locator("#protocol").bounding_box()["y"] < 600
    assert f"{comparison.lifts['value'][0]:.4f}" in page.locator("table").first.inner_text()
    assert page.locator(".example").count() == 3
    assert page.locator(".example .hit").first.inner_text().startswith(TITLE)
    assert page.is_visible("#learning-curves img")
    page.eval_on_selector_all("details", "elements => elements.forEach(element => element.open = true)")
    assert page.eval_on_selector_all("html, .scroll", "all => all.every(box => box.scrollWidth <= box.clientWidth)")
    widths = page.eval_on_selector_all("img", "images => images.map(image => image.naturalWidth)")
    assert len(widths) == 4
    assert 250 < min(widths) <= max(widths) < 400
    text = page.text_content("body")
    assert all(expected in text for expected in (DOMAIN, "dim = 4", "1-4 rows"))
    assert not set("*{}") & set(text)


def test_latex_and_markdown_escape_markup():
    table = TextTable("100%", ["a_b"], [[r"[1] \input{x} & $|"]])
    assert r"{[}1{]} \textbackslash{}input\{x\} \& \$\textbar{} \\" in table.to_latex("#")
    assert r"\caption{100\%. \#}" in table.to_latex("#")
    assert table.to_markdown().endswith(r"| \[1] \\input{x} & $\| |")


def test_missing_report_extra_error_names_install_command(monkeypatch, tmp_path):
    for module in "report", "charts":
        monkeypatch.delitem(sys.modules, f"kinrec.evaluation.{module}", raising=False)
        monkeypatch.delattr(kinrec.evaluation, module, raising=False)
    monkeypatch.setitem(sys.modules, "altair", None)
    with pytest.raises(kinrec.KinrecError, match=r"pip install 'kinrec\[report\]'"):
        get_comparison().save(tmp_path / "report.html")
