"""What report.html costs: its size, the time to write it, and the time to open and scroll it in Chromium.

python benchmarks/report.py
"""

import argparse
import gc
import shutil
import statistics
import tempfile
import time
from pathlib import Path

from playwright.sync_api import sync_playwright

from msprobe_core.compare.combine.diagnosis import Diagnosis
from msprobe_core.compare.combine.findings import condense
from msprobe_core.compare.combine.judgement import judge
from msprobe_core.compare.combine.outcomes import derive_outcomes
from msprobe_core.dump.locations import find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.plugins import Plugins
from msprobe_core.report.beyond_rounding import ObservedColumns
from msprobe_core.report.html.comparison import excerpt, write_page

SIZES = {"1": (14, 1), "20": (270, 1), "100": (270, 5)}  # layers, and batches in the step
FRAMES = 40
SCROLL = """async (frames) => {
    const tree = document.getElementById("tree");
    tree.scrollTop = 0;
    for (let frame = 0; frame < frames; frame++) {
        tree.scrollTop += 260;  // ten rows
        await new Promise(requestAnimationFrame);
    }
}"""


def record(folder, layers, batches):
    """A step of the small decoder, and the same with one wrong epsilon."""
    from decoder import build

    from msprobe.pytorch import PrecisionDebugger

    for side in ("golden", "target"):
        model, batch = build("small", layers=layers)
        if side == "target":
            model.blocks[layers // 2].norm2.eps = 0.1
        with PrecisionDebugger(dump_path=folder / side, level="mix", model=model):
            for shift in range(batches):
                model(batch.roll(shift)).backward()


def write(folder):
    """The number of records, and the CPU seconds to read and diagnose them and then to write their page."""
    gc.disable()
    began = time.process_time()
    diagnosis = Diagnosis(*(read_dump(find_dumps(folder / side)[0].path) for side in ("target", "golden")), Plugins())
    findings = condense(diagnosis, 0, 0)
    verdict = judge([findings], [], False)
    derive_outcomes(verdict)
    diagnosed = time.process_time()
    part = excerpt(ObservedColumns(diagnosis), 0, 0)
    excerpted = time.process_time()
    write_page(folder / "report.html", verdict, {(0, 0): part}, findings.layers)
    gc.enable()
    return verdict.coverage.paired, diagnosed - began, excerpted - diagnosed, time.process_time() - excerpted


def browse(browser, path):
    """Wall time, and CPU time of all Chromium's processes, to open it; then its main thread's to search and scroll."""
    page = browser.new_page(viewport={"width": 1280, "height": 900})
    system, session = browser.new_browser_cdp_session(), page.context.new_cdp_session(page)
    session.send("Performance.enable", {"timeDomain": "threadTicks"})

    def processes():
        return {one["id"]: one["cpuTime"] for one in system.send("SystemInfo.getProcessInfo")["processInfo"]}

    def busy():
        metrics = session.send("Performance.getMetrics")["metrics"]
        return next(metric["value"] for metric in metrics if metric["name"] == "TaskDuration")

    time.sleep(3)  # the new window is still starting, at a cost that is not the page's
    before, began = processes(), time.perf_counter()
    page.goto(path.resolve().as_uri())
    page.wait_for_selector("#explorer[aria-busy=false]", timeout=120_000)
    wall = time.perf_counter() - began
    cpu, opened = sum(spent - before.get(process, 0) for process, spent in processes().items()), busy()
    page.fill("#search", "forward")  # every call matches, so the whole tree unfolds
    searched = busy()
    page.evaluate(SCROLL, FRAMES)
    frame = (busy() - searched) / FRAMES
    page.close()
    return wall, cpu, searched - opened, frame


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SIZES, default=list(SIZES), help="thousands of records")
    parser.add_argument("--folder", type=Path, help="keep the dumps here and reuse them (default: a temporary one)")
    args = parser.parse_args()
    print("| Records | Page | Diagnosis | Excerpt | Writing | Opening, wall | Opening, CPU | Search | Frame |")
    print("|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        for name in args.only:
            folder = (args.folder or Path(scratch)) / name
            if not folder.exists():
                record(folder, *SIZES[name])
            records, *seconds = write(folder)
            rounds = [browse(browser, folder / "report.html") for _ in range(3)]
            *browsing, frame = map(statistics.median, zip(*rounds))
            size = (folder / "report.html").stat().st_size / 1e6
            cells = [f"{records:,}", f"{size:.2f} MB", *(f"{one:.2f} s" for one in seconds + browsing)]
            print("|", " | ".join(cells), f"| {frame * 1e3:.0f} ms |", flush=True)


if __name__ == "__main__":
    main()
