"""Read a text file in the encoding that an editor or a spreadsheet gave it."""

import json
from contextlib import suppress
from pathlib import Path

from msprobe_core.errors import MsprobeError


class NotText(MsprobeError):
    """The file is in no encoding that is known, such as an archive."""


def read_text(path: Path) -> str:
    """The text of a file in UTF-8, UTF-16 or GBK, with or without a byte-order mark, with `\\n` line ends."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise MsprobeError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    # The libraries for this lose files: charset-normalizer 3.5 and chardet 7 misread some short files in UTF-8 and GBK,
    # and Beautiful Soup reads UTF-16 only with a byte-order mark.
    for encoding in (json.detect_encoding(raw), "gb18030"):
        with suppress(UnicodeDecodeError):
            return raw.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    raise NotText(f"{path} is not text in UTF-8, UTF-16 or GBK. Save it as UTF-8.")
