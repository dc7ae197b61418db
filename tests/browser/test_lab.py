from helpers import studies
from helpers.lab import notebook_in_lab, run_all
from playwright.sync_api import expect


def test_explore_opens_a_published_run_and_its_controls_move_the_verdict(browser, tmp_path):
    assert studies.quantstudy("init", tmp_path).returncode == 0
    with notebook_in_lab(browser, tmp_path, "explore") as page:
        run_all(page)
        expect(page.locator(".jp-RenderedImage img").last).to_be_visible(timeout=180_000)
        verdict = page.locator(".widget-html-content")
        expect(verdict).to_contain_text("recovery of at least 99%")
        page.get_by_label("Least recovery").fill("50")
        page.keyboard.press("Enter")
        expect(verdict).to_contain_text("recovery of at least 50%", timeout=60_000)
        assert page.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0
