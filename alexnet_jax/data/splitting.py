"""Which images train and which are held out."""

from collections import defaultdict
from dataclasses import dataclass

import xxhash

from alexnet_jax.config import Input
from alexnet_jax.console import note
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


def known_classes_only(listing: Listing) -> Listing:
    """The listing without evaluation images of classes that have no training image."""
    known = {example.label for example in listing["train"]}
    kept = {name: [e for e in examples if e.label in known] for name, examples in listing.items()}
    for name, examples in listing.items():
        if unknown := sorted({example.label for example in examples} - known):
            count = len(examples) - len(kept[name])
            note(f"Left out {count:,} {name} images of classes that have no training images: {some(unknown)}.")
    return {name: examples for name, examples in kept.items() if examples}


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

    def lot(example: Example) -> tuple[int, str]:
        # By the file's own name, so that it falls the same in an archive, elsewhere, or among new files.
        name = ascii(composed(f"{example.label}/{example.file.base}")).encode()
        return xxhash.xxh3_64_intdigest(name, rule.split_seed), example.file.name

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
        homes.update(zip((e.file.name for e in sorted(examples, key=lot)), places, strict=True))

    divided = {name: [e for e in listing["train"] if homes[e.file.name] == name] for name in SPLITS}
    given = {name: examples for name, examples in listing.items() if name != "train"}
    return {name: examples for name, examples in (divided | given).items() if examples}
