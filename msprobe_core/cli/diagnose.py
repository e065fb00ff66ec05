"""Run two programs, find the step where they diverge, and name the call to blame.

Each program is run several times, and must do the same each time: it must not resume from its own checkpoints.
"""

import argparse
import sys
from pathlib import Path

from msprobe_core.io.cells import printable
from msprobe_core.report.terminal import print_verdict
from msprobe_core.workflow.long_runs.diagnose import diagnose
from msprobe_core.workflow.long_runs.programs import UserCommand


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--golden", required=True, metavar="COMMAND", help='the run that you trust, such as "python train.py"')
    add("--target", required=True, metavar="COMMAND", help="the other. Each begins with python, torchrun or msrun")
    add("-o", "--output_path", type=Path, default=Path("output"), metavar="OUT", help="default: ./output")
    add("--keep-dropout", action="store_true", help="leave dropout on, where both programs draw the same masks")


def run(args: argparse.Namespace) -> int:
    golden, target = UserCommand.parse(args.golden, "--golden"), UserCommand.parse(args.target, "--target")
    options = ["--seed", "0"] if args.keep_dropout else ["--seed", "0", "--no-dropout"]
    _say(
        f"each program will be run more than once, with {' '.join(options)}, and may be stopped early."
        f" What they print goes to {args.output_path / 'runs'}."
    )
    result = diagnose(target, golden, args.output_path, options, _say)
    print_verdict(result.details, args.output_path, result.code)
    return int(not result)


def _say(message: str) -> None:
    print(f"msprobe: {printable(message)}", file=sys.stderr, flush=True)
