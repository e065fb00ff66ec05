"""What a reader sees on the page."""

import re


def selected(page):
    return page.inner_text("#details h2")


def rows(page, selector=".row"):
    """The words of each row in view, without its fold."""
    return [" ".join(text.strip("▸▾").split()) for text in page.locator(selector).all_inner_texts()]


def words(page, selector):
    return " ".join(page.inner_text(selector).split())


def section(page, heading):
    return page.locator(f"#details h3:text-is('{heading}') + *")


def figures(text):
    return [float(found.replace("−", "-")) for found in re.findall(r"−?\d[\d.]*(?:e−?\d+)?", text)]


def is_in_view(page, selector):
    box = page.locator(selector).first.bounding_box()
    return 0 <= box["y"] <= page.viewport_size["height"] - box["height"]
