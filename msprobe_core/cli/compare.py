"""Compare a target run with a golden one, and name the call to blame."""

import argparse
import gc
import os
from pathlib import Path
from typing import Any

from msprobe_core.errors import MsprobeError
from msprobe_core.workflow import compare

_OFFLINE = "compares models converted for Ascend's offline inference"
# mindstudio-probe's options that msprobe lacks, and what they do there.
_ABSENT = {
    ("-fr", "--fusion_rule_file"): _OFFLINE,
    ("-qfr", "--quant_fusion_rule_file"): _OFFLINE,
    ("-cfr", "--close_fusion_rule_file"): _OFFLINE,
    ("-ofs", "--onnx_fusion_switch"): _OFFLINE,
    ("--input_data",): _OFFLINE,
    ("--input_shape",): _OFFLINE,
    ("--output_size",): _OFFLINE,
    ("--dym_shape_range",): _OFFLINE,
}
_ABSENT_MODES = ("offline_data", "torchair", "offline_model", "atb")


class _Absent(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option_string: str | None = None) -> None:
        raise MsprobeError(f"{option_string} is an option of mindstudio-probe that msprobe lacks. It {self.const}.")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -tp TARGET -gp GOLDEN [-o OUT] [options]"
    add = parser.add_argument
    add(
        "-tp", "--target_path", type=Path, metavar="TARGET", help="a dump, or its step folder, rank folder or dump.json"
    )
    add("-gp", "--golden_path", type=Path, metavar="GOLDEN", help="the same, of the run that is trusted")
    add("-o", "--output_path", type=Path, default=Path("output"), metavar="OUT", help="default: ./output")
    add("--check", action="store_true", help="exit with 1 unless the runs are identical or close")
    add("--noise", type=Path, metavar="RUN", help="a second golden run, whose differences from the first are no fault")
    add("--config", type=Path, metavar="FILE", help="matrices that saved tensors are multiplied by first")
    add("--reference", type=Path, metavar="RUN", help="the golden run in higher precision, which both are held against")
    add("--exact", action="store_true", help="demand equal bits")
    add(
        "--max_error",
        "--max-error",
        type=float,
        metavar="E",
        help="the relative error that is acceptable in each output and gradient, such as 1e-3",
    )
    for axis in ("step", "rank"):
        add(f"--{axis}", nargs="+", action="extend", default=[], metavar="N", help=f"only these {axis}s, as in 0,2-5")

    add = parser.add_argument_group("more files").add_argument
    add("--xlsx", action="store_true", help="each table as a workbook too, with highlighted rows")
    add("-da", "--diff_analyze", action="store_true", help="the rows and the causes as mindstudio-probe's JSON too")
    add("--write_mapping", type=Path, metavar="FILE", help="the pairing and the layout, as a data mapping to edit")

    add = parser.add_argument_group("mapping files, which override the pairing").add_argument
    add("-dm", "--data_mapping", type=Path, metavar="FILE", help="row to row")
    add("-cm", "--cell_mapping", type=Path, nargs="?", metavar="FILE", help="module to module")
    add("-lm", "--layer_mapping", type=Path, nargs="?", metavar="FILE", help="child to child, by the parent's class")
    add("-am", "--api_mapping", type=Path, nargs="?", metavar="FILE", help="API to API, with their arguments")

    add = parser.add_argument_group("where it runs").add_argument
    add("--workers", type=int, metavar="N", help="processes on this machine; default: one for each core")
    add("--scheduler", metavar="ADDRESS", help="a Dask cluster that sees the same storage")

    add = parser.add_argument_group("for scripts written for mindstudio-probe").add_argument
    add("-i", "--input_path", type=Path, metavar="FILE", help="a compare.json in place of -tp and -gp; implies --xlsx")
    add("-hl", "--highlight", action="store_true", help="the same as --xlsx")
    add("-fm", "-f", "--fuzzy_match", action="store_true", help="always on: pairing does not rely on call numbers")
    add("--consistent_check", action="store_true", help="always on: runs of different shape are aligned")
    add("--backend", metavar="NAME", help="without effect: the layout is inferred")
    add("-m", "--mode", default="auto", type=str.lower, choices=("auto", *_ABSENT_MODES), help=argparse.SUPPRESS)
    for flags in (("-s", "--stack_mode"), ("-c", "--compare_only"), ("-tensor_log", "--is_print_compare_log")):
        add(*flags, action="store_true", help=argparse.SUPPRESS)
    for absent, purpose in _ABSENT.items():
        add(*absent, action=_Absent, nargs="?", const=purpose, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    # NumPy starts a thread of OpenBLAS for each core, and by default each spins for 0.1 s before it sleeps.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    gc.disable()
    try:
        return _run(args)
    finally:
        gc.freeze()  # the process is about to end, and freeing a diagnosis takes a fifth of the time of making it
        gc.enable()


def _run(args: argparse.Namespace) -> int:
    if args.mode != "auto":
        raise MsprobeError(
            f"--mode {args.mode} is a mode of mindstudio-probe that msprobe lacks: it reads the dumps of Ascend's"
            " inference tools. Use mindstudio-probe for those, in an environment of its own."
        )
    target, golden = args.target_path, args.golden_path
    steps, ranks = ([item for word in words for item in word.split(",") if item] for words in (args.step, args.rank))
    if args.input_path is not None:
        if target or golden:
            raise MsprobeError("Give either -i, or -tp and -gp, but not both.")
        from msprobe_core.workflow.peer_interface import read_inputs

        inputs = read_inputs(args.input_path)
        target, golden = inputs.npu_path, inputs.bench_path
        steps, ranks = steps or list(map(str, inputs.step_id)), ranks or list(map(str, inputs.rank_id))
    if not (target and golden):
        raise MsprobeError("Give the two dumps: -tp TARGET -gp GOLDEN. See `msprobe compare --help`.")
    result = compare(
        target,
        golden,
        args.output_path,
        noise=args.noise,
        reference=args.reference,
        exact=args.exact,
        max_error=args.max_error,
        steps=steps,
        ranks=ranks,
        data_mapping=args.data_mapping,
        cell_mapping=args.cell_mapping,
        layer_mapping=args.layer_mapping,
        api_mapping=args.api_mapping,
        write_mapping=args.write_mapping,
        config=args.config,
        xlsx=args.xlsx or args.highlight or args.input_path is not None,
        diff_analyze=args.diff_analyze,
        workers=args.workers,
        scheduler=args.scheduler,
    )
    from msprobe_core.report.terminal import print_verdict

    print_verdict(result.details, args.output_path, result.code)
    return int(args.check and not result)
