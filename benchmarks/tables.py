"""The docs' tables of measurements, which the benchmarks fill in a row at a time."""

import os
import platform
import re
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from running import CHECKOUT

from alexnet_jax.data.cores import cores

DOCS = CHECKOUT / "docs"


@dataclass(frozen=True)
class Table:
    """What lies between `<!-- NAME table -->` and `<!-- end of NAME table -->` on a page of the docs."""

    page: str
    name: str
    headings: Sequence[str]
    caption: str  # what was measured on, which must be true of every row
    write: bool  # or only print
    order: Sequence[str] = ()  # of the rows, by their first cells. By default, that in which they first came

    def __post_init__(self) -> None:
        if self.write and f"<!-- {self.name} table -->" not in (DOCS / self.page).read_text():
            sys.exit(f"docs/{self.page} has no place for the {self.name} table.")

    def add(self, *cells: object) -> None:
        """Prints a row, and writes it in place of its namesake. Rows from under another caption are dropped."""
        print(line := _joined(cells), flush=True)
        if not self.write:
            return
        start, end = f"<!-- {self.name} table -->\n", f"\n<!-- end of {self.name} table -->"
        before, rest = (DOCS / self.page).read_text().split(start)
        old, after = rest.split(end)
        top = ["", self.caption, "", _joined(self.headings), "|---" * len(self.headings) + "|"]
        kept = old.splitlines()[len(top) :] if old.splitlines()[: len(top)] == top else []
        rows = {row.split("|")[1].strip(): row for row in [*kept, line] if row}
        lines = [rows[name] for name in self.order or rows if name in rows]
        (DOCS / self.page).write_text(before + start + "\n".join([*top, *lines, ""]) + end + after)


def _joined(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(str, cells))} |"


def machine(*, gpu: bool = False, pytorch: bool = False) -> str:
    """The hardware and the libraries that are being timed, for a caption."""
    about = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    words = f"{cores()} cores of {next(iter(re.findall(r'model name\s*: (.+)', about)), platform.machine())}"
    if platform.machine() == "x86_64":
        words += f" {'with' if 'avx512f' in about else 'without'} AVX-512"
    if gpu:
        cards = subprocess.check_output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"], text=True)
        words = f"one {cards.splitlines()[0]} and {words}"
    words += f", with jax {version('jax')}"
    if pytorch:
        ask = "import importlib.metadata as metadata; print(metadata.version('torch'))"
        words += f" and PyTorch {subprocess.check_output([os.environ['TORCH_PYTHON'], '-c', ask], text=True).strip()}"
    return words
