"""Write a script that runs one call of a dump on any device, and judges it against a high-precision reference."""

import argparse
from pathlib import Path

from msprobe_core.check.op_generate import GenerationSettings, generate_script
from msprobe_core.io.cells import printable
from msprobe_core.io.documents import read_document
from msprobe_core.io.settings import parse_settings


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "-i", "--config_input", type=Path, required=True, metavar="FILE", help="see docs/operator-check.md for its keys"
    )
    add("-o", "--api_output_path", type=Path, default=Path(), metavar="OUT", help="the folder (default: here)")


def run(args: argparse.Namespace) -> int:
    settings = parse_settings(read_document(args.config_input), GenerationSettings, str(args.config_input))
    script = generate_script(settings, args.api_output_path)
    print(printable(f"Wrote {script}. Run it with a device as its argument, such as cpu or npu:0."))
    return 0
