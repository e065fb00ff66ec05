"""Draw report.png, the README's picture, from the result of the demo: ./dev picture"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright

WIDTH = 1240


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("page", nargs="?", type=Path, default=Path("output/demo/result/report.html"))
    report = parser.parse_args().page.resolve()
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(
            viewport={"width": WIDTH, "height": 900}, device_scale_factor=1.25, color_scheme="light"
        )
        page.goto(report.as_uri())
        row = page.wait_for_selector("#explorer[aria-busy=false] .row[aria-selected=true]").bounding_box()
        clip = {"x": 0, "y": 0, "width": WIDTH, "height": row["y"] + 2 * row["height"]}
        page.screenshot(path=Path(__file__).with_suffix(".png"), full_page=True, clip=clip)


if __name__ == "__main__":
    main()
