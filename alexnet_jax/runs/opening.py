"""Opening a run's data, in whatever form it was given."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax

from alexnet_jax.config import Config, Input, Schedule, flag
from alexnet_jax.data.contents import Dataset
from alexnet_jax.data.dataset import open_dataset, open_validation, reopen_dataset
from alexnet_jax.data.memory import in_memory_split, is_in_memory, open_in_memory
from alexnet_jax.errors import UserError
from alexnet_jax.parallel.cluster import host_ids, wait_for_everyone
from alexnet_jax.store.folder import Record


def open_data(
    config: Config, resize: int, images: Any = None, classes: int | None = None, earlier: Record | None = None
) -> Dataset | None:
    """`images` if there are any, or else `config.data`: as the `earlier` run had it, if there is one."""
    if images is not None:
        _refuse_options_for_files(config.input)
        return open_in_memory(images, resize=resize, classes=classes)
    if config.data == "synthetic":
        return None
    data, input, pack_dir = str(config.data), config.input, config.pack_dir
    if earlier is None:
        return in_turn(partial(open_dataset, data, input, resize=resize, pack_dir=pack_dir))
    reopen = partial(reopen_dataset, data, input, resize=resize, pack_dir=pack_dir, fingerprint=earlier.fingerprint)
    return in_turn(partial(reopen, classes=earlier.classes, trained_on=earlier.config.data))


def with_validation(data: Dataset | None, val: Any, config: Config, resize: int) -> Dataset | None:
    if val is None:
        return data
    if data is None:
        raise UserError("synthetic has no classes to validate on. Leave out val.")
    if is_in_memory(val):
        return data.with_validation(in_memory_split(val, resize=resize, classes=len(data.classes)))
    path = os.fspath(val)
    split = in_turn(lambda: open_validation(path, data, config.input, resize=resize, pack_dir=config.pack_dir))
    return data.with_validation(split)


def watches_plateaus(config: Config) -> bool:
    schedules = [stage.schedule or config.schedule for stage in config.stages]
    return any(isinstance(schedule, Schedule) and schedule.kind == "plateau" for schedule in schedules)


def _refuse_options_for_files(input: Input) -> None:
    plain = replace(Input(), resize=input.resize, crop=input.crop, normalize=input.normalize, place=input.place)
    for name, value in vars(input).items():
        if value and value != getattr(plain, name):
            raise UserError(f"{flag('input.' + name)} would have no effect on data in memory. Split it yourself.")


def in_turn[T](work: Callable[[], T]) -> T:
    """Runs `work` in the first process, then in the first of each other host, and then in the rest.

    So one packs or downloads for all who share its disk, even where locks do not reach from host to host.
    """
    if jax.process_count() == 1:
        return work()
    hosts, me = host_ids(), jax.process_index()
    mine = 0 if me == 0 else 1 if hosts.index(hosts[me]) == me else 2
    for turn in range(3):
        if turn == mine:
            result = work()
        wait_for_everyone(f"turn {turn}")
    return result
