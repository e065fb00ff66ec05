"""A progress bar, where someone is there to see it."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(doing: str, total: int, done: int = 0, forks: bool = False) -> Iterator[Callable[[], None]]:
    """Yields what advances it by one. If the process `forks` meanwhile, that redraws it, and no thread does."""
    if total < 2 or not sys.stderr.isatty():
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=not forks) as bar:
        task = bar.add_task(doing, total=total, completed=done)
        yield lambda: bar.update(task, advance=1, refresh=forks)
