"""From the labels that people typed to classes."""

import re
import unicodedata

from alexnet_jax.errors import UserError

MISSING = r"#?N/A|NaN|<NA>|#[A-Z/0]+[!?]"  # as spreadsheets and data frames write it


def checked_classes(places: dict[str, str], chosen: bool) -> dict[str, str]:
    """The class of each label, given where each first occurs. `chosen`: the user named their column."""
    spellings: dict[str, str] = {}
    numbered = sum(not re.fullmatch(r"[-\d.]+", label) for label in places) == 1
    for label, place in places.items():
        if "\N{REPLACEMENT CHARACTER}" in label:
            raise UserError(f"{place} has accents in an unknown encoding. Save the file as CSV UTF-8.")
        if any(unicodedata.category(character) in ("Cc", "Cs") for character in label):
            raise UserError(f"{place} has a control character in the label {label!r}. Remove it.")
        if not chosen and (
            re.fullmatch(MISSING, label) or (numbered and label.lower() in ("na", "nan", "null", "inf"))
        ):
            raise UserError(
                f"{place} has the label {label!r}, which looks like a missing value. Empty the cell, "
                "or name the column with --input.label-column to make it a class."
            )
        plain = " ".join(re.sub(r"\.0*$", "", unicodedata.normalize("NFKC", label)).split())
        key = plain.casefold() if len(plain) > 1 else plain  # a and A may well be two classes
        if (other := spellings.setdefault(key, label)) != label:
            raise UserError(
                f"{place} has the label {label!r}, and {places[other]} has {other!r}. "
                "Spell them alike, or make them differ more."
            )

    classes: dict[frozenset[str] | str, str] = {}
    parts = {label: _parts(label) for label in places}
    for label in sorted(places):
        first = classes.setdefault(parts[label] or label, label)
        listed = len(parts[label]) > 1 and (parts[label] <= places.keys() or re.search(r"^\[.*]$|^\{.*}$", label))
        marked = re.search(r"[|;]", label) and len(parts[label]) > 1 and not parts[label].isdisjoint(places)
        if not chosen and (listed or marked or first != label):
            raise UserError(
                f"{places[label]} has {label!r}, which looks like several labels, and a picture needs exactly one. "
                "Keep one, or name the column with --input.label-column to make each combination a class."
            )
    return {label: classes[parts[label] or label] for label in places}


def _parts(label: str) -> frozenset[str]:
    """The labels in a cell, if it were a list of them. Without other separators, it is split at spaces."""
    parts = [part.strip(" '\"[]{}") for part in re.split(r"[|;,+&/]" if re.search(r"[|;,+&/]", label) else " ", label)]
    return frozenset(parts) if len(set(parts)) > 1 and all(parts) else frozenset()
