"""Orbax checkpoints: asynchronous, checked, and free of the mesh that wrote them. Only this file imports Orbax.

A checkpoint is some named trees of 32-bit arrays, and a JSON note. Each tree can be read alone.
"""

import json
import logging
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp

from alexnet_jax.console import note
from alexnet_jax.errors import UserError
from alexnet_jax.store.folder import CHECKPOINTS, checkpoint_steps

TREES = ("weights", "average", "optimizer")
logging.getLogger("absl").setLevel(logging.CRITICAL)  # what goes wrong reaches the user as one line


def _hide_late_callbacks(problem: Any, usual: Callable[[Any], object] = sys.unraisablehook) -> None:
    """After a failed save, TensorStore's other writes report to an event loop that Orbax has closed."""
    if str(problem.exc_value) != "Event loop is closed":
        usual(problem)


sys.unraisablehook = _hide_late_callbacks


class Damaged(UserError):
    pass


class Checkpoints:
    """Keeps the newest two, so that a damaged one has a stand-in, and the best that either knows of."""

    def __init__(self, folder: Path, writing: bool = True) -> None:
        self.folder, self.writing = folder, writing
        self.best: list[int | None] = []
        handlers = {name: ocp.PyTreeCheckpointHandler(use_compression=False) for name in TREES}
        options = ocp.CheckpointManagerOptions(
            preservation_policy=self, read_only=not writing, create=writing, cleanup_tmp_directories=writing
        )
        self.manager = ocp.CheckpointManager(
            (folder / CHECKPOINTS).resolve(),
            item_handlers=handlers | {"note": ocp.JsonCheckpointHandler()},
            options=options,
        )

    def should_preserve(self, checkpoints: Sequence[Any], *, context: Any) -> list[bool]:
        steps = [checkpoint.step for checkpoint in checkpoints]
        return [step in sorted(steps)[-2:] + self.best for step in steps]

    def save(self, step: int, trees: dict[str, Any], progress: dict[str, Any]) -> None:
        trees = {name: arrays for name, tree in trees.items() if (arrays := _by_name(tree))}
        sums, finite = jax.device_get(_summarise(trees))
        if not finite:
            raise UserError(
                f"The weights are not finite after step {step}. Choose another --out, and lower --learning-rate."
            )
        items = {name: ocp.args.PyTreeSave(tree) for name, tree in trees.items()}
        checked = progress | {"checksums": {name: int(value) for name, value in sums.items()}}
        checked["seal"] = _seal(checked)
        with self._writing():
            self.manager.wait_until_finished()
            self.best = [*self.best[-1:], progress["best_step"]]
            self.manager.save(step, args=ocp.args.Composite(note=ocp.args.JsonSave(checked), **items))

    def progress(self, step: int) -> dict[str, Any]:
        with self._reading(step):
            saved = json.loads((self.folder / CHECKPOINTS / str(step) / "note" / "metadata").read_bytes())
            if saved.pop("seal", None) not in (None, _seal(saved)):  # format 1 allows a note without one
                raise ValueError("its note fails its checksum")
            return saved

    def restore(self, step: int, name: str, shapes: Any) -> Any:
        """One tree, placed as the shardings in `shapes` say."""
        if not (wanted := _by_name(shapes)):
            return shapes
        with self._reading(step):
            placed = ocp.args.PyTreeRestore(wanted, ocp.checkpoint_utils.construct_restore_args(wanted))
            arrays = self.manager.restore(step, args=ocp.args.Composite(**{name: placed}))[name]
            if int(_summarise({name: arrays})[0][name]) != self.progress(step)["checksums"][name]:
                raise ValueError(f"its {name} fail their checksum")
        return jax.tree.unflatten(jax.tree.structure(shapes), [arrays[key] for key in wanted])

    def newest[T](self, read: Callable[[int], T]) -> T:
        """`read` of the newest checkpoint that is whole."""
        for step in checkpoint_steps(self.folder):
            try:
                return read(step)
            except Damaged as damage:
                if self.writing:
                    self._set_aside(step)
                if jax.process_count() > 1:  # the others may have read their parts, and cannot be called back
                    raise UserError(f"{damage} The same command now resumes from the one before.") from damage
                note(f"{damage} Trying an earlier one.")
        raise UserError(f"{self.folder} has no whole checkpoint. Train into another --out.")

    def _set_aside(self, step: int) -> None:
        """Out of the way of the next save, but not deleted: the fault may have been the reading's."""
        if step != checkpoint_steps(self.folder)[-1]:  # without any, the next start would begin again unasked
            with suppress(FileNotFoundError):  # another process has moved it
                (self.folder / CHECKPOINTS / str(step)).rename(self.folder / f"damaged-{step}-{int(time.time())}")
            if jax.process_count() == 1:
                self.manager.reload()

    def close(self) -> None:
        with self._writing():
            self.manager.close()

    def wait(self) -> None:
        with self._writing():
            self.manager.wait_until_finished()

    @contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except Damaged:
            raise
        except (jax.errors.JaxRuntimeError, MemoryError, PermissionError):
            raise  # no memory or no access: the checkpoint itself may be fine
        except Exception as error:  # Orbax and TensorStore have no error type of their own
            raise Damaged(f"Checkpoint {step} of {self.folder} is damaged ({_brief(error)}).") from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            raise UserError(
                f"Could not write a checkpoint in {self.folder} ({_brief(error)}). The earlier ones are untouched: "
                "make room on the disk, and the same command resumes."
            ) from error


def _seal(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _brief(error: Exception) -> str:
    return "No space left on device" if "No space left" in str(error) else str(error).partition("\n")[0][:100]


def _by_name(tree: Any) -> dict[str, Any]:
    return {jax.tree_util.keystr(path, simple=True, separator="."): x for path, x in jax.tree.leaves_with_path(tree)}


@jax.jit
def _summarise(trees: dict[str, dict[str, jax.Array]]) -> tuple[dict[str, Any], jax.Array]:
    """Each tree's bits summed modulo 2³², which no sharding changes, and whether all is finite."""
    sums = {name: sum(x.view(jnp.uint32).sum() for x in tree.values()) for name, tree in trees.items()}
    return sums, jnp.array([jnp.isfinite(x).all() for x in jax.tree.leaves(trees)]).all()
