import os
import select
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest

from alexnet_jax.data import reader
from alexnet_jax.data.reader import Reader, stored_picture
from alexnet_jax.errors import UserError
from tests.feed.pictures import coordinates, raw_split

IMAGES, EXAMPLES = np.stack([coordinates(i) for i in range(6)]), np.arange(6)


@pytest.fixture
def split(tmp_path):
    return raw_split(tmp_path, IMAGES, 12)


def reader_of(split, workers):
    return closing(Reader(split, images=6, buffer_bytes=IMAGES.size, workers=workers))


def read(reader):
    return reader.read(stored_picture, EXAMPLES, EXAMPLES, EXAMPLES * IMAGES[0].size).reshape(IMAGES.shape)


def workers_of(split):
    living = [child for child in psutil.Process().children() if child.status() != psutil.STATUS_ZOMBIE]
    return [child for child in living if str(split.path) in child.cmdline()]


def test_workers_start_once_a_job_proves_large_and_closing_leaves_nothing(split, monkeypatch):
    with reader_of(split, None) as small:
        np.testing.assert_array_equal(read(small), IMAGES)
        assert not workers_of(split)
    monkeypatch.setattr(reader, "cores", lambda: 2)
    monkeypatch.setattr(reader, "SMALL_JOB_SECONDS", 0.001)
    files = psutil.Process().num_fds()
    with reader_of(split, None) as large:
        assert any(read(large).any() and len(workers_of(split)) == 2 for _ in range(5000))
        np.testing.assert_array_equal(read(large), IMAGES)
    assert not workers_of(split) and psutil.Process().num_fds() <= files


def test_a_worker_outlasts_the_trainers_signals_and_reports_damage_and_its_own_death(split):
    with reader_of(split, 1) as reading:
        read(reading)
        (worker,) = workers_of(split)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            worker.send_signal(number)
        np.testing.assert_array_equal(read(reading), IMAGES)
        split.path.write_bytes(b"cut short")
        with pytest.raises(UserError, match=r"is damaged, in train\.records"):
            read(reading)
        worker.kill()
        for _ in range(3):
            with pytest.raises(UserError, match="A loader worker was killed"):
                read(reading)


def test_workers_that_cannot_start_or_find_the_pack_say_so_in_one_line(split, monkeypatch):
    split.path.unlink()
    with reader_of(split, 1) as reading, pytest.raises(UserError, match=r"Cannot read .*train\.records: No such file"):
        read(reading)
    monkeypatch.setattr(subprocess, "Popen", start := Mock(side_effect=OSError(24, "Too many open files")))
    monkeypatch.setattr(reader, "PIECE_IMAGES", 1)
    with reader_of(split, 3) as reading, pytest.raises(UserError, match="Cannot start 3 loader workers: Too many"):
        read(reading)
    start.assert_called_once()


def test_closing_does_not_wait_for_the_rest_of_a_slow_batch(split):
    def slow(split, example, _):
        begun.set(), seen.append(example), time.sleep(0.01)
        return IMAGES[0]

    begun, seen, many = threading.Event(), [], np.zeros(256, int)
    with closing(Reader(split, images=256, buffer_bytes=IMAGES.size, workers=0)) as reading:
        futures = reading.ahead(lambda _: reading.read(slow, many, many, many), range(9))
        next(futures), begun.wait()
    assert 0 < len(seen) < 256


UNGUARDED = """
import sys, numpy as np, psutil
from pathlib import Path
from unittest.mock import Mock
from alexnet_jax.data.pack import Split
from alexnet_jax.data.reader import Reader, stored_picture

records, first = Path(sys.argv[1]), np.zeros(1, int)
split = Split(records, np.load(records.with_name("rows.npy")), first, 12, b"", [])
reader = Reader(split, images=1, buffer_bytes=720, workers=1)
reader.read(stored_picture, first, first, first)
(worker,) = psutil.Process().children()
maps = [part.path for part in worker.memory_maps()] if sys.platform == "linux" else []
print([path for path in maps if "jaxlib" in path or "/dev/shm" in path], flush=True)
input()
"""


def test_a_script_needs_no_main_guard_and_its_worker_ends_when_it_is_killed(split, tmp_path):
    np.save(tmp_path / "rows.npy", split.rows)
    (tmp_path / "script.py").write_text(UNGUARDED)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, tmp_path / "script.py", split.path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as trainer:
        assert trainer.stdout.readline() == b"[]\n"
        trainer.kill()
        assert select.select([trainer.stdout], [], [], 30)[0]  # the pipe ends when the worker, which shares it, does
        assert trainer.stdout.read() == b""
