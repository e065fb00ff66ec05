"""What every page shares: one HTML file that holds its styles, scripts and data, and asks the network for nothing.

A page's template lies in `assets/templates/` and extends `shell.html.jinja`. It may call `stylesheet`, `program`,
`embedded`, `pack` and the functions of `wording`.
"""

import json
import re
import zlib
from array import array
from base64 import b64encode
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from markupsafe import Markup

from msprobe_core.io.atomic import replacing
from msprobe_core.io.json_output import encode_json
from msprobe_core.report.html import wording

if TYPE_CHECKING:
    import jinja2

_ASSETS = Path(__file__).with_name("assets")
_SLICE = 1 << 14
_IMPORT = re.compile(r'from "msprobe/([\w.-]+)"')


def pack(data: Any) -> bytes:
    """Compressed JSON, for `embedded(id, packed)` in a template and `unpack(id)` in a script. NaN becomes null."""
    compressor = zlib.compressobj(2)
    return b"".join([*map(compressor.compress, _pieces(data, 3)), compressor.flush()])


def _pieces(data: Any, depth: int) -> Iterator[bytes]:
    """A slice of a column at a time, since a step may have a million records. A function stands for its result."""
    if callable(data):
        data = data()
    if isinstance(data, list | array | np.ndarray):
        yield b"["
        for start in range(0, len(data), _SLICE):
            part = data[start : start + _SLICE]
            yield (b"," if start else b"") + encode_json(part if isinstance(part, list) else part.tolist())[1:-1]
        yield b"]"
    elif depth and type(data) is dict and data and all(type(key) is str for key in data):
        for place, (key, value) in enumerate(data.items()):
            yield b"%c%s:" % (b"," if place else b"{", encode_json(key))
            yield from _pieces(value, depth - 1)
        yield b"}"
    else:
        yield encode_json(data)


def render(template: str, **context: Any) -> str:
    """Fill in a template. Every value is escaped."""
    return _environment().get_template(template).render(context)


@cache
def _environment() -> "jinja2.Environment":
    import jinja2  # a worker only packs data

    from msprobe_core.report.html.template_cache import TemplateCache

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_ASSETS / "templates"),
        bytecode_cache=TemplateCache(),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(stylesheet=_stylesheet, program=_program, embedded=_embedded, pack=pack, wording=wording)
    return environment


def write_html(path: Path, template: str, **context: Any) -> None:
    with replacing(path) as partial:
        partial.write_text(render(template, **context), encoding="utf-8", errors="replace")


def _stylesheet(name: str) -> Markup:
    return Markup(f"<style>\n{(_ASSETS / 'styles' / name).read_text(encoding='utf-8')}</style>")


def _program(entry: str) -> Markup:
    """Run a JavaScript module. An import map carries it and all that it imports from `msprobe/NAME.js`."""
    imports = {}
    pending = [entry]
    while pending:
        name = pending.pop()
        if f"msprobe/{name}" not in imports:
            source = (_ASSETS / "scripts" / name).read_bytes()
            imports[f"msprobe/{name}"] = f"data:text/javascript;base64,{b64encode(source).decode()}"
            pending += _IMPORT.findall(source.decode())
    return Markup(
        f'<script type="importmap">{json.dumps({"imports": imports})}</script>\n'
        f'<script type="module">import "msprobe/{entry}";</script>'
    )


def _embedded(identifier: str, packed: bytes) -> Markup:
    opening = Markup('<script type="application/octet-stream" id="{}">').format(identifier)
    return opening + Markup(f"{b64encode(packed).decode()}</script>")
