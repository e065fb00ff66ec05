"""Find what differs between two runs before recording them: settings, environment, weights, data and seeds."""

import argparse
from pathlib import Path

from msprobe_core.account import is_clear
from msprobe_core.config_check import logs
from msprobe_core.config_check.comparison import compare_packs
from msprobe_core.config_check.pack import add_members, static_members
from msprobe_core.errors import MsprobeError
from msprobe_core.io.cells import printable


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("-d", "--dump", type=Path, nargs="*", metavar="FILE", help="pack the environment, and these scripts' settings")
    add("-c", "--compare", type=Path, nargs=2, metavar=("BENCH", "CMP"), help="two .zip packs, or two checkpoints")
    add("-vc", "--verl-compare", type=Path, nargs=2, metavar=("NPU", "BENCH"), help="two logs of verl")
    add("-sc", "--slime-compare", type=Path, nargs=2, metavar=("NPU", "BENCH"), help="two logs of slime")
    add("-vv", "--verl-verify", type=Path, nargs="+", metavar="FILE", help="a log of verl, after any RULES.yaml")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="OUT", help="the pack, the folder or the JSON file to write"
    )
    parser.add_argument("--check", action="store_true", help="exit with 1 if a difference can change the numbers")


def run(args: argparse.Namespace) -> int:
    output = args.output
    if args.dump is not None:
        output = output or Path("config_check_pack.zip")
        add_members(output, static_members(args.dump), is_stale=lambda name: True)
        print(printable(f"Wrote {output}. Pack the other run too, then: msprobe config_check -c BENCH.zip CMP.zip"))
        return 0
    first, second = args.compare or args.verl_compare or args.slime_compare or (Path(), Path())
    if args.compare and ".zip" not in (first.suffix.lower(), second.suffix.lower()):
        return int(_compare_checkpoints(first, second, output or Path("ckpt_similarity.json")) and args.check)
    if args.compare:
        verdict = compare_packs(first, second, output or Path("config_check_result"))
    elif args.verl_compare:
        verdict = logs.compare_logs(logs.read_verl, first, second, output or Path("verl_param_compare_result"))
    elif args.slime_compare:
        verdict = logs.compare_logs(logs.read_slime, first, second, output or Path("slime_param_compare_result"))
    elif len(args.verl_verify) > 2:
        raise MsprobeError("-vv takes a log, or a file of rules and a log.")
    else:
        *rules, log = args.verl_verify
        verdict = logs.verify_log(log, next(iter(rules), None), output or Path("verl_param_verify_result"))
    print(verdict)
    return int(args.check and not verdict.is_clear)


def _compare_checkpoints(golden_path: Path, target_path: Path, output: Path) -> bool:
    """Returns whether they differ, or may."""
    from msprobe_core.checkpoint.comparison import compare_checkpoints
    from msprobe_core.checkpoint.formats import open_checkpoint
    from msprobe_core.checkpoint.output import write_results

    if output.is_dir():
        output /= "ckpt_similarity.json"
    elif output.suffix.lower() != ".json":
        raise MsprobeError(f"For checkpoints, -o is a .json file or an existing folder, and {output} is neither.")
    golden, target = open_checkpoint(golden_path), open_checkpoint(target_path)
    comparison = compare_checkpoints(target, golden)
    print(write_results(comparison, output))
    return not is_clear(comparison.outcome)
