"""List the earliest anomalies of a monitored run across its ranks, causes before effects, and write its page.

With two folders, a target's and a golden run's, show where their statistics diverge.
"""

import argparse
import re
from pathlib import Path

from msprobe_core.account import is_clear
from msprobe_core.errors import MsprobeError
from msprobe_core.io.atomic import write_file
from msprobe_core.io.cells import printable
from msprobe_core.monitor.alerts.analysis import analyse
from msprobe_core.monitor.alerts.anomalies import as_json
from msprobe_core.record.config import Selection
from msprobe_core.report.anomalies import describe


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", nargs="?", help="the monitor's output; by default ./monitor_output")
    parser.add_argument(
        "golden", metavar="GOLDEN", nargs="?", help="the output of a run that is trusted, to compare with"
    )
    parser.add_argument("-d", "--data_path", metavar="DIR", help="another way to give DIR, or its anomaly_detected")
    parser.add_argument(
        "-o", "--out_path", metavar="OUT", help="where to write the results; by default DIR, or ./output for two runs"
    )
    parser.add_argument("-k", "--topk", metavar="K", type=int, default=8, help="how many anomalies to list (8)")
    parser.add_argument("-s", "--step", metavar="STEPS", default="[]", help="only these steps, such as [3, 10-20]")
    parser.add_argument("--check", action="store_true", help="exit with 1 if there is an anomaly or a doubt")
    parser.add_argument("--no_page", action="store_true", help="do not write monitor.html")


def run(args: argparse.Namespace) -> int:
    if args.topk < 1:
        raise MsprobeError(f"--topk must be at least 1, not {args.topk}.")
    folder = Path(args.folder or args.data_path or "monitor_output").expanduser()
    steps = Selection.parse(re.findall(r"[^,\[\]\s'\"]+", args.step), "--step")
    if args.golden:
        from msprobe_core.report.terminal import print_verdict
        from msprobe_core.workflow.long_runs.monitors import compare_monitors

        output = Path(args.out_path or "output").expanduser()
        verdict = compare_monitors(folder, Path(args.golden).expanduser(), output, steps)
        print_verdict(verdict, output, {})
        return int(args.check and not is_clear(verdict.verdict))
    analysis = analyse(folder, steps, reads_tables=args.check or not args.no_page)
    print(describe(analysis, args.topk))
    output = Path(args.out_path).expanduser() if args.out_path else folder
    written = [output / "anomaly_analyse.json"]
    write_file(written[0], as_json(analysis.anomalies[: args.topk]))
    if not args.no_page:
        from msprobe_core.report.html.monitor import write_page

        written.append(output / "monitor.html")
        write_page(analysis, written[1])
    print("\nWrote", printable(" and ".join(map(str, written))))
    return int(args.check and not analysis.is_clear)
