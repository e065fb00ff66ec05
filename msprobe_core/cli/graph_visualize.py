"""Write report.html: for one dump its structure, magnitudes and first NaN or Inf; for two, their comparison."""

import argparse
from pathlib import Path

from msprobe_core.dump.layout import find_dumps
from msprobe_core.errors import MsprobeError
from msprobe_core.plugins import Plugins
from msprobe_core.record.config import Selection
from msprobe_core.report.page_single import Survey
from msprobe_core.tables import printable


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-tp", "--target_path", type=Path, required=True)
