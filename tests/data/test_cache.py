"""The cache: private, no larger after an edit, never short of what a run needs, and sound without locks."""

import errno
import fcntl
import os
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import pytest

from alexnet_jax.config import Input
from alexnet_jax.data import cache, packing
from alexnet_jax.data.dataset import open_evaluation, reopen_dataset
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic, cache_folder, remove_partial
from tests.data.miniatures import assert_labels_match_pixels, classes, counts, encoded, load, noise, picture, write

OLD_PACK = Path(__file__).parent / "fixtures/pack"
PROGRAM = f"programs/jit_step-{'a' * 64}-cache"
OLD_NAME = f"data-8-{'0' * 16}-{'1' * 16}"


@pytest.fixture(autouse=True)
def packs(tmp_path, monkeypatch):
    monkeypatch.setenv("ALEXNET_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/packs"


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data", classes(10))


@pytest.fixture
def run(tmp_path):
    (tmp_path / "runs/a").mkdir(parents=True)
    return tmp_path / "runs/a"


def add_photo(data, seed=99):
    return write(data, {f"red/new{seed}.png": picture("red", seed)})


def reopen(data, fingerprint, fields=None, resize=8, **options):
    return reopen_dataset(
        str(data), Input(**fields or {}), resize=resize, pack_dir=None, fingerprint=fingerprint, **options
    )


def test_edits_decode_only_what_is_new_and_leave_one_pack(data, packs, decoded):
    load(data, val_fraction=0.0)
    (data / "red/0.png").touch()
    load(data, val_fraction=0.0)
    (data / "red/1.png").rename(data / "red/renamed.png")
    path = load(add_photo(data), val_fraction=0.0).path
    assert decoded[30:] == ["red/new99.png"]
    assert list(packs.iterdir()) == [path]
    fresh = load(data, val_fraction=0.0, pack_dir=packs.parent / "fresh").path
    assert all(file.read_bytes() == (fresh / file.name).read_bytes() for file in path.glob("*.*"))


def test_packs_for_scoring_do_not_pile_up_either(data, packs, decoded):
    for seed in (97, 98, 99):
        open_evaluation(str(add_photo(data, seed)), resize=8)
    assert (len(decoded), len(list(packs.iterdir()))) == (33, 1)


def test_a_damaged_record_is_not_passed_on(data):
    with load(data).splits["train"].path.open("r+b") as records:
        records.write(b"\1" * 500)
    assert_labels_match_pixels(load(add_photo(data)))


def test_auto_and_jpeg_share_a_pack(tmp_path, packs, decoded):
    data = write(tmp_path / "data", {f"{c}/0.jpg": encoded(noise(120, 120, i), "JPEG") for i, c in enumerate("ab")})
    assert load(data, 100).path == load(data, 100, encoding="jpeg").path
    load(write(data, {"a/small.png": picture("red")}), 100)
    assert load(data, 100, encoding="jpeg").splits["train"].rows["jpeg"].all()
    assert (decoded[2:], len(list(packs.iterdir()))) == (["a/small.png"] * 2, 1)


def test_a_paused_run_goes_on_with_its_own_pack(data, run, capfd):
    first = load(data)
    path, fingerprint = first.path, first.fingerprint
    cache.hold(path, run)
    del first
    assert load(add_photo(data)).fingerprint != fingerprint
    assert reopen(data, fingerprint, trained_on=str(data)).path == path
    assert "has changed since the run began" in capfd.readouterr().err
    shutil.rmtree(data)
    assert reopen(data, fingerprint).path == path


def test_without_its_pack_a_run_packs_again_or_is_told_what_changed(data, packs, decoded):
    fingerprint, names = load(data).fingerprint, ("blue", "green", "red")
    shutil.rmtree(packs)
    assert reopen(data, fingerprint + "+validation", classes=names).fingerprint == fingerprint
    shutil.rmtree(packs)
    decoded.clear()
    with pytest.raises(UserError, match="new classes: pink"):
        reopen(write(data, {"pink/0.png": picture("red", 50)}), fingerprint, classes=names)
    assert not decoded
    shutil.rmtree(data / "pink")
    with pytest.raises(UserError, match=r"images have been added, removed.*an earlier release"):
        reopen(add_photo(data), fingerprint, classes=names)
    with pytest.raises(UserError, match="pack is gone, and so is its data"):
        reopen(data / "nowhere", fingerprint)


def test_another_source_must_hold_the_runs_images(data, tmp_path):
    fingerprint, copy = load(data).fingerprint, shutil.copytree(data, tmp_path / "elsewhere/data")
    assert reopen(copy, fingerprint, trained_on=str(data)).fingerprint == fingerprint
    with pytest.raises(UserError, match=r"trained on other images.*the run's pack"):
        reopen(add_photo(copy), fingerprint, trained_on=str(data))


def test_a_run_of_format_1_finds_its_pack(data, packs):
    old = shutil.copytree(OLD_PACK, packs / OLD_NAME)
    assert reopen(data, "ad13f63ac2ea5bf6b39422703e2d054b", {"encoding": "jpeg", "val_fraction": 0.5}).path == old


@pytest.mark.parametrize("case", ["crossing", "own splits", "deep"])
def test_a_run_of_format_1_gets_its_split_again_without_its_pack(tmp_path, case):
    """The fingerprints are those that format 1 gave these files."""
    files, fingerprint, expected = format_1_cases()[case]
    data = write(tmp_path / "data", files)
    dataset = reopen(data, fingerprint, {"val_fraction": 0.5})
    assert (counts(dataset), dataset.levels) == (expected, None)
    assert load(data, val_fraction=0.5).fingerprint != fingerprint


def format_1_cases():
    """Uncompressed, so that no library's version has a say in the bytes."""

    def grey(seed, most=255):
        pixels = bytes((seed * 37 + i * i * (seed + 3)) % 16 for i in range(64 * (1 + (most > 255))))
        return b"P5 8 8 %d\n" % most + pixels

    def each(pattern, count, most=255, distinct=99):
        return {pattern % (c, i): grey(i % distinct + 7 * n, most) for n, c in enumerate("ab") for i in range(count)}

    return {
        "crossing": (each("%s/%d.pgm", 6, distinct=3), "eb4f8aa2c3e5ec05709ec448934f6732", {"train": 6, "val": 6}),
        "own splits": (
            each("train/%s/%d.pgm", 3) | each("val/%s/%d.pgm", 4),
            "4c8fbec29b4d999c468094df365a6437",
            {"train": 6, "val": 8},
        ),
        "deep": (each("%s/%d.pgm", 2, 65535), "884c9fbbcbaf8b3ffb1beecaeb3857d6", {"train": 2, "val": 2}),
    }


def test_clean_removes_only_what_nobody_needs(data, packs, run, alexnet):
    held, spare, in_use = load(data).path, load(data, 6).path, load(data, 4)
    cache.hold(held, run)
    old = shutil.copytree(OLD_PACK, packs / OLD_NAME)
    write(packs.parent, {PROGRAM: b"x", "downloads/by hand.tar": b"x"})
    assert str(run) in alexnet("cache") and spare.exists()
    removed = alexnet("cache", "--clean", "--json")["removed"]
    assert [entry["path"] for entry in removed] == [str(spare), str(packs.parent / "programs")]
    assert set(packs.iterdir()) == {held, in_use.path, old} and (packs.parent / "downloads/by hand.tar").exists()
    cache.release(held, run)
    assert [entry.path for entry in cache.clean()] == [held]


def test_a_general_folder_as_the_cache_loses_nothing(packs):
    mine = dict.fromkeys(["programs/mine/thesis.c", "programs/a.c", "downloads/film.partial", "packs/x/y"], b"x")
    folder = write(packs.parent, mine | {PROGRAM: b"x"})
    os.utime(folder / "downloads/film.partial", (0, 0))
    (folder / "programs").chmod(0o755)
    cache.clean()
    assert {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()} == set(mine)
    assert stat.S_IMODE((folder / "programs").stat().st_mode) == 0o755


def test_a_pack_of_other_settings_or_without_its_source_is_kept(data):
    other = load(data, split_seed=1).path
    newest = load(add_photo(data)).path
    shutil.rmtree(data)
    assert not cache.clean()
    data.mkdir()  # as where a disk is not mounted
    assert not cache.clean() and other.exists() and newest.exists()


def test_a_run_that_moved_holds_its_pack_until_it_finishes(data, run, alexnet):
    pack = load(data).path
    cache.hold(pack, run)
    moved = run.rename(run.with_name("b"))
    assert "not there now" in alexnet("cache", "--clean") and pack.exists()
    run.mkdir()  # another run takes its place, and finishes
    cache.hold(pack, run)
    cache.release(pack, run)
    copy = shutil.copytree(moved, run.with_name("c"))
    for folder in (moved, copy):
        cache.hold(pack, folder)
    cache.release(pack, copy)
    assert not cache.clean()
    cache.release(pack, moved)
    assert cache.clean() and not pack.exists()


def test_a_run_that_finished_on_another_host_needs_nothing_here(data, run, tmp_path):
    here, there = load(data).path, load(data, pack_dir=tmp_path / "another host").path
    for pack in (here, there):
        cache.hold(pack, run)
    hidden = here.rename(tmp_path / "out of its sight")
    cache.release(there, run)
    hidden.rename(here)
    assert [entry.path for entry in cache.clean()] == [here]


def test_a_pack_dir_keeps_whatever_is_not_ours(data, tmp_path, run, alexnet):
    shared = write(tmp_path / "shared [1]", {"notes.txt": b"x", f"{OLD_NAME}/mine.txt": b"x", ".a.partial/x": b"x"})
    ours, annotated, linked = (load(data, size, shared).path for size in (4, 6, 8))
    renamed = shutil.copytree(ours, shared / "my copy")
    write(annotated, {"README": b"x"})
    linked.symlink_to(linked.rename(tmp_path / "on another disk"))
    before = set(shared.rglob("*")) - {ours, *ours.rglob("*")}
    cache.hold(renamed, run)
    cache.release(renamed, run)
    alexnet("cache", "--clean", "--pack-dir", shared)
    assert set(shared.rglob("*")) == before and (linked / "pack.json").exists() and not list(run.iterdir())


def test_the_cache_is_private_and_a_pack_dir_is_not(data, packs, tmp_path):
    def mode(path):
        return stat.S_IMODE(path.stat().st_mode)

    umask = os.umask(0o022)
    try:
        for part in ("packs", "downloads", "programs"):  # as an earlier release left them
            (packs.parent / part).mkdir(parents=True)
        private, shared = load(data).path, load(data, pack_dir=tmp_path / "shared").path
    finally:
        os.umask(umask)
    assert {mode(path) for path in [private, *cache_folder().iterdir()]} == {0o700}
    assert [mode(path) for path in (packs.parent, shared, shared / "train.records")] == [0o755, 0o755, 0o644]


@pytest.mark.parametrize("locks", ["none", "local to each node"])
def test_processes_that_see_no_lock_do_not_damage_a_pack(data, packs, monkeypatch, locks):
    def flock(*arguments):
        if locks == "none":
            raise OSError(errno.ENOSYS, "Function not implemented")

    def together(*arguments):
        barrier.wait(30)
        return real(*arguments)

    barrier, real, name = Barrier(3), packing.encoded, cache.draft_name
    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(packing, "encoded", together)
    monkeypatch.setattr(cache, "draft_name", lambda origin: name(origin).replace(cache._host(), "elsewhere"))
    with ThreadPoolExecutor(3) as pool:
        datasets = list(pool.map(load, [data] * 3))
    assert {dataset.path for dataset in datasets} == set(packs.iterdir())
    for dataset in datasets:
        assert_labels_match_pixels(dataset)


def test_a_partial_file_is_found_whatever_its_name(tmp_path):
    writing = atomic(tmp_path / "photos [2024]")
    writing.__enter__().touch()
    remove_partial(tmp_path / "photos [2024]")
    assert not list(tmp_path.glob(".*"))
