"""Record a script without changing it. A step ends with the optimizer's step, or without one at the model's next call.

Under a launcher: torchrun --nproc-per-node 2 -m msprobe run train.py
"""

import argparse
import multiprocessing.util
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from types import TracebackType

from msprobe_core.dump.staleness import is_marked, mark_unrecorded
from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.io.settings import choose
from msprobe_core.plugins import Plugins
from msprobe_core.record.automatic.program import AutomaticRun
from msprobe_core.record.automatic.provisional import keep
from msprobe_core.record.automatic.script import run_script
from msprobe_core.record.automatic.settings import RunSettings
from msprobe_core.record.backend import environment_rank
from msprobe_core.record.config import load_config
from msprobe_core.record.isolation.golden import GoldenSteps


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-c", "--config", help="a config.json or YAML file; the options below override it")
    parser.add_argument("-o", "--dump-path", "--dump_path", help="where to write (default: ./dump_path)")
    parser.add_argument(
        "--task", help="statistics (default), tensor, structure, overflow_check, or trace for a long run"
    )
    parser.add_argument("--level", help="L0 for modules, L1 for APIs, or mix (the default without a config)")
    parser.add_argument("--step", type=_numbers, help="the steps to record, such as 0,2-5 (default: all)")
    parser.add_argument("--rank", type=_numbers, help="the ranks to record, such as 0,2-5 (default: all)")
    parser.add_argument(
        "--isolate", metavar="GOLDEN", help="give each module the inputs and gradients of this dump (--task tensor)"
    )
    parser.add_argument("--seed", type=_seed, help="seed Python, NumPy and the framework before the script starts")
    parser.add_argument("--no-dropout", action="store_true", help="make every dropout keep all its input")
    parser.add_argument("--stop-file", type=Path, help=argparse.SUPPRESS)  # for `msprobe diagnose`
    parser.add_argument("-f", "--framework", help="the framework to record (default: the first to run a model)")
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT is a module's name, as with python -m")
    parser.add_argument("script", metavar="SCRIPT", help="the Python program")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, metavar="...", help="its arguments")


def run(args: argparse.Namespace) -> int:
    plugins = Plugins()
    frameworks = list(plugins.backends())
    if not frameworks:
        raise MsprobeError("No backend is installed. Install msprobe-torch or msprobe-mindspore to record.")
    if args.framework:
        frameworks = [choose(args.framework, frameworks, "--framework")]
    level = args.level or (None if args.config else "mix")
    options = {"task": args.task, "dump_path": args.dump_path, "level": level, "step": args.step, "rank": args.rank}
    options["isolate"] = args.isolate
    # Read now, so that a mistake is reported before the script starts, and its paths are not moved by a `chdir`.
    tasks = {name: collector.Options for name, collector in plugins.collectors().items()}
    config = load_config(args.config, options, tasks)
    options["dump_path"] = dump_path = config.dump_path
    options["isolate"] = config.isolate
    if source := (Path(config.load.path).expanduser() if config.load else config.isolate):
        GoldenSteps(source)
    options["config_path"] = args.config and Path(args.config).absolute()
    script = Path(args.script)
    if not args.module and not script.exists():
        near = [path.name for path in script.parent.glob("*.py")]
        raise MsprobeError(f"{script} does not exist.{did_you_mean(script.name, near) or ' Give a Python script.'}")

    if environment_rank() in config.ranks and not config.only_loads:
        mark_unrecorded(dump_path, time.time())
    pid, scratch = os.getpid(), Path(tempfile.mkdtemp(prefix="msprobe-run-"))
    settings = RunSettings(
        frameworks, options, config, scratch, args.seed, dropout=not args.no_dropout, stop_file=args.stop_file
    )
    try:
        with AutomaticRun(settings, plugins):
            run_script(args.script, args.arguments, args.module)
    except MsprobeError:
        raise
    except Exception as error:  # the script's own failure, reported as Python would report it
        error.with_traceback(_from_script(error.__traceback__))
        sys.excepthook(type(error), error, error.__traceback__)
        return 1
    finally:
        if multiprocessing.active_children():  # Python waits for them as it exits, and runs this after that
            multiprocessing.util.Finalize(None, _conclude, (settings,), exitpriority=-100)
        elif os.getpid() == pid:
            _conclude(settings)
    return 0


def _conclude(settings: RunSettings) -> None:
    config, scratch = settings.config, settings.scratch
    try:
        has_model = settings.model_mark.exists()
        has_run = has_model or any(keep(list(scratch.glob(who)), config) for who in ("child*", "main*"))
    except OSError as error:
        print(f"msprobe: cannot write to {config.dump_path} ({error}).", file=sys.stderr)
        return
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if not has_run:
        print(
            f"msprobe: nothing was recorded: no {' or '.join(settings.frameworks)} model ran in the script, or in a"
            " Python process that it started without a shell. A program without weights is one step, 0,"
            " for the tasks statistics, tensor and structure, and needs level L1 or mix if it has no modules.",
            file=sys.stderr,
        )
    elif config.dump_path.exists() and not config.only_loads and not is_marked(config.dump_path):
        note = "" if has_model else ". No model with weights ran, so it holds all of the program's calls as one step."
        print(f"msprobe: the dump is in {config.dump_path}{note}", file=sys.stderr)


def _seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 to 2**32 - 1")
    return int(text)


def _numbers(text: str) -> list[str]:
    return text.strip("[]").split(",")


def _from_script(traceback: TracebackType | None) -> TracebackType | None:
    while traceback is not None and traceback.tb_frame.f_globals.get("__name__") in (
        __name__,
        run_script.__module__,
        "runpy",
    ):
        traceback = traceback.tb_next
    return traceback
