"""The `msprobe` command. Each subcommand is a thin module with `configure(parser)` and `run(args)`."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

import msprobe_core
from msprobe_core.errors import MsprobeError, did_you_mean

# For --help: each job, with its commands. A command is a module of this package, imported only when it is chosen.
_JOBS = {
    "Find why two runs differ": {
        "diagnose": "run two programs, find the step where they diverge, and name the call to blame",
        "run": "record a script without changing it",
        "compare": "compare two dumps and name the call to blame, or two traces and name the step",
    },
    "Prepare a comparison": {
        "config_check": "compare two runs' settings, two checkpoints, or two verl or slime logs",
        "convert": "convert a checkpoint to the names and layout of a ported model",
        "doctor": "list the installed backends and devices, or test msprobe on an accelerator",
    },
    "Debug one run": {
        "overflow_check": "name the call that made the first NaN or Inf",
        "monitor": "list the first anomalies of a monitored run, or show where two runs diverge",
    },
    "Check single operators": {
        "acc_check": "check each call of a dump against a high-precision reference",
        "api_precision_compare": "check one device's results of acc_check against another's",
        "run_overflow_check": "replay the calls of a dump that gave NaN or Inf",
        "op_generate": "write a script that tests one call of a dump",
    },
    "View and export": {
        "graph_visualize": "write the HTML report for one dump or two",
        "merge_result": "put the comparison tables of several ranks side by side",
        "data2db": "put the statistics of a dump or a monitor into SQLite",
        "csv2tensorboard": "turn a monitor's CSV files into TensorBoard events",
    },
}
_COMMANDS = {name: summary for commands in _JOBS.values() for name, summary in commands.items()}
# The names that earlier releases of mindstudio-probe gave to commands.
_OLDER_NAMES = {
    "multi_acc_check": "acc_check",
    "run_ut": "acc_check",
    "multi_run_ut": "acc_check",
    "graph": "graph_visualize",
    "nan_analyze": "overflow_check",
    "csv2tensorboard_by_step": "csv2tensorboard",
}
_ABSENT = ("parse", "offline_dump", "install_deps", "code_mapping")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        unknown = message.partition("unrecognized arguments: ")[2].split()
        hint = did_you_mean(unknown[0], self._option_string_actions) if unknown else ""
        raise MsprobeError(f"{message}.{hint} See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The exit status is 2 for bad input."""
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except MsprobeError as error:
        message = str(error)
    except BrokenPipeError:
        return 141
    except OSError as error:
        message = (
            f"{error.filename or 'A file'}: {error.strerror or error}. Check the path, its permissions and the disk."
        )
    except KeyboardInterrupt:
        print("msprobe: interrupted.", file=sys.stderr)
        return 130
    print("msprobe:", "".join(c if c.isprintable() or c == "\n" else "?" for c in message), file=sys.stderr)
    return 2


def _dispatch(argv: list[str]) -> int:
    listing = "\n\n".join(
        "\n".join([f"{job}:", *(f"  {name:<23}{summary}" for name, summary in commands.items())])
        for job, commands in _JOBS.items()
    )
    parser = _Parser(
        prog="msprobe",
        usage="msprobe COMMAND [options]",
        description=f"Find the call to blame when two runs of a model disagree.\n\n{listing}",
        epilog="Run `msprobe COMMAND --help` for a command's options. In Python, start with msprobe.compare_models.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-V", "--version", action="version", version=f"msprobe {msprobe_core.__version__}")
    parser.add_argument("-f", "--framework", help="accepted for older scripts; the dumps name their framework")
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    words = parser.parse_args(argv).command
    if not words:
        parser.print_help()
        return 2
    name = _OLDER_NAMES.get(words[0], words[0])
    if name in _ABSENT:
        raise MsprobeError(f"`{name}` is a command of mindstudio-probe that msprobe lacks. See docs/migrating.md.")
    if name not in _COMMANDS:
        raise MsprobeError(f"There is no command {name!r}.{did_you_mean(name, _COMMANDS)} See `msprobe --help`.")
    command = import_module(f"{__name__}.{name}")
    options = _Parser(prog=f"msprobe {words[0]}", description=command.__doc__ or _COMMANDS[name])
    command.configure(options)
    return int(command.run(options.parse_args(words[1:])))
