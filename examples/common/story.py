"""Prints what a demo does, as it happens. Text is printed as it is, never as markup."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table
from rich.text import Text


class Story:
    def __init__(self) -> None:
        self._console = Console(highlight=False)
        self._began = time.monotonic()

    def chapter(self, title: str) -> None:
        self._console.print()
        self._console.print(Text(title, "bold"))

    def event(self, text: str, style: str = "") -> None:
        self._line(Text(f"{time.monotonic() - self._began:.1f}s", "dim"), Text(text, style))

    def good(self, text: str) -> None:
        self._line(Text("ok", "green"), Text(text))

    def bad(self, text: str) -> None:
        self._line(Text("WRONG", "red"), Text(text))

    def _line(self, margin: Text, text: Text) -> None:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(justify="right", width=7)
        grid.add_row(margin, text)
        self._console.print(grid)

    @contextmanager
    def progress(self, what: str, total: int) -> Iterator[Callable[[], None]]:
        """A bar below the story, and the function that moves it on by one."""
        columns = TextColumn("{task.description:>7}", markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(*columns, console=self._console) as bar:
            task = bar.add_task(what, total=total)
            yield lambda: bar.advance(task)
