"""Compare a target run with a golden one, and name the call to blame."""

import argparse
from pathlib import Path

from msprobe_core.comparison import compare
from msprobe_core.report.terminal import print_verdict


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-tp", "--target_path", type=Path, required=True)
    parser.add_argument("-gp", "--golden_path", type=Path, required=True)
    parser.add_argument("-o", "--output_path", type=Path, default=Path("output"))
    parser.add_argument("--check", action="store_true")


def run(args: argparse.Namespace) -> int:
    result = compare(args.target_path, args.golden_path, args.output_path)
    print_verdict(result.details, args.output_path, result.code)
    return int(args.check and result.verdict not in ("identical", "close"))
