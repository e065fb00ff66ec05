"""Give a checkpoint the names and the layout of a port, by the mapping that `copy_weights(...).save()` wrote."""

import argparse
from pathlib import Path

from msprobe_core.experiment.weights.conversion import convert
from msprobe_core.io.cells import printable
from msprobe_core.io.phrases import counted, first_of
from msprobe_core.numerics.grouping import grouped

_MOST_NAMED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--mapping", type=Path, required=True, help="YAML with `new name: source's name` for each weight"
    )
    parser.add_argument("source", type=Path, help="a checkpoint's file or folder, in a format of docs/checkpoints.md")
    parser.add_argument("destination", type=Path, help="a new .safetensors file, or a new .ckpt for MindSpore")


def run(args: argparse.Namespace) -> int:
    count, left_out = convert(args.mapping, args.source, args.destination)
    print(printable(f"Wrote {counted(count, 'weight')} to {args.destination}"))
    for reason, names in grouped(sorted(left_out), left_out.__getitem__).items():
        print(printable(f"Left out {first_of(names, _MOST_NAMED)}: {reason}"))
    return 0
