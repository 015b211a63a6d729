"""Notes and progress, on standard error so that standard output can carry JSON."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console

# File and class names pass through here, so nothing is read as markup.
console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """The text with control characters and undecodable bytes spelled out, so a terminal only shows it."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def note(text: str) -> None:
    console.print(printable(text))


@contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Callable[..., None]]:
    """A bar on a terminal, and nothing elsewhere. Yields `advance(count, status="")`."""
    from rich import progress as bars

    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=20),
        bars.TaskProgressColumn(),
        bars.TextColumn("{task.fields[status]}", markup=False),
        bars.TimeRemainingColumn(),
    )
    hidden = not console.is_terminal
    with bars.Progress(*columns, console=console, transient=True, disable=hidden, refresh_per_second=4) as bar:
        task = bar.add_task(printable(title), total=total, completed=done, status="")

        def advance(count: int, status: str = "") -> None:
            bar.update(task, advance=count, status=status or bar.tasks[0].fields["status"])

        yield advance
