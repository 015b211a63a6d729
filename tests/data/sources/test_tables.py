import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from alexnet_jax.config import Input
from alexnet_jax.data.sources.listing import File
from alexnet_jax.data.sources.meaning import meaning
from alexnet_jax.errors import UserError
from tests.damage import seeded
from tests.data.miniatures import assert_labels_match_pixels, classes, counts, load, picture, write, zipped
from tests.data.sources.marked import read

COLOURS = {"1": "red", "2": "green", "3": "red", "4": "blue"}
PICTURES = {f"images/{name}.png": picture(colour, int(name)) for name, colour in COLOURS.items()}


def table(head="file,label\n", row="{name}.png,{colour}\n", tail="") -> str:
    rows = (row.format(name=name, colour=colour, last=int(name) % 4 + 1) for name, colour in COLOURS.items())
    return head + "".join(rows) + tail


@pytest.mark.parametrize(
    "text",
    [
        table(),
        table(head=""),
        table("id,breed\n", "{name},{colour}\n"),
        table("Class , File Name\r\n", '"{colour}" , "images/{name}.png"\r\n'),
        table("sep=;\nMy photos;\n\nfile;label\n", "{name}.PNG;{colour}\n;\n", "Total;4\n"),
        table("path\twidth\tlabel\n", "C:\\Users\\me\\images\\{name}.png\t8\t{colour}\n"),
        table(",id,label\n", "{last},{name},{colour}\n"),
        table(",file,kind\n", "{last},{name}.png,{colour}\n"),
        table(tail="file,label\n1.png,red\n"),
        table("id,red,green,blue\n-,-,-,-\n", "").replace("-\n", "-\n1,1,0,0\n2,0,1,0\n3,1,0,0\n4,0,0,1\n"),
    ],
)
def test_a_table_as_people_write_it(tmp_path, text):
    dataset = load(write(tmp_path, PICTURES | {"labels.csv": text.encode()}))
    assert counts(dataset) == {"train": 4}
    assert_labels_match_pixels(dataset)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_accents(tmp_path, encoding):
    content = table().replace("red", "écarlate").encode(encoding)
    assert_labels_match_pixels(load(write(tmp_path, PICTURES | {"a.csv": content})), {"red": "écarlate"})


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_other_encodings_are_not_guessed_at(tmp_path, encoding):
    with pytest.raises(UserError, match="as CSV UTF-8"):
        load(write(tmp_path, PICTURES | {"a.csv": table().replace("red", "écarlate").encode(encoding)}))


def test_the_table_itself_or_an_archive_may_be_the_data(tmp_path):
    files = PICTURES | {"a.csv": table().encode()}
    write(tmp_path, files | {"old.csv": b"1.png,blue", "all.zip": zipped(files)})
    assert load(tmp_path / "a.csv").fingerprint == load(tmp_path / "all.zip").fingerprint
    with pytest.raises(UserError, match=r"a\.csv line 2.*old\.csv line 1"):
        load(tmp_path)


def test_splits_by_column_or_by_table(tmp_path):
    column = b"file,label,split\n1.png,red,train\n2.png,green,Train\n3.png,red,valid\n"
    assert counts(load(write(tmp_path / "a", PICTURES | {"a.csv": column}))) == {"train": 2, "val": 1}
    files = {"train/1.png": picture("red"), "train/2.png": picture("green"), "test/1.png": picture("green", 1)}
    files |= {"train.csv": b"1,red\n2,green", "test_labels.csv": b"1,green", "sample_submission.csv": b"1,x"}
    dataset = load(write(tmp_path / "b", files))
    assert counts(dataset) == {"train": 2, "test": 1}
    assert_labels_match_pixels(dataset)


def test_missing_pictures_are_counted_and_unlabelled_ones_are_named(tmp_path):
    text = table("file,label\ngone.png,red\n").replace("3.png,red", "3.png,")
    train = load(write(tmp_path, PICTURES | {"a.csv": text.encode()})).splits["train"]
    assert (len(train), train.skipped) == (3, ["gone.png"])
    assert "no label: images/3.png" in read(tmp_path, {}).left_out[0]


def test_an_edited_table_is_noticed(tmp_path):
    before = load(write(tmp_path, PICTURES | {"a.csv": table().encode()}))
    after = load(write(tmp_path, {"a.csv": table().replace("3.png,red", "3.png,blue").encode()}))
    assert before.fingerprint != after.fingerprint


def test_a_table_about_something_else_leaves_class_folders_alone(tmp_path):
    credits = "file,photographer\n" + "".join(f"{name},Ada\n" for name in classes())
    assert_labels_match_pixels(load(write(tmp_path, classes() | {"credits.csv": credits.encode()})))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (table("file,kind,place\n", "{name}.png,{colour},home\n"), "which column.*Head it 'label'"),
        (table(tail="1.png,green\n"), "red .* line 2, but green .* line 6"),
        (table().replace("3.png,red", "3.png,Red"), "line 4 has the label 'Red', .* line 2 has 'red'"),
        ("1.png,1\n2.png,2\n3.png,1.0\n", "line 3 has the label '1.0', .* line 1 has '1'"),
        (table().replace("3.png,red", "3.png,red\0"), "line 4 has a control character"),
        (table().replace("3.png,red", "3.png,#N/A"), "line 4 .* a missing value"),
        ("1.png,1\n2.png,2\n3.png,NA\n", "line 3 .* a missing value"),
        ("file,label,is_valid\n" + "1.png,red,0\n" * 10 + "2.png,green,?", r"line 12 has '\?' under is_valid"),
        (table().replace("3.png,red", "3.png,red, dark"), "line 4 has more cells"),
        (table("file,label,split\n", "{name}.png,{colour},0\n"), "line 2 has the split '0'"),
        (table(tail="5,red\n"), r"5 could be any of images/5\.jpg, images/5\.png"),
        ("file,label\nx.png,red\n", "names none of the pictures"),
    ],
)
def test_an_ambiguous_table_says_why(tmp_path, text, message):
    twins = {"images/5.jpg": picture("red"), "images/5.png": picture("red")}
    with pytest.raises(UserError, match=message):
        load(write(tmp_path, PICTURES | twins | {"a.csv": text.encode()}))


@seeded
@given(
    st.lists(st.text('ab,;"|é猫', min_size=1), min_size=2, max_size=5),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig"]),
)
def test_labels_survive_a_csv_writer(endings, separator, encoding):
    rows, text = [(f"{i}.jpg", f"{i}{ending}") for i, ending in enumerate(endings)], io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("file", "label"), *rows])
    written = File("a.csv", lambda: text.getvalue().encode(encoding), picture=False)
    listing = meaning([File(name, bytes) for name, _ in rows], [written], Input()).splits
    assert [(example.file.name, example.label) for example in listing["train"]] == rows
