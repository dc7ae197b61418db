"""The report in a real browser, with the network off."""

import pytest
from helpers.made_up_runs import WORKLOADS, timed_run, wobble
from quantstudy.paths import REPORTS
from quantstudy.report.render import render_report

HOSTILE = "<script>document.title='run'</script>"
# Pictures have 130 dots an inch, so at 0.45 of their size a label is 8 pixels high.
SHRUNKEN_CHARTS = "[...document.images].filter(image => image.width < 0.45 * image.naturalWidth).map(own => own.alt)"
LOST_CELLS = """[...document.querySelectorAll('.scrolls')].flatMap(box => {
    box.scrollTo(box.scrollWidth, box.scrollHeight);
    const frame = box.getBoundingClientRect();
    const lost = (selector, side) => [...box.querySelectorAll(selector)].filter(
        cell => cell.getBoundingClientRect()[side] < frame[side] - 1).map(cell => cell.innerText);
    return [...lost('tr > :first-child', 'left'), ...lost('th', 'top')];
})"""


@pytest.fixture(scope="module")
def crowded(tmp_path_factory):
    """Sixty variants."""
    names = [HOSTILE, "x" * 100, *(f"scheme {number}" for number in range(27))]
    times = {name: 0.4 + 0.4 * number for number, name in enumerate(names)}
    run = timed_run(
        tmp_path_factory.mktemp("crowded"),
        lambda scheme, mode, round: times.get(scheme, 1) * wobble(scheme + mode, round),
        losses={name: 0.001 * (number + 1) for number, name in enumerate(names)},
        failed=["scheme 3"],
        schemes=[{"name": name, "scheme": "int8wo", "ignore": [f"layers.{layer}"]} for layer, name in enumerate(names)],
        workloads=WORKLOADS,
    )
    return render_report(run)


def visit(browser, path, width=1280):
    page = browser.new_context(offline=True, viewport={"width": width, "height": 800}).new_page()
    troubles = []
    page.on("request", lambda request: request.url.startswith(("data:", path.as_uri())) or troubles.append(request.url))
    page.on("console", lambda message: message.type == "error" and troubles.append(message.text))
    page.on("pageerror", lambda error: troubles.append(error))
    page.goto(path.as_uri())
    return page, troubles


@pytest.mark.parametrize("width", [1280, 390])
def test_no_request_no_error_and_no_sideways_scrolling(browser, crowded, width):
    for path in [crowded, *REPORTS.rglob("*.html")]:
        page, troubles = visit(browser, path, width)
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= width, path
        assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.alt.length > 20)")
        assert troubles == []
        assert page.evaluate(SHRUNKEN_CHARTS) == [], path
        assert page.evaluate(LOST_CELLS) == [], path


def test_a_column_sorts_by_number_both_ways(browser, crowded):
    section = visit(browser, crowded)[0].locator(".section", has_text="variants were measured")
    section.locator("summary").first.click()
    table = section.locator("table")
    column = table.locator("th").all_inner_texts().index("latency: ms/request") + 1
    for is_descending in (False, True):
        table.locator(f"th:nth-child({column}) button").click()
        cells = table.locator(f"td:nth-child({column})").all_inner_texts()
        numbers = [float(cell.split()[0].replace(",", "")) for cell in cells[:-2]]
        assert (len(cells), cells[-2:]) == (60, ["–", "–"])
        assert numbers == sorted(numbers, reverse=is_descending)


def test_a_name_stays_text_and_the_data_downloads(browser, crowded):
    page, _ = visit(browser, crowded)
    assert page.locator("script").count() == 1
    assert f"Serve {HOSTILE}" in page.locator(".verdict").inner_text()
    page.locator("summary", has_text="Downloads").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="results.csv").click()
    assert download.value.path().read_text() == crowded.with_name("results.csv").read_text()


def test_a_busy_reader_can_finish_each_published_page(browser):
    for path in REPORTS.glob("*/report.html"):
        assert len(visit(browser, path)[0].locator("body").inner_text().split()) <= 1200, path


def test_a_button_copies_a_command(browser, crowded):
    page, troubles = visit(browser, crowded)
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("button.copy").first.click()
    page.get_by_text("Copied", exact=True).wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == page.locator("pre.command").first.text_content()
    assert troubles == []
