"""The page of two traces or two monitored runs: both curves, and the error by layer and step."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from msprobe_core.compare.traces.course import Course
from msprobe_core.compare.verdict import Verdict
from msprobe_core.report import long_runs as words
from msprobe_core.report.html.heat_map import BlockScan
from msprobe_core.report.html.shell import write_html

_LEAST_ERROR = 1e-8


class Curves(NamedTuple):
    paths: list[str]
    """The target's and the golden run's, for an SVG whose sides run from 0 to 1."""
    low: float
    high: float
    is_logarithmic: bool


def write_page(path: Path, verdict: Verdict, course: Course, names: tuple[str, str]) -> None:
    steps = verdict.trace
    assert steps is not None
    marked = verdict.causes[0].step if verdict.causes else steps.clean_until + 1
    positive = course.errors[(course.errors > 0) & np.isfinite(course.errors)]
    low = max(float(positive.min(initial=1.0)), _LEAST_ERROR)
    high = max(float(positive.max(initial=0.0)), 100 * low)
    write_html(
        path,
        "long_runs.html.jinja",
        verdict=verdict,
        names=names,
        course=course,
        headline=words.headline(verdict, steps),
        summary=[("Compared", words.extent(verdict, steps)), *words.next_steps(verdict, steps)],
        marked=marked if marked <= course.last else None,
        mark_at=_across(course, marked),
        curves=_curves(course),
        heat=_heat(course, low, high) if course.errors.size else None,
    )


def _across(course: Course, step: float) -> float:
    return (step - course.first + 0.5) / (course.last - course.first + 1)


def _curves(course: Course) -> Curves | None:
    points = np.array(list(course.points.values())).reshape(-1, 3)
    finite = points[:, 1:][np.isfinite(points[:, 1:])]
    if not finite.size:
        return None
    low, high = float(finite.min()), float(finite.max())
    is_logarithmic = low > 0 and high > 50 * low
    scale = math.log if is_logarithmic else float
    paths = []
    for values in points[:, 1:].T:
        path, command = "", "M"
        for step, value in zip(points[:, 0], values):
            if math.isfinite(value):
                height = (scale(value) - scale(low)) / (scale(high) - scale(low)) if high > low else 0.5
                path += f"{command}{_across(course, step):.4f} {1 - height:.4f}h0"
            command = "L" if math.isfinite(value) else "M"
        paths.append(path)
    return Curves(paths, low, high, is_logarithmic)


def _heat(course: Course, low: float, high: float) -> dict[str, Any]:
    """For long_runs.js. An error that is not finite becomes null."""
    blocks = BlockScan(course.errors.shape).add(course.errors).blocks()
    steps = {"first": course.first, "last": course.last, "stride": course.stride}
    errors = course.errors.ravel()[blocks.at].tolist()
    return {"blocks": blocks, "errors": errors, "names": course.names, "low": low, "high": high, **steps}
