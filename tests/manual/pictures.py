"""`python -m tests.manual.pictures` takes the manual's pictures of the explorer, on the demo's store."""

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import sync_playwright

from tests.dashboard.conftest import QUIET, explorer
from tests.support import ROOT, cli_json

IMAGES = ROOT / "docs" / "images"


def take(page, trace):
    page.goto("/")
    page.locator("#findings").screenshot(path=IMAGES / "finding.png")
    page.set_viewport_size({"width": 1480, "height": 818})
    page.goto("/runs/demo")
    page.locator("section.card:has(.graph)").screenshot(path=IMAGES / "run-graph.png")
    page.goto(f"/traces/{trace}")
    page.wait_for_selector(".flow svg")
    page.screenshot(path=IMAGES / "trace.png")


def main():
    chromium = shutil.which("chromium") or sys.exit("chromium is not on PATH")
    with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
        db = Path(folder, "traces.duckdb")
        tour = cli_json("demo", "--db", db, cwd=folder)
        with (
            explorer(db) as server,
            playwright.chromium.launch(executable_path=chromium, args=QUIET.split()) as browser,
        ):
            size = {"width": 1100, "height": 900}
            page = browser.new_page(base_url=str(server.base_url), viewport=size, color_scheme="light")
            take(page, tour["example"]["trace"])


if __name__ == "__main__":
    main()
