"""Put the comparison tables of several ranks side by side: a sheet for each metric, a column for each rank."""

import argparse
import time
from pathlib import Path

import msgspec

from msprobe_core.io.cells import printable
from msprobe_core.io.documents import read_document
from msprobe_core.io.settings import parse_settings
from msprobe_core.report.tables.merge import find_tables, merge
from msprobe_core.report.tables.xlsx import write_xlsx


class _MergeConfig(msgspec.Struct):
    api: list[str]
    compare_index: list[str] = []

    def __post_init__(self) -> None:
        if not self.api:
            raise ValueError("`api` is empty. List the APIs to merge, such as Distributed.all_reduce")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input_dir", type=Path, required=True, help="the output folder of `msprobe compare`")
    add("-o", "--output_dir", type=Path, required=True, help="the folder for the workbook")
    add(
        "-config",
        "--config-path",
        "--config_path",
        type=Path,
        required=True,
        help="YAML with `api` and `compare_index`",
    )


def run(args: argparse.Namespace) -> int:
    config = parse_settings(read_document(args.config_path), _MergeConfig, str(args.config_path))
    tables = find_tables(args.input_dir)
    sheets = merge(tables, config.api, config.compare_index)
    path = args.output_dir / f"multi_ranks_compare_merge_{time.strftime('%Y%m%d%H%M%S')}.xlsx"
    write_xlsx(path, sheets)
    print(f"Merged {len(tables)} tables into {printable(str(path))}")
    return 0
