"""Judge one device's check results against those of a trusted device, by the standard of each op."""

import argparse
from pathlib import Path

from msprobe_core.check.criteria.standards import STANDARDS
from msprobe_core.check.device_comparison import compare_details
from msprobe_core.check.output.account import is_all_clear
from msprobe_core.check.output.summary import summarise


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-npu", "--npu_csv_path", type=Path, required=True, metavar="FILE", help="the details file of the tested device"
    )
    add("-gpu", "--gpu_csv_path", type=Path, required=True, metavar="FILE", help="the details file of the trusted one")
    add("-o", "--out_path", type=Path, default=Path(), metavar="OUT", help="the folder for the results (default: here)")
    add("--standard", type=str.lower, choices=["operator", *STANDARDS], default="operator", help="use one for all ops")
    add("--check", action="store_true", help="exit with 1 if a call fails or cannot be judged")


def run(args: argparse.Namespace) -> int:
    rows, result = compare_details(args.npu_csv_path, args.gpu_csv_path, args.out_path, args.standard)
    print(summarise(rows, {}, result, None))
    return int(args.check and not is_all_clear(rows))
