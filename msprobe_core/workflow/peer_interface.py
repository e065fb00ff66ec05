"""The comparison functions and the compare.json of mindstudio-probe's earlier releases."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from msprobe_core.errors import MsprobeError, did_you_mean
from msprobe_core.io.documents import read_document
from msprobe_core.io.settings import parse_settings
from msprobe_core.workflow import Comparison, carry_out
from msprobe_core.workflow.request import PathLike, Request

_MAPPINGS = ("data_mapping", "cell_mapping", "layer_mapping", "api_mapping")
# Stacks are always read, the verdict replaces the advisor, pairing ignores call numbers, and rows are always coloured.
_WITHOUT_EFFECT = ("stack_mode", "auto_analyze", "fuzzy_match", "highlight", "is_print_compare_log")


class CompareFile(msgspec.Struct):
    """compare.json, or the `input_param` of `compare`, which spells the paths with `_json`."""

    npu_path: str
    bench_path: str
    stack_path: str = ""
    is_print_compare_log: bool = True
    rank_id: list[int | str] = []
    step_id: list[int | str] = []
    common: bool = False

    def __post_init__(self) -> None:
        if self.common:
            raise ValueError("`common` compares folders of bare .npy files, which msprobe lacks. Record with `save`")


def read_inputs(path: Path) -> CompareFile:
    return _inputs(read_document(path), str(path))


def compare(
    input_param: Mapping[str, Any],
    output_path: PathLike,
    stack_mode: bool = False,
    auto_analyze: bool = True,
    fuzzy_match: bool = False,
    **options: Any,
) -> Comparison:
    """Compare the dumps at `npu_json_path` and `bench_json_path`, write the results and print the verdict."""
    inputs = _inputs(input_param, "input_param")
    return _compare(inputs.npu_path, inputs.bench_path, output_path, options)


def compare_distributed(
    npu_dump_dir: PathLike, bench_dump_dir: PathLike, output_path: PathLike, **options: Any
) -> Comparison:
    """Compare two step folders rank by rank, write the results and print the verdict."""
    return _compare(npu_dump_dir, bench_dump_dir, output_path, options)


def pt_diff_analyze(
    npu_dump_dir: PathLike, bench_dump_dir: PathLike, output_path: PathLike, first_diff_analyze: bool = True
) -> Comparison:
    """`compare_distributed`, with the JSON files of `--diff_analyze`."""
    return _compare(npu_dump_dir, bench_dump_dir, output_path, {"first_diff_analyze": first_diff_analyze})


def _inputs(written: Any, where: str) -> CompareFile:
    if isinstance(written, Mapping):
        written = {
            str(key).lower().replace("_json_", "_"): str(value) if isinstance(value, Path) else value
            for key, value in written.items()
        }
    return parse_settings(written, CompareFile, where)


def _compare(target: PathLike, golden: PathLike, output: PathLike, options: dict[str, Any]) -> Comparison:
    from msprobe_core.report.terminal import print_verdict

    known = [*_MAPPINGS, *_WITHOUT_EFFECT, "suffix", "first_diff_analyze", "xlsx"]
    for name in options.keys() - known:
        raise MsprobeError(f"There is no option {name!r}.{did_you_mean(name, known)} See docs/compare.md.")
    # True asks mindstudio-probe for its built-in names, which are always known here.
    mappings = {name: options[name] for name in _MAPPINGS if options.get(name) not in (None, True, False, "")}
    request = Request(
        target=Path(target),
        golden=Path(golden),
        output=Path(output),
        xlsx=options.get("xlsx", True),
        diff_analyze=bool(options.get("first_diff_analyze")),
        suffix=options.get("suffix", ""),
        **mappings,
    )
    result = carry_out(request)
    print_verdict(result.details, request.output, result.code)
    return result
