"""Keep compiled templates where Python keeps this package's bytecode. Compiling them takes a fifth of a second."""

import sys
from contextlib import suppress
from importlib.util import cache_from_source
from pathlib import Path

import jinja2
from jinja2.bccache import Bucket

from msprobe_core import __version__


class TemplateCache(jinja2.FileSystemBytecodeCache):
    def __init__(self) -> None:
        folder = Path(cache_from_source(__file__)).parent
        super().__init__(str(folder), f"%s.{sys.implementation.cache_tag}.{__version__}.{jinja2.__version__}.cache")

    def load_bytecode(self, bucket: Bucket) -> None:
        with suppress(Exception):  # whatever is wrong with the file, the template is compiled anew
            super().load_bytecode(bucket)

    def dump_bytecode(self, bucket: Bucket) -> None:
        if not sys.dont_write_bytecode:
            with suppress(OSError):  # an installation may be read-only
                super().dump_bytecode(bucket)
