import re

from tests.conftest import ROOT


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere_and_every_page_is_in_the_readme():
    readmes, pages = list(ROOT.glob("README*.md")), set((ROOT / "docs").rglob("*.md"))
    for page in (*readmes, ROOT / "CHANGELOG.md", *pages):
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists() and (not anchor or anchor in anchors(target)), f"{page}: {file}#{anchor}"
    contents = "".join(readme.read_text() for readme in readmes)
    assert [page for page in pages if f"({page.relative_to(ROOT)})" not in contents] == []
