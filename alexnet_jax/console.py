"""Notes and progress, on standard error so that standard output can carry JSON."""

import errno
import io
import os
import select
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import IO, Any, cast

from rich.console import Console

stopping = threading.Event()


class _Stderr:
    """Standard error, which drops what it cannot write: a closed terminal must not keep a run from saving."""

    @property
    def stream(self) -> Any:
        return getattr(sys.stderr, "rich_proxied_file", sys.stderr)  # rich replaces sys.stderr during a bar

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stream, name)

    def write(self, text: str) -> None:
        try:
            if not self._has_room():
                return
            self.stream.write(text)
            self.stream.flush()
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO):  # or Python's own flush at exit would fail, with status 120
                with open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), self.stream.fileno())

    def _has_room(self) -> bool:
        """Waits for a stalled terminal or a full pipe, but not once the run is stopping."""
        with suppress(io.UnsupportedOperation, ValueError, TypeError):  # a notebook's stream is no file
            while not select.select([], [self.stream], [], 0.1)[1]:
                if stopping.is_set():
                    return False
        return True

    def flush(self) -> None:
        """Each write is flushed."""


# File and class names pass through here, so nothing is read as markup.
console = Console(file=cast(IO[str], _Stderr()), markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """The text as one line: newlines, other control characters and undecodable bytes are spelled out."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def note(*lines: str) -> None:
    """Tell the user something. Each argument is one line, whatever it holds."""
    console.print("\n".join(map(printable, lines)))


def output(*lines: str) -> None:
    """Print a command's result on standard output. Each argument is one line, whatever it holds."""
    print("\n".join(map(printable, lines)))


@contextmanager
def progress(title: str, total: int | None, done: int = 0, *, time_left: bool = True) -> Iterator[Callable[..., None]]:
    """A bar on a terminal, and nothing elsewhere. Yields `advance(count, status="")`, which never draws or blocks.

    The time left is estimated from the recent pace. A caller that knows better puts its own in the status.
    """
    from rich import progress as bars

    latest = ""

    def advance(count: int, status: str = "") -> None:
        nonlocal done, latest
        done, latest = done + count, status or latest

    class Bar(bars.Progress):
        def get_renderables(self) -> Any:
            """Called by rich's own thread, for each refresh."""
            for task in self.task_ids:
                self.update(task, completed=done, status=printable(latest))
            return super().get_renderables()

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.fields[status]}", markup=False),
        *([bars.TimeRemainingColumn()] if time_left else []),
    )
    with Bar(
        *columns,
        console=console,
        transient=True,
        disable=not console.is_terminal,
        refresh_per_second=4,
        redirect_stdout=sys.stdout.isatty(),  # what is printed to a file must not move to the terminal
    ) as bar:
        bar.add_task(printable(title), total=total, completed=done, status="")
        yield advance
