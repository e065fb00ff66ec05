"""Compare two runs of `grad_probe` by the share of gradient elements whose signs agree."""

import logging
import re
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from msprobe_core.errors import MsprobeError
from msprobe_core.io import PathLike
from msprobe_core.io.atomic import replacing, write_file
from msprobe_core.io.cells import from_text, printable, text_cell
from msprobe_core.io.tables import format_rows, parse_table
from msprobe_core.io.text import read_text
from msprobe_core.monitor.output.appending import file_stem
from msprobe_core.numerics.dtypes import Array

log = logging.getLogger("msprobe")

Similarities = dict[str, dict[int, float]]
"""By parameter and step. `summary` weighs the parameters by their elements."""


class GradComparator:
    """Writes `similarities.csv` and a picture for each parameter. It needs `grad_level` L1 or L2."""

    @staticmethod
    def compare_distributed(path1: PathLike, path2: PathLike, output_dir: PathLike) -> dict[int, Similarities]:
        """Compare the ranks that two `dump_path`s have in common."""
        return {
            rank: GradComparator.compare(*(Path(path, f"rank{rank}") for path in (path1, path2, output_dir)))
            for rank in _in_both(Path(path1), Path(path2), "rank", "Give the `dump_path` of two runs of grad_probe.")
        }

    @staticmethod
    def compare(path1: PathLike, path2: PathLike, output_dir: PathLike) -> Similarities:
        """Compare the steps that two rank folders have in common."""
        first, second, output = Path(path1), Path(path2), Path(output_dir)
        steps = _in_both(first, second, "step", "Give two rank folders of grad_probe, at `grad_level` L1 or L2.")
        found: Similarities = {}
        summary, unpaired = {}, set()
        for step in steps:
            ours, theirs = _sign_files(first, step), _sign_files(second, step)
            unpaired |= ours.keys() ^ theirs.keys()
            counts = {name: _count_equal(path, theirs[name]) for name, path in ours.items() if name in theirs}
            for name, (equal, size) in counts.items():
                found.setdefault(name, {})[step] = equal / size
            if counts:
                summary[step] = sum(equal for equal, _ in counts.values()) / sum(size for _, size in counts.values())
        if not found:
            raise MsprobeError(f"{first} and {second} have no parameter name in common. Check that the models match.")
        if unpaired:
            log.warning("msprobe: %d parameters, such as %r, are in one run only.", len(unpaired), min(unpaired))
        found["summary"] = summary
        _write(found, steps, output)
        return found


def _in_both(first: Path, second: Path, prefix: str, advice: str) -> list[int]:
    ours, theirs = (
        {int(match[1]) for path in folder.glob("*") if (match := re.fullmatch(rf"{prefix}(\d+)", path.name))}
        for folder in (first, second)
    )
    if not ours & theirs:
        raise MsprobeError(f"{first} and {second} have no {prefix} folder in common. {advice}")
    if unpaired := sorted(ours ^ theirs):
        log.warning(
            "msprobe: %s %s is in only one of %s and %s, and is not compared.",
            prefix,
            ", ".join(map(str, unpaired)),
            first,
            second,
        )
    return sorted(ours & theirs)


def _sign_files(folder: Path, step: int) -> dict[str, Path]:
    """By parameter, in the order of the step's summary."""
    files = {unquote(path.stem): path for path in sorted(folder.glob(f"step{step}/*.npy"))}
    table = folder / f"grad_summary_{step}.csv"
    rows = parse_table(read_text(table), "param_name", table)[1:] if table.exists() else []
    names = [from_text(row[0]) for row in rows]
    return {name: files[name] for name in names if name in files} | files


def _count_equal(first: Path, second: Path) -> tuple[int, int]:
    a, b = _load(first), _load(second)
    if a.squeeze().shape != b.squeeze().shape or not a.size:
        raise MsprobeError(f"{first} has shape {a.shape} and {second} has {b.shape}. Compare runs of the same model.")
    return int(np.count_nonzero(a.squeeze() == b.squeeze())), a.size


def _load(path: Path) -> Array:
    try:
        return np.load(path, allow_pickle=False)
    except (ValueError, EOFError):
        raise MsprobeError(f"{path} is not a whole array of signs. Remove it, or record the run again.") from None


def _write(found: Similarities, steps: list[int], output: Path) -> None:
    pictures = output / "similarities_picture"
    pictures.mkdir(parents=True, exist_ok=True)
    rows = [[text_cell(name), *(shares.get(step, "") for step in steps)] for name, shares in found.items()]
    write_file(output / "similarities.csv", format_rows([["step", *steps], *rows]))
    for name, shares in found.items():
        with replacing(pictures / f"{file_stem(name)}_similarities.png") as path:
            _draw(name, shares, path)


def _draw(name: str, shares: dict[int, float], path: Path) -> None:
    from PIL import Image, ImageDraw

    left, top, right, bottom = 56, 40, 616, 320
    first, last = min(shares), max(shares)
    image = Image.new("RGB", (right + 24, bottom + 40), "white")
    pen = ImageDraw.Draw(image)
    pen.text((left, 12), f"{printable(name)}: share of equal signs", "black", font_size=14)
    for share in (0, 0.25, 0.5, 0.75, 1):
        y = bottom - share * (bottom - top)
        pen.line([(left, y), (right, y)], "gainsboro")
        pen.text((left - 8, y), f"{share:.2f}", "dimgray", anchor="rm", font_size=12)
    pen.text((left, bottom + 12), f"step {first}", "dimgray", font_size=12)
    pen.text((right, bottom + 12), f"step {last}", "dimgray", anchor="ra", font_size=12)
    stride = (right - left) / max(last - first, 1)
    points = [(left + (step - first) * stride, bottom - share * (bottom - top)) for step, share in shares.items()]
    pen.line(points, "royalblue", width=2)
    for x, y in points:
        pen.ellipse([x - 2, y - 2, x + 2, y + 2], "royalblue")
    image.save(path, "PNG")
