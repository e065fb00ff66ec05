"""Turn the CSV files of a monitored run into TensorBoard's event files, with a folder for each rank and type."""

import argparse
import shlex

from msprobe_core.io.cells import printable
from msprobe_core.monitor.output.convert import csv2tensorboard_by_step


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("monitor_path", metavar="DIR", help="the monitor's output folder")
    parser.add_argument("-o", "--output_dirpath", metavar="OUT", help="where to write; by default a new folder in DIR")
    parser.add_argument("--time_start", metavar="TIME", help="only folders from this time on, such as Dec03_21-34-40")
    parser.add_argument("--time_end", metavar="TIME", help="only folders up to this time")
    parser.add_argument("--data_type_list", metavar="TYPE", nargs="+", help="only these types, such as grad_reduced")
    parser.add_argument("--process_num", metavar="N", type=int, default=1, help="how many processes to use")


def run(args: argparse.Namespace) -> int:
    output = csv2tensorboard_by_step(**vars(args))
    print("To see the curves, run: tensorboard --logdir", printable(shlex.quote(str(output))))
    return 0
