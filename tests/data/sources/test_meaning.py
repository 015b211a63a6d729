"""Data sets as people download them: each is read rightly, or refused with the flag that reads it."""

import json
import re

import numpy as np
import pytest

from alexnet_jax.config import Input
from alexnet_jax.data.sources.locate import locate
from alexnet_jax.errors import UserError
from tests.data.miniatures import encoded, tarred, write, zipped
from tests.data.sources.marked import NAMES, TEST, TRAIN, UNUSED, VAL, assert_right, marked, pictures, read, table

DIGITS = ["0", "1", "2"]
FLAT, CLASSES = pictures("{i}.png", TRAIN), pictures("{c}/{i}.png", TRAIN)
MASK = encoded(np.eye(8, dtype=np.uint8) * 255)


def case(files, *ranges, names=NAMES, says="", **flags):
    return files, ranges or (TRAIN,), names, says, flags


def named(names, pattern="{c}/{n}.png"):
    return case(pictures(pattern, TRAIN, names=names), names=names)


COMPETITION = pictures("train_images/a{i}.png", TRAIN) | pictures("test_images/b{i}.png", range(300, 330))
COMPETITION |= table("train.csv", "id_code,diagnosis", "a{i},{k}", TRAIN)
COMPETITION |= table("test.csv", "id_code", "b{i}", range(300, 330))
TINY_IMAGENET = pictures("train/{c}/images/{c}_{i}.png", TRAIN) | pictures("test/images/test_{n}.png", UNUSED)
TINY_IMAGENET |= pictures("val/images/val_{n}.png", VAL) | {"wnids.txt": b"red\ngreen\nblue\n"}
for k, name in enumerate(NAMES):
    TINY_IMAGENET |= table(f"train/{name}/{name}_boxes.txt", "", "{c}_{i}.png\t{half}\t0\t7\t7", TRAIN[k::3])
TINY_IMAGENET |= table("val/val_annotations.txt", "", "val_{n}.png\t{c}\t0\t{half}\t7\t7", VAL)
ALL_CLASSES = pictures("{c}/{i}.png", TRAIN, TEST)
UPLOADS = {
    "export.csv": "\n".join(
        ["annotation_id,annotator,choice,id,image,lead_time"]
        + [f"{i},1,{NAMES[i % 3]},{(i + 7) % 18},/data/upload/1/{i * 7919:08x}-{i}.png,{i}.5" for i in TRAIN]
    ).encode()
}
TASKS = [
    {"id": 17 - i, "data": {"image": f"/data/upload/1/0a1b2c3d-{i}.png"}, "annotations": [{"result": [result]}]}
    for i in TRAIN
    for result in [{"type": "choices", "value": {"choices": [NAMES[i % 3]]}}]
]

READ = {
    "a competition": case(
        COMPETITION | table("sample_submission_v2.csv", "id_code,diagnosis", "b{i},{half}", UNUSED),
        names=DIGITS,
        says="30 pictures with no label: test_images/b300.png",
    ),
    "sample answers by another name": case(
        COMPETITION | table("answers.csv", "id_code,diagnosis", "b{i},0", UNUSED), names=DIGITS, says="answers.csv"
    ),
    "a test table without the label's column": case(
        pictures("images/{i}.png", TRAIN, UNUSED)
        | table("train.csv", "id,category,label", "{i},{half},{c}", TRAIN)
        | table("test.csv", "id,category", "{i},{half}", UNUSED)
    ),
    "the same names in each split's folder": case(
        pictures("{split}_imgs/{n}.png", TRAIN, TEST)
        | table("Training_set.csv", "id,breed", "{n},{c}", TRAIN)
        | table("Testing_set.csv", "id,breed", "{n},{c}", TEST),
        TRAIN,
        TEST,
    ),
    "a table over folders of batches": case(
        pictures("images_00{half}/{i}.png", TRAIN) | table("data.csv", "file,grade", "{i}.png,{c}", TRAIN)
    ),
    "a table over images/, beside docs/": case(
        pictures("images/{i}.png", TRAIN)
        | pictures("docs/{i}.png", UNUSED)
        | table("data.csv", "file,grade", "{i}.png,{c}", TRAIN)
    ),
    "doubled split folders": case(
        pictures("seg_{split}/seg_{split}/{c}/{n}.png", TRAIN, TEST) | pictures("seg_pred/seg_pred/{n}.png", UNUSED),
        TRAIN,
        TEST,
        says="seg_pred",
    ),
    "splits run together": case(pictures("{split}set/images/{c}/{n}.png", TRAIN, VAL), TRAIN, VAL),
    "training, validation and evaluation": case(
        pictures("Training/{c}/{n}.png", TRAIN)
        | pictures("Validation/{c}/{n}.png", VAL)
        | pictures("Evaluation/{c}/{n}.png", TEST),
        TRAIN,
        VAL,
        TEST,
    ),
    "unlabelled test pictures in a folder": case(
        pictures("train/{c}/{n}.png", TRAIN) | pictures("test1/unknown/{n}.png", UNUSED), says="test1/unknown/0.png"
    ),
    "a copy inside itself": case(CLASSES | pictures("flowers/{c}/{i}.png", TRAIN), says="18 pictures in a second copy"),
    "a copy of one class": case(CLASSES | pictures("{c} - Copy/{i}.png", TRAIN[::3]), says="red - Copy"),
    "a backup beside it": case(pictures("data/{c}/{i}.png", TRAIN) | pictures("backup/{c}/{i}.png", TRAIN)),
    **{
        f"a split column {head}": case(
            pictures("{i}.png", TRAIN, held) | table("a.csv", f"fname,kind,{head}", "{i}.png,{c}," + cell, TRAIN, held),
            TRAIN,
            held,
        )
        for head, cell, held in [
            ("is_valid", "{held}", VAL),
            ("usage", "{split}ing", TEST),
            ("isTest", "{held:d}", TEST),
        ]
    },
    "splits inside classes": case(pictures("{c}/{split}/{n}.png", TRAIN, TEST), TRAIN, TEST),
    "a test folder inside classes": case(CLASSES | pictures("{c}/test/{n}.png", TEST), TRAIN, TEST),
    "splits in file names": case(pictures("{c}/{split}_{n}.png", TRAIN, TEST), TRAIN, TEST),
    "a table of splits beside class folders": case(
        ALL_CLASSES | table("meta.csv", "file,usage", "{i}.png,{split}", TRAIN, TEST), TRAIN, TEST
    ),
    "lists of splits without extensions": case(
        pictures("images/{c}/{i:05d}.png", TRAIN, TEST, UNUSED)
        | table("meta/train.txt", "", "{c}/{i:05d}", TRAIN)
        | table("meta/test.txt", "", "{c}/{i:05d}", TEST),
        TRAIN,
        TEST,
        says="6 pictures in no list",
    ),
    "lists of paths and class numbers": case(
        pictures("train/{c}/my {i}.png", TRAIN)
        | pictures("val/{i}.png", VAL)
        | table("train.txt", "", "{c}/my {i}.png {k}", TRAIN)
        | table("val.txt", "", "{i}.png {k}", VAL),
        TRAIN,
        VAL,
    ),
    "splits in JSON": case(
        ALL_CLASSES
        | {"s.json": json.dumps({"train": [f"{i}.png" for i in TRAIN], "test": [f"{i}.png" for i in TEST]}).encode()},
        TRAIN,
        TEST,
    ),
    "Tiny ImageNet": case(TINY_IMAGENET, TRAIN, VAL, says="test/images/test_0.png"),
    "a table for the test folder only": case(
        pictures("Train/0000{k}/{n}.png", TRAIN)
        | pictures("Test/{i}.png", TEST)
        | table("Test.csv", "Width,ClassId,Path", "8,{k},Test/{i}.png", TEST),
        TRAIN,
        TEST,
        names=["00000", "00001", "00002"],
    ),
    "a table for the training folder only": case(
        pictures("{split}/{c}/{i}.png", TRAIN, VAL) | table("train.csv", "file,label", "{i}.png,{k}", TRAIN),
        TRAIN,
        VAL,
        names=DIGITS,
    ),
    "a column for each class": case(
        pictures("{split}/{n}.png", TRAIN, VAL)
        | table("train/_classes.csv", "filename, red, green, blue", "{n}.png, {hot}", TRAIN)
        | table("val/_classes.csv", "filename, red, green, blue", "{n}.png, {hot}", VAL),
        TRAIN,
        VAL,
    ),
    "a column for each class, one of them train": case(
        pictures("{i}.png", TRAIN, VAL) | table("a.csv", "id,bus,train,car,is_valid", "{i},{hot},{held}", TRAIN, VAL),
        TRAIN,
        VAL,
        names=["bus", "train", "car"],
    ),
    "Label Studio's CSV": case(FLAT | UPLOADS),
    "Label Studio's JSON": case(FLAT | {"export.json": json.dumps(TASKS).encode()}),
    "metadata.jsonl": case(
        pictures("{split}/{n}.png", TRAIN, TEST)
        | table("train/metadata.jsonl", "", '{{"file_name": "{n}.png", "label": "{c}", "text": "a {i}"}}', TRAIN)
        | table("test/metadata.jsonl", "", '{{"label": "{c}", "file_name": "{n}.png"}}', TEST),
        TRAIN,
        TEST,
    ),
    "metadata.csv": case(
        pictures("train/sub/{n}.png", TRAIN) | table("train/metadata.csv", "file_name,label", "sub/{n}.png,{c}", TRAIN)
    ),
    "masks inside classes": case(
        pictures("{c}/images/{i}.png", TRAIN) | dict.fromkeys(pictures("{c}/masks/{i}.png", TRAIN), MASK),
        says="18 pictures of masks",
    ),
    "masks by their looks": case(
        pictures("{c}/images/{i}.png", TRAIN) | dict.fromkeys(pictures("{c}/lungs/{i}.png", TRAIN), MASK)
    ),
    "masks beside classes": case(
        pictures("images/{c}/{i}.png", TRAIN) | dict.fromkeys(pictures("masks/{c}/{i}.png", TRAIN), MASK)
    ),
    "masks by their file names": case(CLASSES | dict.fromkeys(pictures("{c}/{i}_mask.png", TRAIN), MASK)),
    "a split that is still packed": case(
        pictures("train/{c}/{n}.png", TRAIN)
        | {"test.zip": zipped({f"{NAMES[i % 3]}/{i - 201}.png": marked(i) for i in TEST})},
        TRAIN,
        TEST,
    ),
    "half unpacked": case(
        dict(sorted(CLASSES.items())[:9]) | {"all.tar": tarred(dict(sorted(CLASSES.items())))}, says="only 9 of its 18"
    ),
    "unpacked, and then weeded": case(
        CLASSES | {"all.zip": zipped(pictures("{c}/{i}.png", UNUSED) | CLASSES)}, says="all.zip"
    ),
    # These only look like the above.
    "vehicles": named(["bus", "car", "train"]),
    "vehicles by year": named(["bus", "car", "train"], "{c}/202{half}/{n}.png"),
    "ImageNet's names": named(["bullet_train", "test_tube", "hotdog"], "{c}/side{half}/{n}.png"),
    "documents": named(["valid", "invalid", "expired"]),
    "faces": named(["mask", "no_mask", "mask_worn_wrongly"]),
    "clothes": named(["masks", "hats", "gloves"]),
    "classes called parts, in splits": case(
        pictures("{split}/{c}/{n}.png", TRAIN, TEST, names=["part1", "part2", "part3"]),
        TRAIN,
        TEST,
        names=["part1", "part2", "part3"],
    ),
    "a run among the classes": case(
        CLASSES | pictures("runs/a/private/{i}.png", UNUSED) | {"runs/a/config.json": b'{"run_format": 2}'}
    ),
    "a column that is not used": case(
        FLAT | table("a.csv", "file,label,site", "{i}.png,{c},s{half}", TRAIN), says="these columns: site"
    ),
    "lists with longer names": case(
        ALL_CLASSES | table("trainlist01.txt", "", "{i}.png", TRAIN) | table("testlist01.txt", "", "{i}.png", TEST),
        TRAIN,
        TEST,
    ),
    "splits deeper in JSON": case(
        ALL_CLASSES
        | {"m.json": json.dumps({"v": 1, "splits": {"train": [*FLAT], "test": [*pictures("{i}.png", TEST)]}}).encode()},
        TRAIN,
        TEST,
    ),
    "classes with two views": named(NAMES, "{c}/view {half}/{n}.png"),
    "classes with the same sub-folders": case(
        {f"{NAMES[i % 3]}/{['with', 'without'][i // 9]}_mask/{i % 9}.png": marked(i) for i in TRAIN}, TRAIN
    ),
    "classes called as splits, in splits": case(
        pictures("{split}/{c}/{n}.png", TRAIN, TEST, names=["train", "valid", "test"]),
        TRAIN,
        TEST,
        names=["train", "valid", "test"],
    ),
    "labels of several words": case(
        FLAT | table("a.csv", "file,labels", "{i}.png,{c}", TRAIN, names=["sea lion", "lion", "mountain lion"]),
        names=["sea lion", "lion", "mountain lion"],
    ),
    "credits": case(
        CLASSES | table("credits.csv", "file,author,license,width", "{i}.png,A{half},CC{half},8", TRAIN),
        says="Took no labels or splits from credits.csv",
    ),
    "a table that repeats the folders": case(CLASSES | table("a.csv", "file,k,noisy", "{i}.png,{k},{half}", TRAIN)),
    "captions": case(CLASSES | table("metadata.jsonl", "", '{{"file_name": "{c}/{i}.png", "text": "a {i}"}}', TRAIN)),
    "ids beside their web addresses": case(
        pictures("p{i}.png", TRAIN) | table("a.csv", "id,url,label", "p{i},https://example.org/x{i}.jpg,{c}", TRAIN)
    ),
    "a legend of the classes": case(CLASSES | {"classes.csv": b"id,label\n0,blue\n1,green\n2,red\n"}),
    "a log": case(CLASSES | table("val_log.csv", "epoch,lr", "{i},0.{half}1", TRAIN[:12])),
    "sorted by hand from an archive": case(
        pictures("{c}/{i}.png", TRAIN) | {"train.zip": zipped(pictures("{i}.png", UNUSED, TRAIN))}
    ),
    "notes": case(CLASSES | {"README.txt": b"Colours.\nSee red/0.png.\nBy us.\n", "train.txt": b"1 0.5\n2 0.4\n"}),
}


@pytest.mark.parametrize("name", READ)
def test_it_is_read_rightly(tmp_path, name):
    files, ranges, names, says, flags = READ[name]
    reading = read(tmp_path, files, **flags)
    assert_right(reading, *ranges, names=names)
    assert says in " ".join(reading.left_out)


TWO_WAYS = pictures("site {half}x/{i}.png", TRAIN) | table("a.csv", "file,finding", "{i}.png,{c}", TRAIN)
SEVERAL = ["rust", "scab", "rust scab"]


def with_column(head, cells):
    rows = [f"{i}.png,{NAMES[i % 3]},{cells[i > 11]}" for i in TRAIN]
    return {"a.csv": "\n".join([f"file,label,{head}", *rows]).encode()}


REFUSED = {  # with the flags that then read it
    "labels in file names": case(
        pictures("train/{c}.{n}.png", TRAIN) | pictures("test1/{n}.png", UNUSED), says="never taken from file names"
    ),
    "batches": case(pictures("batch_{half}/{i}.png", TRAIN), says="no labelled pictures"),
    "classes in batches": case(pictures("batch_{half}/{c}/{i}.png", TRAIN), says="class-depth 1.*2", class_depth=2),
    "splits in another language": case(
        pictures("entrenamiento/{c}/{n}.png", TRAIN) | pictures("prueba/{c}/{n}.png", TEST), says="name them train"
    ),
    "more of the data inside it": case(
        CLASSES | pictures("flowers/{c}/{i}.png", UNUSED), says="flowers/ is a class or more of the data"
    ),
    "a test folder among classes": case(CLASSES | pictures("test/{n}.png", UNUSED), says="test/ is a split or a class"),
    "a class called test": case(
        pictures("{c}/{n}.png", TRAIN, names=["quiz", "test", "essay"]),
        names=["quiz", "test", "essay"],
        says="class-depth 1",
        class_depth=1,
    ),
    "figures beside the classes' folder": case(
        pictures("pets/{c}/{n}.png", TRAIN) | pictures("docs/{n}.png", UNUSED[:2]), says="holds the", class_depth=2
    ),
    "figures beside the splits' folder": case(
        pictures("pets/{split}/{c}/{n}.png", TRAIN, TEST) | pictures("docs/{n}.png", UNUSED),
        TRAIN,
        TEST,
        says="whole data set",
        class_depth=3,
    ),
    "a table against the folders": case(TWO_WAYS, says="class-depth 1.*label-column.*finding", label_column="finding"),
    "the folders against a table": case(
        CLASSES | table("a.csv", "file,sky", "{i}.png,{half}", TRAIN), says="class-depth 1", class_depth=1
    ),
    "a few corrections": case(CLASSES | {"fixes.csv": b"file,label\n0.png,blue\n"}, says="fixes.csv", class_depth=1),
    "validation labels of another kind": case(
        pictures("train/{c}/{i}.png", TRAIN)
        | pictures("val/{i}.png", VAL)
        | table("val.csv", "file,label", "{i}.png,{k}", VAL),
        says="No column of val.csv",
    ),
    "patients": case(
        pictures("886{half}/{k}/{i}.png", TRAIN), names=DIGITS, says="class-depth 1.*class-depth 2", class_depth=2
    ),
    "splits of equal size by other names": case(
        pictures("trn/{c}/{n}.png", TRAIN[:2]) | pictures("tst/{c}/{n}.png", TEST[:2]), says="name them train"
    ),
    **{
        f"a column {head} that may be a split": case(
            FLAT | with_column(head, cells),
            says="split-column ''",
            split_column="",
        )
        for head, *cells in [("mode", "tr", "te"), ("group", "", "test"), ("usage", 1, 0), ("covid_test", 0, 1)]
    },
    "lists that divide the pictures": case(
        CLASSES | table("learn.txt", "", "{i}.png", TRAIN[:12]) | table("exam.txt", "", "{i}.png", TRAIN[12:]),
        says="divide the pictures",
        split_column="",
    ),
    "two columns": case(
        FLAT | table("a.csv", "file,kind,place", "{i}.png,{c},{half}", TRAIN), says="kind.*place", label_column="kind"
    ),
    "two columns without headings": case(
        FLAT | table("a.csv", "", "{i}.png,{half},{c}", TRAIN), says="label-column", label_column="3"
    ),
    "captions only": case(FLAT | table("metadata.csv", "file_name,text", "{i}.png,a {i}", TRAIN), says="if any"),
    **{
        f"several labels as {names[2]}": case(
            FLAT | table("a.csv", "file,labels", '{i}.png,"{c}"', TRAIN, names=names),
            names=names,
            says="looks like several labels",
            label_column="labels",
        )
        for names in (SEVERAL, ["a", "c", "a|b"], ["['a']", "['b']", "['a', 'c']"])
    },
    "several ticks": case(FLAT | table("a.csv", "id,a,b,c,d", "{i},{hot},{half}", TRAIN), says="several labels"),
    "row numbers, and names that fit nothing": case(
        FLAT | table("a.csv", "id,image,label", "{i},scan-{half}{i}x.png,{c}", TRAIN),
        says="column id .* or image",
        file_column="id",
    ),
    "row numbers, inside a wrapping folder": case(
        pictures("all/{i}.png", TRAIN) | table("all/a.csv", "id,image,kind", "{i},scan-{half}{i}x.png,{c}", TRAIN),
        says="column id .* or image",
    ),
    "two columns of numbers": case(
        FLAT | {"a.csv": "\n".join(["a,b,label", *(f"{17 - i},{i},{NAMES[i % 3]}" for i in TRAIN)]).encode()},
        says="file-column",
        file_column="b",
    ),
    "two columns of splits": case(
        pictures("{i}.png", TRAIN, TEST)
        | table("a.csv", "file,label,a,b", "{i}.png,{c},{split},{split}", TRAIN[1:], TEST)
        | {"b.csv": b"file,label,a,b\n0.png,red,train,test\n1.png,green,train,train\n201.png,red,test,train"},
        TRAIN,
        TEST,
        says="split-column",
        split_column="a",
    ),
    "a column that is no split": case(
        FLAT | table("a.csv", "file,label,set", "{i}.png,{c},{half}", TRAIN), says="split-column ''", split_column=""
    ),
    "splits by ids of another table": case(
        pictures("{c}/p{i}.png", TRAIN) | table("train_test_split.txt", "", "{i} {half}", TRAIN),
        says="seems to hold the splits",
        split_column="",
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_and_a_flag_chooses(tmp_path, name):
    files, ranges, names, says, flags = REFUSED[name]
    with pytest.raises(UserError, match=says) as refusal:
        read(tmp_path, files)
    assert "\n" not in str(refusal.value)
    if flags:
        assert all(f"--input.{flag.replace('_', '-')}" in str(refusal.value) for flag in flags)
        assert_right(read(tmp_path, {}, **flags), *ranges, names=names)


def test_a_combination_is_one_class_in_any_order(tmp_path):
    files = FLAT | table("a.csv", "file,tags", "{i}.png,{c}", TRAIN, names=["scab rust", "healthy", "rust scab"])
    with pytest.raises(UserError, match="several labels"):
        read(tmp_path, files)
    assert_right(read(tmp_path, {}, label_column="tags"), TRAIN, names=["rust scab", "healthy", "rust scab"])


def test_it_says_where_the_labels_came_from(tmp_path):
    assert read(tmp_path / "a", COMPETITION).labels_from == "the column diagnosis of train.csv"
    expected = "the folders' names, and the column 2 of val/val_annotations.txt"
    assert read(tmp_path / "b", TINY_IMAGENET).labels_from == expected


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        *((CLASSES, {flag: "a"}) for flag in ("file_column", "label_column", "split_column")),
        *((COMPETITION, {flag: "a"}) for flag in ("file_column", "label_column", "split_column")),
        (CLASSES, {"class_depth": 2}),
        (CLASSES, {"class_depth": 0}),
        (CLASSES, {"split_column": ""}),
        (COMPETITION, {"class_depth": 1, "label_column": "diagnosis"}),
        (READ["credits"][0], {"file_column": "file"}),
        (READ["credits"][0], {"split_column": ""}),
        ({"data_batch_1.bin": bytes(3073)}, {"class_depth": 1}),
    ],
)
def test_a_flag_with_nothing_to_act_on_is_refused(tmp_path, files, flags):
    with pytest.raises(UserError, match=re.escape(f"--input.{min(flags).replace('_', '-')}")):
        read(tmp_path, files, **flags)
    with pytest.raises(UserError, match="nothing to act on"):
        locate("shapes", Input(**flags))


def test_the_stamp_changes_with_the_evidence_and_the_flags_only(tmp_path):
    def stamp(files, **flags):
        return locate(str(write(tmp_path, files)), Input(**flags)).stamp

    first = stamp(TINY_IMAGENET)
    assert stamp({"notes.txt": b"Ran 3 epochs.\n", "config.json": b'{"seed": 1}'}, split_seed=1) == first
    flags = [{"file_column": "1"}, {"label_column": "1"}, {"split_column": "1"}, {"class_depth": 1}]
    others = [stamp({}, **flag) for flag in flags] + [stamp({"val/val_annotations.txt": b"val_2.png\tblue\n"})]
    assert len({first, *others}) == 6
