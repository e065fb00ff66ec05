"""Write report.html: for one dump its structure, magnitudes and first NaN or Inf; for two, their comparison."""

import argparse
from pathlib import Path

from msprobe_core.dump.locations import find_dumps
from msprobe_core.errors import MsprobeError
from msprobe_core.io.cells import printable
from msprobe_core.io.documents import read_document
from msprobe_core.plugins import Plugins
from msprobe_core.record.config import Selection
from msprobe_core.report.causes import where
from msprobe_core.report.html.single_run import Survey
from msprobe_core.report.terminal import print_verdict
from msprobe_core.workflow import compare
from msprobe_core.workflow.result_folder import page_of_one_run

# mindstudio-probe's switches for what is always done here, and for its logs.
_SWITCHES = (
    ("-oc", "--overflow_check"),
    ("-fm", "--fuzzy_match"),
    ("-tensor_log", "--is_print_compare_log"),
    ("-progress_log", "--is_print_progress_log"),
)
_MERGING = ("--rank_size", "--tp", "--pp", "--vpp", "--order")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-tp", "--target_path", type=Path, help="a dump, or a step folder, rank folder or dump.json inside it")
    add("-gp", "--golden_path", type=Path, help="the dump to compare it with")
    add("-i", "--input_path", type=Path, help="instead of both: a JSON file with npu_path, and perhaps bench_path")
    add("-o", "--output_path", type=Path, default=Path("output"), help="default: ./output")
    add("-lm", "--layer_mapping", nargs="?", type=Path, help="a YAML file that says which layers are partners")
    add("--step", nargs="+", action="extend", default=[], help="only these steps, such as 0 2-5")
    add("--rank", nargs="+", action="extend", default=[], help="only these ranks")
    older = parser.add_argument_group("accepted for mindstudio-probe's scripts, and without effect")
    for flags in _SWITCHES:
        older.add_argument(*flags, action="store_true")
    older.add_argument("--file_type", choices=("db", "json"))
    older.add_argument("-f", "--framework")
    for flag in _MERGING:
        older.add_argument(flag, nargs="+", metavar="N", help="a comparison infers the layout")


def run(args: argparse.Namespace) -> int:
    if args.input_path and (args.target_path or args.golden_path):
        raise MsprobeError("Give either -i, or -tp and -gp, but not both.")
    target, golden = _paths_in(args.input_path) if args.input_path else (args.target_path, args.golden_path)
    if target is None:
        raise MsprobeError("Give the dump to show with -tp. See `msprobe graph_visualize --help`.")
    if golden is None:
        _show_one(target, args)
    else:
        options = {"steps": args.step, "ranks": args.rank, "layer_mapping": args.layer_mapping}
        result = compare(target, golden, args.output_path, **options)
        print_verdict(result.details, args.output_path, result.code)
    return 0


def _paths_in(file: Path) -> tuple[Path, Path | None]:
    content = read_document(file)
    paths = [content.get(key) for key in ("npu_path", "bench_path")] if isinstance(content, dict) else [None, None]
    if not paths[0] or not all(isinstance(path, str | None) for path in paths):
        raise MsprobeError(f'{file} must name a dump, as in {{"npu_path": "dump"}}. Or give the dump itself with -tp.')
    return Path(str(paths[0])), Path(paths[1]) if paths[1] else None


def _show_one(target: Path, args: argparse.Namespace) -> None:
    steps, ranks = Selection.parse(args.step, "--step"), Selection.parse(args.rank, "--rank")
    locations = [location for location in find_dumps(target) if location.step in steps and location.rank in ranks]
    if not locations:
        raise MsprobeError(f"{target} has none of the chosen steps and ranks. Check --step and --rank.")
    survey = Survey(locations, Plugins())
    survey.write_page(page := page_of_one_run(args.output_path))
    for cause in survey.causes[:1]:
        print(printable(f"{cause.message} in {where(cause)}"))
    if any(getattr(args, flag[2:]) for flag in _MERGING):
        print("The page has each rank by itself. Ranks are merged when there is a golden run to compare with.")
    print(printable(f"Written to {page}"))
