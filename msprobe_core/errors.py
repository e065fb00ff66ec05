"""Errors that are meant for the user's eyes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import NoReturn


class MsprobeError(ValueError):
    """Bad input. The message names the cause and the next step; the command line prints it and exits with 2."""


def did_you_mean(word: str, known: Iterable[str], limit: int = 1) -> str:
    """A sentence, with a leading space, that offers the nearest known words; empty if none is near."""
    by_lower = {name.lower(): name for name in known}
    near = get_close_matches(word.lower(), by_lower, n=limit, cutoff=0.55)
    return f" Did you mean {' or '.join(repr(by_lower[name]) for name in near)}?" if near else ""


@contextmanager
def needs_backend(distribution: str, *packages: str) -> Iterator[None]:
    """Around the import of a backend: if it or its framework is missing, say what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in packages:
            raise
        raise ModuleNotFoundError(
            f"This import needs {distribution}, and {error.name} is not installed. In a checkout of msprobe, run:"
            f" pip install . ./plugins/{packages[0]}",
            name=error.name,
        ) from None


def absent(name: str) -> Callable[..., NoReturn]:
    """Stands for a function or class of mindstudio-probe that we lack: importing it works, and calling it says so."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise MsprobeError(f"`{name}` is a part of mindstudio-probe that msprobe lacks. See docs/migrating.md.")

    return refuse


class CannotAlign(MsprobeError):
    """Two runs of different shape lack what aligning them needs. The verdict is then inconclusive."""
