"""Sources from random mixtures of layout, naming, table and clutter: read rightly or refused, and never misread."""

import json
import random

import pytest

from alexnet_jax.errors import UserError
from tests.data.miniatures import tarred, zipped
from tests.data.sources.marked import TEST, TRAIN, UNUSED, VAL, assert_right, fields, marked, read

# In each pair, the first list has what people usually do, which must never be refused.
CLASSES = (
    [["cat", "dog", "sea lion"], ["0", "1", "2"], ["bus", "car", "train"], ["class_1", "class_2", "class_3"]],
    [["test", "quiz", "essay"], ["valid", "invalid", "void"], ["mask", "no_mask", "test_tube"], ["2021", "2022", "x"]],
)
SPLITS = (
    [("train", "val", "test"), ("Training", "Validation", "Testing"), ("train_images", "val_images", "test_images")],
    [("seg_train", "seg_val", "seg_test"), ("TrainSet", "DevSet", "holdout"), ("train2017", "valid", "test1")],
)
FILE_NAMES = (["img_{i}", "{i:05d}", "{i}"], ["{n}", "my photo ({i})", "scan.{i}"])
FILE_HEADS = (["file", "image_id", "filename"], ["id", "x", "Datei"])
LABEL_HEADS = (["label", "Class", "diagnosis"], ["kind", "y", "Befund"])
WRAPPERS = (["", "", "archive/"], ["data/data/", "my test data/2024/"])
EXTRAS = ([{}, {"width": "8"}], [{"site": "s{half}"}, {"row": "{shifted}"}, {"mask": "m{i}.png"}, {"age": "{i}.5"}])


class Mixture:
    def __init__(self, seed):
        self.random, self.plain = random.Random(seed), True
        self.usual = 1 if seed % 3 == 0 else 0.6
        self.names, self.stem = self.pick(CLASSES), self.pick(FILE_NAMES)
        self.split_names = dict(zip(("train", "val", "test"), self.pick(SPLITS), strict=True))
        self.ranges = self.random.choice([[TRAIN], [TRAIN, VAL], [TRAIN, TEST], [TRAIN, VAL, TEST]])
        self.numbers = [i for numbers in self.ranges for i in numbers]
        self.files = {}
        self.random.choice([self.class_folders, self.tables])()
        self.clutter()
        wrapper = self.pick(WRAPPERS)
        self.files = {wrapper + name: content for name, content in self.files.items()}
        if archive := self.random.choice([None, None, zipped, tarred]):
            self.files = {"download.zip" if archive is zipped else "download.tar": archive(self.files)}

    def pick(self, choices):
        usual = self.random.random() < self.usual
        self.plain &= usual
        return self.random.choice(choices[not usual])

    def fill(self, pattern, i):
        values = fields(i, self.names) | {"shifted": (i + 1) % 18}
        return pattern.format(**values, s=self.split_names.get(values["split"]), stem=self.stem.format(**values))

    def place(self, pattern):
        """A name that repeats across splits needs a folder for each."""
        self.stem = self.stem if "{s}" in pattern else self.stem.replace("{n}", "{i}")
        self.pattern = pattern
        self.files |= {self.fill(pattern, i): marked(i) for i in self.numbers}

    def class_folders(self):
        inside = self.pick((["", "", "202{half}/", "images/"], ["view{half}/", "a/b/"]))
        if len(self.ranges) == 1:
            return self.place("{c}/" + inside + "{stem}.png")
        layout = self.pick((["{s}/{c}/", "{s}/{c}/", "{s}/{s}/{c}/", "{c}/{s}/"], ["{s}/images/{c}/", "listed"]))
        self.place(layout.replace("listed", "{c}/") + inside + "{stem}.png")
        if layout == "listed":
            for numbers in self.ranges:
                lines = [self.fill(self.pattern, i) for i in numbers]
                self.files[self.fill("lists/{s}.txt", numbers[0])] = "\n".join(lines).encode()

    def tables(self):
        splitting = self.random.choice(["folder", "table", "column"]) if len(self.ranges) > 1 else None
        folder = "{s}/" if splitting == "folder" else self.pick((["", "images/"], ["part_{half}/", "scans/"]))
        self.place(folder + "{stem}.png")
        cell = self.pick((["{stem}.png", self.pattern], ["{stem}", "/home/me/" + self.pattern]))
        columns = {self.pick(FILE_HEADS): cell} | self.pick(EXTRAS)
        if self.random.random() < 0.2:
            self.plain = False
            columns |= {name: f"{{hot[{2 * k}]}}" for k, name in enumerate(self.names)}
        else:
            columns[self.pick(LABEL_HEADS)] = "{c}"
        if splitting == "column":
            switch = {"is_valid" if VAL in self.ranges else "is_test": "{held}"}
            columns |= self.pick(([{"split": "{split}"}], [{"usage": "{s}"}, *[switch] * (len(self.ranges) == 2)]))
        order = self.random.sample(list(columns), len(columns))
        suffix = self.random.choice(["csv", "csv", "tsv", "jsonl"])
        apart = splitting in ("folder", "table")
        name = self.random.choice(["{s}.", "{s}_labels.", "{s}/metadata."][: 2 + (splitting == "folder")])
        for numbers in self.ranges if apart else [self.numbers]:
            rows = [[self.fill(columns[head], i) for head in order] for i in self.random.sample(numbers, len(numbers))]
            if suffix == "jsonl":
                lines = [json.dumps(dict(zip(order, row, strict=True))) for row in rows]
            else:
                lines = [("," if suffix == "csv" else "\t").join(row) for row in [order, *rows]]
            self.files[self.fill(name if apart else "labels.", numbers[0]) + suffix] = "\n".join(lines).encode()

    def clutter(self):
        pictures = {name: content for name, content in self.files.items() if name.endswith(".png")}
        folder = self.split_names["test"] if "{s}" in self.pattern else "test_images"
        unlabelled = {f"{folder}/u{i}.png": marked(i) for i in UNUSED}
        answers = "\n".join(["id,label", *(f"u{i}.png,{self.names[0]}" for i in UNUSED)]).encode()
        usual = [
            {},
            {"README.txt": b"Three classes.\nSee the paper.\n", ".DS_Store": b"\0", "info.json": b'{"year": 2020}'},
            {f"__MACOSX/{name}": marked(300) for name in pictures},
            {"classes.csv": "\n".join(["name", *(f"the {name}" for name in self.names)]).encode()},
        ]
        credits = "\n".join(["file,photographer", *(f"{name},P{k % 2}" for k, name in enumerate(pictures))])
        unusual = [
            {"credits.csv": credits.encode()},
            {f"backup/{name}": content for name, content in pictures.items()},
            {name.replace(".png", "_mask.png"): marked(301) for name in pictures},
            {"preview.png": marked(302)},
            *[unlabelled, unlabelled | {"sample_submission.csv": answers}] * (TEST not in self.ranges),
        ]
        for _ in range(2):
            self.files = self.pick((usual, unusual)) | self.files


@pytest.mark.parametrize("seeds", [range(100), range(100, 200)], ids=str)
def test_mixtures(tmp_path, seeds):
    refused = 0
    for seed in seeds:
        mixture = Mixture(seed)
        try:
            assert_right(read(tmp_path / str(seed), mixture.files), *mixture.ranges, names=mixture.names)
        except UserError as refusal:
            assert not mixture.plain and "\n" not in str(refusal), f"seed {seed}: {refusal}"
            refused += 1
        except AssertionError as misreading:
            raise AssertionError(f"seed {seed} was misread") from misreading
    assert refused < len(seeds) / 4  # or refusing would be a way to pass
