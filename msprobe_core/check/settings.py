"""The section `acc_check`, formerly `run_ut`, of a configuration file."""

from pathlib import Path

from msprobe_core.check.online.settings import Link
from msprobe_core.errors import MsprobeError
from msprobe_core.io.documents import read_document
from msprobe_core.io.settings import parse_settings

_SECTIONS = ("acc_check", "run_ut")


class CheckSettings(Link, kw_only=True):
    white_list: list[str] = []
    black_list: list[str] = []
    error_data_path: str = ""
    is_online: bool = False
    rank_list: list[int] = []
    max_call_mb: float = 16384

    def __post_init__(self) -> None:
        if self.error_data_path and not Path(self.error_data_path).is_dir():
            raise ValueError(f"error_data_path is {self.error_data_path}, which is no folder. Create it")
        if self.is_online:
            self.rank_list = sorted(set(self.rank_list)) or [0]
            if self.rank_list[0] < 0:
                raise ValueError("rank_list cannot hold a negative rank")
            self.validate_link("server")


def read_settings(path: Path | None) -> CheckSettings:
    if path is None:
        return CheckSettings()
    document = read_document(path)
    if not isinstance(document, dict):
        raise MsprobeError(f'{path} must hold keys with values, such as {{"acc_check": {{"white_list": ["matmul"]}}}}.')
    written = {str(key).strip().lower(): value for key, value in document.items()}
    task = str(written.get("task")).strip().lower()
    for name in sorted(_SECTIONS, key=lambda name: name != task):
        if name in written:
            return parse_settings(written[name] or {}, CheckSettings, f"{path}, under {name!r}")
    if written.keys() & set(CheckSettings.__struct_fields__):
        return parse_settings(written, CheckSettings, str(path))
    raise MsprobeError(f"{path} has no section `acc_check`. See docs/operator-check.md for its keys.")
