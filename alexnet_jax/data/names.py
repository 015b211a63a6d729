"""ImageNet's classes: WordNet ids, and the names that people know them by."""

from functools import cache
from pathlib import Path


@cache
def _names() -> dict[str, str]:
    table = Path(__file__).with_name("imagenet_classes.tsv").read_text(encoding="utf-8")
    return dict(line.split("\t") for line in table.splitlines())


def display_name(label: str) -> str:
    """The short name of a WNID. Any other label is its own name."""
    return _names().get(label, label)


def imagenet_classes() -> tuple[str, ...]:
    """The 1,000 WNIDs in index order, which is sorted order."""
    return tuple(_names())
