"""Which images train and which are held out."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import numpy as np
import xxhash

from alexnet_jax.config import Input
from alexnet_jax.data.sources.listing import Example, Listing, composed, some
from alexnet_jax.errors import UserError

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Rule:
    """The fields of `Input` that decide the splits."""

    val_fraction: float | None = None
    test_fraction: float = 0.0
    train_per_class: int | None = None
    split_seed: int = 0

    @classmethod
    def of(cls, input: Input) -> "Rule":
        return cls(input.val_fraction, float(input.test_fraction), input.train_per_class, input.split_seed)

    def given(self, splits: list[str]) -> "Rule":
        """Without the fractions of splits that the source has itself, which change nothing."""
        val, test = None if "val" in splits else self.val_fraction, 0.0 if "test" in splits else self.test_fraction
        return Rule(val, test, self.train_per_class, self.split_seed)

    def sort_key(self, example: Example) -> tuple[int, str]:
        """A random sort key that depends only on class and file name, so an archive or new files do not change it."""
        name = ascii(composed(f"{example.label}/{example.file.base}")).encode()
        return xxhash.xxh3_64_intdigest(name, self.split_seed), example.file.name


def known_classes_only(listing: Listing) -> tuple[Listing, list[str]]:
    """The listing without evaluation images of classes that have no training image, and what that left out."""
    known = {example.label for example in listing["train"]}
    kept = {name: [e for e in examples if e.label in known] for name, examples in listing.items()}
    left_out = []
    for name, examples in listing.items():
        if unknown := sorted({example.label for example in examples} - known):
            count = len(examples) - len(kept[name])
            left_out.append(
                f"Left out {count:,} {name} images of classes that have no training images: {some(unknown)}."
            )
    return {name: examples for name, examples in kept.items() if examples}, left_out


def fractions(listing: Listing, rule: Rule) -> tuple[float, float]:
    """The shares of each class to hold out for validation and for testing."""
    default = 0.0 if "test" in listing or rule.train_per_class else 0.1
    val = 0.0 if "val" in listing else default if rule.val_fraction is None else rule.val_fraction
    test = 0.0 if "test" in listing else rule.test_fraction
    if val + test >= 1:
        raise UserError(
            f"--input.val-fraction {val} and --input.test-fraction {test} leave nothing to train on. Lower one."
        )
    return val, test


def hold_out(listing: Listing, rule: Rule) -> Listing:
    """The listing with its training images divided, class by class. Each class keeps at least one."""
    val_fraction, test_fraction = fractions(listing, rule)
    if not (val_fraction or test_fraction or rule.train_per_class):
        return listing

    by_class = defaultdict(list)
    for example in listing["train"]:
        by_class[example.label].append(example)
    homes: dict[str, str] = {}
    for examples in by_class.values():
        count = len(examples)
        test = min(int(test_fraction * count + 0.5), count - 1)
        val = min(int(val_fraction * count + 0.5), count - 1 - test)
        train = min(count - test - val, rule.train_per_class or count)
        rest = "unused" if "test" in listing or test_fraction else "test"
        places = ["test"] * test + ["val"] * val + ["train"] * train + [rest] * (count - test - val - train)
        homes.update(zip((e.file.name for e in sorted(examples, key=rule.sort_key)), places, strict=True))

    divided = {name: [e for e in listing["train"] if homes[e.file.name] == name] for name in SPLITS}
    given = {name: examples for name, examples in listing.items() if name != "train"}
    return {name: examples for name, examples in (divided | given).items() if examples}


def keep_together(examples: list[Example], homes: list[str], groups: list[np.ndarray], rule: Rule) -> dict[int, str]:
    """New homes, by place in `examples`, such that no group of copies lies in two splits. No other image moves.

    A group goes to the smallest of its splits that its class has room in, so the splits keep about their sizes.
    With `train_per_class` the training images are counted out, so they stay and their copies become unused.
    """
    crossing = [group.tolist() for group in groups if len({homes[i] for i in group}) > 1]
    if rule.train_per_class:
        firsts = [min((homes[i] for i in group), key=SPLITS.index) for group in crossing]
        return {i: "unused" for group, first in zip(crossing, firsts, strict=True) for i in group if homes[i] != first}
    sizes = Counter(homes)
    wanted = Counter((example.label, home) for example, home in zip(examples, homes, strict=True))
    placed = wanted - Counter((examples[i].label, homes[i]) for group in crossing for i in group)
    moves: dict[int, str] = {}
    for group in sorted(crossing, key=lambda group: (len(group), min(rule.sort_key(examples[i]) for i in group))):
        label, *others = {examples[i].label for i in group}
        *smaller, home = sorted({homes[i] for i in group}, key=lambda name: (sizes[name], -SPLITS.index(name)))
        for name in reversed(smaller):
            if not placed[label, name] or placed[label, name] + len(group) / 2 <= wanted[label, name]:
                home = name
        if others or not placed[label, "train"]:  # a picture of two classes cannot be scored, and a class needs one
            home = "train"
        placed.update((examples[i].label, home) for i in group)
        moves |= {i: home for i in group if homes[i] != home}
    return moves
