"""Judge each API call of a dump, or of a running job, against a high-precision reference on the CPU."""

import argparse
import re
import sys
from pathlib import Path

from msprobe_core.account import Doubt
from msprobe_core.check.calls.cases import RecordedCall
from msprobe_core.check.criteria.standards import STANDARDS
from msprobe_core.check.offline import check_cases, checkable_cases, scripts_folder
from msprobe_core.check.output.account import is_all_clear
from msprobe_core.check.output.result_files import RESULT_STEM, ResultFiles, new_result_path, tie_to_dump
from msprobe_core.check.output.summary import summarise
from msprobe_core.check.plan import CheckPlan, is_listed, usual_workers
from msprobe_core.check.settings import CheckSettings, read_settings
from msprobe_core.check.workers.pool import WorkerPool
from msprobe_core.dump.locations import Location, find_dumps
from msprobe_core.dump.reader import read_dump
from msprobe_core.dump.records import Dump
from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.io.cells import printable
from msprobe_core.report.progress import progress_bar

_DEVICE = re.compile(r"\d+|[a-z]+(:\d+)?")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-api_info", "--api_info_file", type=Path, metavar="DUMP", help="a dump.json, or a folder of dumps")
    add("-o", "--out_path", type=Path, default=Path(), metavar="OUT", help="the folder for the results (default: here)")
    add("-config", "--config_path", type=Path, metavar="FILE", help="white and black lists, or an online check")
    add("--replay", action="store_true", help="run each call again, even where its results were saved")
    add("--check", action="store_true", help="exit with 1 if a call fails or cannot be judged")
    standards = ["rounding", "operator", *STANDARDS]
    add("--standard", type=str.lower, choices=standards, default="rounding", help="`operator` lets each op choose")
    add("-csv_path", "--result_csv_path", type=Path, metavar="FILE", help="resume the check with this result file")
    add("--resume", action="store_true", help="resume the latest check in OUT")
    add("-f", "--filter_api", action="store_true", help="of calls that differ only in their values, check the first")
    add("-n", "--num_splits", type=int, metavar="N", help="worker processes (default: one a core, at most 8)")
    add("-save_error_data", action="store_true", help="accepted for older scripts; failures always keep their tensors")
    add_replay_options(parser)


def add_replay_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-d", "--device", nargs="+", default=["auto"], help="where to replay: cpu, cuda, npu:1, or a number")
    add("--import", dest="imports", action="append", default=[], metavar="MODULE", help="import it before replaying")
    add(
        "--timeout", type=float, default=300, metavar="SECONDS", help="give up on a call after this long (default: 300)"
    )
    add("-j", "--jit_compile", action="store_true", help="replay with torch_npu's just-in-time compiler")


def replay_plan(args: argparse.Namespace) -> CheckPlan:
    devices = [device.lower() for device in args.device]
    if wrong := [device for device in devices if not _DEVICE.fullmatch(device)]:
        raise MsprobeError(f"-d cannot be {wrong[0]!r}. Give cpu, cuda, npu, a name like npu:1, or a device's number.")
    if wrong := [module for module in args.imports if not all(map(str.isidentifier, module.split(".")))]:
        raise MsprobeError(f"--import cannot be {wrong[0]!r}. Give a module's name, such as my_project.kernels.")
    if not 0 < args.timeout < 1e6:
        raise MsprobeError("--timeout must be a positive number of seconds, below a million.")
    return CheckPlan(devices=devices, timeout=args.timeout, imports=args.imports, jit=args.jit_compile)


def run(args: argparse.Namespace) -> int:
    settings, plan = read_settings(args.config_path), replay_plan(args)
    if args.num_splits is not None and not 1 <= args.num_splits <= 64:
        raise MsprobeError("-n must be from 1 to 64.")
    plan.workers = args.num_splits or max(usual_workers(), len(plan.devices))
    plan.replay, plan.standard = args.replay or plan.devices != ["auto"], args.standard
    plan.white_list, plan.black_list = settings.white_list, settings.black_list
    if settings.is_online:
        from msprobe_core.check.online.checker import serve

        clear = serve(settings, plan, args.out_path)
    elif args.api_info_file is None:
        raise MsprobeError("Give a dump with -api_info, or a file that sets `is_online` with -config.")
    else:
        clear = _check_dumps(args, settings, plan)
    return int(args.check and not clear)


def _check_dumps(args: argparse.Namespace, settings: CheckSettings, plan: CheckPlan) -> bool:
    locations, clear = find_dumps(args.api_info_file), True
    if args.result_csv_path and len(locations) > 1:
        raise MsprobeError("-csv_path resumes the check of one dump. For a folder of dumps, use --resume.")
    with WorkerPool(plan) as pool:
        for location in locations:
            place = Path(f"step{location.step}", f"rank{location.rank}") if len(locations) > 1 else Path()
            if len(locations) > 1:
                print(f"\nStep {location.step}, rank {location.rank}")
            clear &= _check_dump(location, place, args, settings, pool)
    return clear


def _check_dump(
    location: Location, place: Path, args: argparse.Namespace, settings: CheckSettings, pool: WorkerPool
) -> bool:
    dump = read_dump(location.path)
    cases = checkable_cases(dump)
    for warning in _unmatched(settings, cases):
        print("msprobe:", printable(warning), file=sys.stderr)
    result = _result_path(args, args.out_path / place)
    tie_to_dump(result, location.path)
    files = ResultFiles(result, dump.framework)
    scripts = scripts_folder(files.path, Path(settings.error_data_path, place) if settings.error_data_path else None)
    try:
        with progress_bar("Checking calls", len(cases), len(files.rows)) as advance:
            check_cases(cases, pool, files, scripts, not args.filter_api, advance)
    except KeyboardInterrupt:
        print(f"\nmsprobe: {len(files.rows)} of {len(cases)} calls are done. Add --resume to go on.", file=sys.stderr)
        raise
    if pool.replayed_on:
        recorded = f" (recorded on {device})" if (device := dump.environment.get("device")) else ""
        print(printable(f"Replayed on {', '.join(pool.replayed_on)}{recorded}."))
    doubts = [Doubt("incomplete", f"the dump is incomplete: {why}") for why in dump.problems]
    if pool.plan.devices == ["auto"]:
        doubts += _other_device(dump, pool.replayed_on)
    print(summarise(files.rows, {case.name: case.source for case in cases}, files.path, scripts, doubts))
    return is_all_clear(files.rows, doubts)


def _other_device(dump: Dump, replayed_on: list[str]) -> list[Doubt]:
    """A replay on the CPU says nothing of the kernels of an accelerator that this machine lacks."""
    recorded = str(dump.environment.get("device") or "cpu")
    if replayed_on != ["cpu"] or recorded.lower().startswith("cpu"):
        return []
    message = f"the calls were replayed on the CPU, so the kernels of {recorded} were not tested"
    return [Doubt("other_device", message, "check on that device, or record with the task `tensor`")]


def _result_path(args: argparse.Namespace, folder: Path) -> Path:
    if args.result_csv_path is not None:
        if not args.result_csv_path.is_file():
            raise MsprobeError(f"{args.result_csv_path} does not exist. Give the result file of the check to resume.")
        return args.result_csv_path
    earlier = sorted(folder.glob(f"{RESULT_STEM}{'[0-9]' * 14}.csv")) if args.resume else []
    return earlier[-1] if earlier else new_result_path(folder)


def _unmatched(settings: CheckSettings, cases: list[RecordedCall]) -> list[str]:
    return [
        f"`{key}` entry {word!r} matches no call.{did_you_mean(word, {case.op for case in cases})}"
        for key, words in (("white_list", settings.white_list), ("black_list", settings.black_list))
        for word in words
        if not any(is_listed(case, [word]) for case in cases)
    ]
