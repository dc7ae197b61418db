import nbformat
from helpers import studies
from helpers.lab import notebook_in_lab, run_all
from playwright.sync_api import expect
from quantstudy.paths import REPORTS


def test_explore_opens_a_published_run_and_its_controls_move_the_verdict(browser, tmp_path):
    assert studies.quantstudy("init", tmp_path).returncode == 0
    with notebook_in_lab(browser, tmp_path, "explore") as page:
        run_all(page)
        verdict = page.locator(".widget-html-content")
        expect(verdict).to_contain_text("at least 99% of each", timeout=180_000)
        expect(page.locator(".jp-Notebook")).to_contain_text("The worst requests of int4wo", timeout=60_000)
        expect(page.locator(".jp-RenderedImage img")).to_have_count(3, timeout=60_000)
        assert verdict.locator(".verdict").evaluate("cards => getComputedStyle(cards).display") == "grid"
        assert verdict.evaluate("shown => shown.scrollWidth <= shown.clientWidth + 1")
        page.get_by_label("Least recovery").fill("50")
        page.keyboard.press("Enter")
        expect(verdict).to_contain_text("at least 50% of each", timeout=60_000)
        page.get_by_label("Most TPOT").fill("1")
        page.keyboard.press("Enter")
        expect(verdict).to_contain_text("No variant qualifies", timeout=60_000)
        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0


def test_a_plot_that_is_added_to_a_published_run_reaches_a_page_of_its_own(browser, tmp_path):
    assert studies.quantstudy("init", tmp_path).returncode == 0
    mine = (tmp_path / "notebooks/report.ipynb").rename(tmp_path / "notebooks/mine.ipynb")
    notebook = nbformat.read(mine, 4)
    notebook.cells = [*notebook.cells[:3], nbformat.v4.new_code_cell("pass"), notebook.cells[-1]]  # for speed
    notebook.cells[1].source = notebook.cells[1].source.replace("runs/quick", "main-360m")
    nbformat.write(notebook, mine)
    published = (REPORTS / "main-360m/report.html").read_bytes()
    with notebook_in_lab(browser, tmp_path, "mine") as page:
        page.locator(".jp-Cell .cm-content").nth(3).fill(
            "%matplotlib inline\nresults.samples.e2el_ms.hist(figsize=(3, 2));"
        )
        page.keyboard.press("Control+s")
        expect(page.locator(".jp-mod-dirty")).to_have_count(0)
        run_all(page)
        expect(page.locator(".jp-Notebook")).to_contain_text("main-360m-copy/report.html", timeout=180_000)
        expect(page.locator(".jp-Notebook")).to_contain_text("mine.ipynb as it was saved at")
    assert (REPORTS / "main-360m/report.html").read_bytes() == published
    page = browser.new_page()
    page.goto((tmp_path / "runs/main-360m-copy/report.html").as_uri())
    assert page.evaluate(
        "[...document.images].map(image => image.width == image.naturalWidth && image.width < 400)"
    ) == [True]
