"""What the name of a folder, a table or a column says about it."""

import re
from collections.abc import Iterable
from functools import lru_cache

SPLIT_WORDS = {
    **dict.fromkeys(["train", "training", "trainval"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval", "evaluation"], "val"),
    **dict.fromkeys(["test", "testing", "holdout", "heldout"], "test"),
}
EVERYDAY_WORDS = {"train", "training", "valid", "dev", "eval", "evaluation"}  # which may as well name a class
PICTURE_WORDS = {"image", "images", "img", "imgs", "picture", "pictures", "pic", "pics", "photo", "photos"}
FILLER_WORDS = {  # which say that pictures are kept here, and nothing about what they show
    *PICTURE_WORDS,
    *("jpg", "jpeg", "png", "files", "data", "dataset", "set", "split", "part", "batch", "shard", "chunk", "fold"),
}
MASK_WORDS = {
    *("mask", "masks", "seg", "segmentation", "segmentations", "trimaps", "annotations", "labels", "gt", "truth"),
    *("thumb", "thumbs", "thumbnail", "thumbnails"),
}
LABEL_HEADS = ("label", "labels", "labelname", "classname", "class", "classes", "category", "target")
LABEL_WORDS = {*LABEL_HEADS, "diagnosis", "dx", "species", "breed", "choice", "choices", "cls"}
SPLIT_HEADS = ("split", "set", "subset", "dataset", "partition")
SPLIT_HINTS = {"split", "splits", "usage", "partition", "subset"}  # among the words of a heading
SPLIT_ABBREVIATIONS = {"tr", "trn", "te", "tst", "vld"}
FILE_WORDS = {*PICTURE_WORDS, "file", "filename", "fname", "path", "filepath"}
REMARK_WORDS = {  # in the headings of columns that are about a picture, and not about what it shows
    *("width", "height", "size", "bytes", "channels", "format", "hash", "md", "sha", "checksum", "index", "unnamed"),
    *("url", "link", "source", "license", "licence", "copyright", "credit", "author", "photographer", "owner"),
    *("date", "time", "timestamp", "year", "camera", "location", "latitude", "longitude", "annotator", "patient"),
    *("caption", "description", "comment", "comments", "note", "notes", "fold", "bbox"),
}
_JOINTS = re.compile(r"(?<=[a-z])(?=[A-Z])|(?i:(?<=[a-z])(?=(?:set|data|images|list|files)(?![a-z]))(?<!data)(?<!sub))")


@lru_cache(maxsize=4096)
def words(name: str) -> tuple[str, ...]:
    """In lower case and without digits: `TrainImages2`, `train_images` and `trainimages` have the same."""
    return tuple(re.findall(r"[^\W\d_]+", _JOINTS.sub(" ", name.replace("_", " ")).lower()))


def split_of(name: str) -> str:
    """The one split that a name mentions, or "". `train_val` is for training."""
    splits = {SPLIT_WORDS[word] for word in words(name) if word in SPLIT_WORDS}
    return "train" if splits == {"train", "val"} else splits.pop() if len(splits) == 1 else ""


def splits_of(names: Iterable[str]) -> dict[str, str]:
    """The splits that these names of one source mention. Beside a validation split, `eval` is the test split."""
    splits = {name: split for name in names if (split := split_of(name))}
    evaluation = [name for name, split in splits.items() if split == "val" and "eval" in "".join(words(name))]
    has_val = list(splits.values()).count("val") > len(evaluation)
    return splits | dict.fromkeys(evaluation if has_val else [], "test")


def subject(name: str) -> tuple[str, ...]:
    """The words that are left without those for splits and pictures: `seg` of `seg_train_images`."""
    return tuple(word for word in words(name) if word not in SPLIT_WORDS and word not in FILLER_WORDS)


def is_plain_split(name: str) -> bool:
    """True of `train_images` and `test1`, but not of `test_tube`."""
    return bool(split_of(name)) and not subject(name)


def is_held_out(name: str) -> bool:
    """Whether a folder of this name is a validation or test split, even with no other split beside it."""
    return is_plain_split(name) and split_of(name) != "train" and EVERYDAY_WORDS.isdisjoint(words(name))


def is_filler(name: str) -> bool:
    """True of `images` and `batch_2`."""
    return bool(words(name)) and FILLER_WORDS.issuperset(words(name))


def names_labels(head: str) -> bool:
    return not LABEL_WORDS.isdisjoint(words(head))


def is_remark(head: str) -> bool:
    return not REMARK_WORDS.isdisjoint(words(head))


def is_date(name: str) -> bool:
    return bool(re.search(r"(?<!\d)(19|20)\d\d(\d\d){0,2}(?!\d)", name)) and len(words(name)) < 2


def plain_label(label: str) -> str:
    """What is common to the ways of writing one class: `Sea lion` and `sea_lion`, or `00003` and `3.0`."""
    return re.sub(r"^0+(?=\d+$)", "", re.sub(r"[\s_]+", " ", re.sub(r"(?<=\d)\.0*$", "", label))).casefold()
