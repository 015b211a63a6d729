import grain
import numpy as np
import pytest

from alexnet_jax.data.crops import Crop
from alexnet_jax.data.memory import in_memory_split, is_in_memory, open_in_memory, short_side
from alexnet_jax.errors import UserError
from alexnet_jax.feed.place import choose_place
from tests.data.miniatures import encoded, load, views, write
from tests.feed.pictures import coordinates, feed_of, on, take

IMAGES, LABELS = np.random.default_rng(0).integers(0, 256, (12, 10, 14, 3), np.uint8), np.arange(12) // 4
ELEMENTS = [{"image": image, "label": int(label)} for image, label in zip(IMAGES, LABELS, strict=True)]
CROP = Crop("random", 6, 8)


def source(elements=ELEMENTS):
    return grain.MapDataset.source(elements)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    files = {f"{LABELS[i]}/{i:02d}.png": encoded(image) for i, image in enumerate(IMAGES)}
    return load(write(tmp_path_factory.mktemp("data"), files), resize=8, val_fraction=0.0)


@pytest.mark.parametrize(
    ("data", "place"), [((IMAGES, LABELS), "host"), ((IMAGES, LABELS), "device"), (source(), "host")]
)
def test_data_in_memory_is_read_as_a_raw_pack_of_the_same_pictures(packed, data, place):
    opened = open_in_memory(data, resize=8, classes=None)
    assert is_in_memory(data) and short_side(data) == 10
    assert (opened.classes, opened.mean, opened.std, opened.path) == (packed.classes, packed.mean, packed.std, None)
    ours, packs = opened.splits["train"], packed.splits["train"]
    np.testing.assert_array_equal(views(ours), views(packs))
    batches = [take(feed_of(split, batch=8, place=place, workers=None), CROP, range(4)) for split in (ours, packs)]
    np.testing.assert_equal(*batches)


def test_arrays_are_not_copied_and_their_fingerprint_follows_their_content(tmp_path):
    def fingerprint(data, classes=None):
        return open_in_memory(data, resize=10, classes=classes).fingerprint

    assert np.shares_memory(in_memory_split((IMAGES, LABELS), resize=10, classes=3).stored(5), IMAGES)
    alike = [(IMAGES, LABELS), [np.asfortranarray(IMAGES), LABELS.tolist()], source()]
    assert len(set(map(fingerprint, alike))) == 1
    others = [(IMAGES, LABELS), (IMAGES ^ 1, LABELS), (IMAGES, LABELS[::-1]), (IMAGES.reshape(12, 14, 10, 3), LABELS)]
    assert len({*map(fingerprint, others), fingerprint((IMAGES, LABELS), classes=5)}) == 5
    assert not any(map(is_in_memory, (tmp_path, "shapes", None)))


@pytest.mark.parametrize("data", [(IMAGES, LABELS), source()], ids=["arrays", "grain"])
def test_a_subset_keeps_its_images_and_their_names(data):
    part = in_memory_split(data, resize=10, classes=None).subset(np.array([9, 2]))
    assert (part.name(0), part.labels.tolist()) == ("image 9", [2, 0])
    np.testing.assert_array_equal(views(part), IMAGES[[9, 2], :, 2:12])


def test_a_grain_sets_random_maps_draw_in_each_epoch_and_its_other_keys_reach_the_batch():
    def drawn(number, rng):  # a local function, which cannot be pickled
        image = coordinates(number, 8, rng.integers(8, 30))
        return {"image": image, "label": number, "noise": rng.random(2), "file": "text"}

    split = in_memory_split(grain.MapDataset.range(12).random_map(drawn, seed=0), resize=8, classes=None)
    unbroken = take(feed_of(split, batch=6), CROP, range(8))
    assert unbroken.keys() == {"image", "label", "noise"} and len(np.unique(unbroken["noise"])) == 8 * 6 * 2
    np.testing.assert_array_equal(unbroken["image"][..., 0, 0, 0], unbroken["label"])
    resumed = take(feed_of(split, on(6), batch=6, workers=3), CROP, range(3, 8))
    np.testing.assert_equal(resumed, {key: values[3:] for key, values in unbroken.items()})
    assert choose_place("auto", split, on(), stripes=1, reserved_bytes=0) == "host"
    with pytest.raises(UserError, match="its place is auto or host"):
        choose_place("device", split, on(), stripes=1, reserved_bytes=0)


@pytest.mark.parametrize(
    ("later", "message"),
    [({"label": 3}, "the label 3"), ({"weight": 0.5}, "float64 in element"), ({"weight": [1, 1]}, "Make them alike")],
)
def test_a_later_epoch_of_a_grain_set_is_checked_too(later, message):
    data = source().map_with_index(lambda index, element: element | {"weight": 1} | (later if index >= 12 else {}))
    with pytest.raises(UserError, match=message):
        take(feed_of(in_memory_split(data, resize=8, classes=3), batch=12), CROP, range(2))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (IMAGES, "not this ndarray"),
        ((IMAGES / 255, LABELS), r"must be uint8 .* not float64"),
        ((IMAGES.transpose(0, 3, 1, 2), LABELS), r"\(N, height, width, 3\), not uint8 \(12, 3, 10, 14\)"),
        ((IMAGES[:0], LABELS[:0]), r"not uint8 \(0, "),
        (([IMAGES[0], IMAGES[1, :5]], [0, 1]), "differ in shape"),
        ((IMAGES, LABELS[:5]), r"shaped \(12,\), not int64 \(5,\)"),
        ((IMAGES, LABELS / 1), "not float64"),
        ((IMAGES, LABELS - 1), "the label -1"),
        ((IMAGES, LABELS + 1), "the label 3, but 3 classes"),
        (source().repeat(), "without repeat"),
        (source().filter(lambda element: element["label"] < 2), "element 8 of the data is NoneType"),
        (source().batch(2), r"element 0 of the data must be uint8 .* \(2, 10, 14, 3\)"),
        (source([{"x": 1}]), r"is \['x'\]"),
        (source().map(lambda element: element | {"label": "cat"}), "must be one integer"),
        (source().map(lambda element: element | {"more": {"a": 1}}), "'more' in element 0"),
    ],
)
def test_data_of_the_wrong_form_is_refused_in_one_line(data, message):
    with pytest.raises(UserError, match=message):
        open_in_memory(data, resize=8, classes=3)
