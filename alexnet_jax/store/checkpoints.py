"""Orbax checkpoints: asynchronous, checked, and free of the mesh that wrote them. Only this file imports Orbax.

A checkpoint is some named trees of arrays, and a JSON note of counters and checksums. Each tree can be read alone.
"""

import glob
import json
import logging
import shutil
import sys
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from alexnet_jax.console import note
from alexnet_jax.errors import Diverged, UserError
from alexnet_jax.model.layers import Network
from alexnet_jax.model.module import weight_shapes
from alexnet_jax.model.trained import Weights
from alexnet_jax.store.folder import CHECKPOINTS, Anchor, checkpoint_steps

TREES = ("weights", "average", "optimizer", "best")


class Damaged(UserError):
    pass


class Unwritten(UserError):
    pass


@contextmanager
def open_checkpoints(folder: Path, writing: bool = True) -> Iterator["Checkpoints"]:
    with _quietly(), closing(Checkpoints(folder, writing)) as checkpoints:
        yield checkpoints


def prove_checkpoints(folder: Path, sharding: jax.sharding.Sharding) -> None:
    """Saves and restores a few numbers, so that a run which could not do so ends before it has trained."""
    numbers = {"numbers": jax.make_array_from_callback((3,), sharding, lambda _: np.int32([1, 2, 3]))}
    scratch = folder.resolve() / ".proof"
    try:
        with _quietly(), ocp.Checkpointer(_handler(folder)) as checkpointer:
            checkpointer.save(scratch / "0", args=ocp.args.PyTreeSave(numbers), force=True)
            restored = checkpointer.restore(scratch / "0", args=_placed(numbers))
        np.testing.assert_equal(np.asarray(restored["numbers"]), [1, 2, 3])
    except Exception as error:
        raise Unwritten(f"Cannot keep checkpoints in {folder} ({_brief(error)}). Choose another --out.") from error
    finally:
        if jax.process_index() == 0:
            shutil.rmtree(scratch, ignore_errors=True)


def best_weights(folder: Path, network: Network) -> Weights:
    """An unfinished run's weights, on the host: those that did best on validation, or else its newest."""
    host = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], ("data",)), jax.P())
    shapes = jax.tree.map(lambda x: x.update(sharding=host), weight_shapes(network))
    with open_checkpoints(folder, writing=False) as checkpoints:
        return jax.device_get(checkpoints.newest(lambda step: checkpoints.best(step, shapes)))


class Checkpoints:
    """Keeps the newest two, in case one is damaged. Each holds the best weights up to its step."""

    def __init__(self, folder: Path, writing: bool) -> None:
        self.folder, self.writing, self.anchor = folder, writing, Anchor(folder)
        self.path, self.handler = (folder / CHECKPOINTS).resolve(), _handler(folder)
        registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
        for name in TREES:
            registry.add(name, ocp.args.PyTreeSave, self.handler)
            registry.add(name, ocp.args.PyTreeRestore, self.handler)
        registry.add("note", ocp.args.JsonSave, ocp.JsonCheckpointHandler())
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(2),
            read_only=not writing,
            create=writing,
            cleanup_tmp_directories=writing,
        )
        with self._writing():
            self.manager = ocp.CheckpointManager(self.path, handler_registry=registry, options=options)

    def save(self, step: int, trees: dict[str, Any], counters: dict[str, Any]) -> None:
        self.anchor.check()
        trees = {name: arrays for name, tree in trees.items() if (arrays := _by_name(tree))}
        sums, finite = jax.device_get(_summarise(trees))
        if not finite:
            raise Diverged(
                f"The weights are not finite after step {step}. Choose another --out, and lower --learning-rate."
            )
        checked = counters | {"checksums": {name: int(value) for name, value in sums.items()}}
        checked["structures"] = {name: _structure(arrays) for name, arrays in trees.items()}
        items = {name: ocp.args.PyTreeSave(arrays) for name, arrays in trees.items()}
        with self._writing():
            self.manager.wait_until_finished()
            sealed = ocp.args.JsonSave(checked | {"seal": _seal(checked)})
            self.manager.save(step, args=ocp.args.Composite(note=sealed, **items))

    def counters(self, step: int) -> dict[str, Any]:
        with self._reading(step):
            saved = json.loads((self.path / str(step) / "note" / "metadata").read_bytes())
            if saved.pop("seal", None) not in (None, _seal(saved)):  # format 1 allows a note without one
                raise ValueError("its note fails its checksum")
            return saved

    def restore(self, step: int, name: str, shapes: Any) -> Any:
        """One tree, placed as the shardings in `shapes` say."""
        wanted, saved = _by_name(shapes), self.counters(step)
        if saved.get("structures") and saved["structures"].get(name) != (_structure(wanted) if wanted else None):
            raise UserError(f"Checkpoint {step} of {self.folder} is of another {name}. Resume with the run's own.")
        arrays: dict[str, Any] = {}
        with self._reading(step):
            if wanted and name == "optimizer" and "structures" not in saved:
                stored = self.handler.metadata(self.path / str(step) / name).tree
                arrays = _from_format_1(list(stored), wanted, lambda shapes: self._read(step, name, shapes))
            elif wanted:
                arrays = self._read(step, name, wanted)

        def leaf(path: Any, shape: Any) -> jax.Array:
            if not shape.size:  # Orbax stores no empty array
                return jnp.zeros(shape.shape, shape.dtype, device=shape.sharding)
            return arrays[_name(path)]

        return jax.tree.map_with_path(leaf, shapes)

    def _read(self, step: int, name: str, shapes: dict[str, Any]) -> dict[str, Any]:
        arrays = self.manager.restore(step, args=ocp.args.Composite(**{name: _placed(shapes)}))[name]
        if int(_summarise({name: arrays})[0][name]) != self.counters(step)["checksums"][name]:
            raise ValueError(f"its {name} fail their checksum")
        return arrays

    def best(self, step: int, shapes: Weights) -> Weights:
        """The best weights up to `step`, or that step's if none have been chosen.

        A checkpoint has no tree for them if they are its own. In format 1 they always are some checkpoint's own.
        """
        if "best" in (saved := self.counters(step))["checksums"]:
            return self.restore(step, "best", shapes)
        step = saved["best_step"] or step
        return self.restore(step, "average" if "average" in self.counters(step)["checksums"] else "weights", shapes)

    def newest[T](self, read: Callable[[int], T]) -> T:
        """`read(step)` for the newest checkpoint that is not damaged."""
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
        """Moves a damaged checkpoint out of the next save's way. It is kept, since the read may have been at fault."""
        if step != checkpoint_steps(self.folder)[-1]:  # with none left, the next start would silently start over
            with suppress(FileNotFoundError):  # another process has moved it
                (self.path / str(step)).rename(self.folder / f"damaged-{step}-{int(time.time())}")
            if jax.process_count() == 1:
                self.manager.reload()

    def keep_only_newest(self) -> None:
        """--extend needs only the last checkpoint of a finished run."""
        with self._writing():
            for step in sorted(self.manager.all_steps())[:-1]:
                self.manager.delete(step)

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
        except (Damaged, jax.errors.JaxRuntimeError, MemoryError, PermissionError):
            raise  # with no memory or no access, the checkpoint itself may be fine
        except Exception as error:  # Orbax and TensorStore have no error type of their own
            raise Damaged(f"Checkpoint {step} of {self.folder} is damaged ({_brief(error)}).") from error

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            self.anchor.check()
            raise Unwritten(
                f"Could not write a checkpoint in {self.folder} ({_brief(error)}). The earlier ones are untouched: "
                "make room on the disk, and the same command resumes."
            ) from error


def _from_format_1(stored: list[str], wanted: dict[str, Any], read: Callable[[dict[str, Any]], Any]) -> dict[str, Any]:
    """Format 1 kept an optimizer each for the trunk and the head, and named arrays by their places in other chains.

    An array is known by the end of its name: `mu.conv1.kernel`, or `count`, of which the head's stands for both.
    """

    def ending(name: str) -> tuple[str, ...]:
        parts = tuple(name.split("."))
        return parts[-3:] if parts[-1] in ("kernel", "bias", "scale") else parts[-1:]

    shapes = {ending(name): shape for name, shape in wanted.items()}
    arrays = read({name: shapes[ending(name)] for name in stored})
    found = {(name.partition(".")[0], ending(name)): array for name, array in arrays.items()}
    chosen = {}
    for name in wanted:
        homes = [(part, ending(name)) for part in (name.partition(".")[0], "head", "trunk")]
        array = next(found[home] for home in homes if home in found)
        chosen[name] = array if len(ending(name)) > 1 else jnp.copy(array)  # each is donated, so none may be shared
    return chosen


def _handler(folder: Path) -> Any:
    """No OCDBT under a path with `[`, `*` or `?`: Orbax finds its parts by a glob that it does not escape."""
    return ocp.PyTreeCheckpointHandler(use_ocdbt=not glob.has_magic(str(folder.resolve())), use_compression=False)


@contextmanager
def _quietly() -> Iterator[None]:
    """What goes wrong in Orbax reaches the user as one line, and not as its log."""

    def hide_late_callbacks(problem: Any) -> None:
        """After one array has failed, TensorStore's work on the others reports to an event loop that is closed."""
        if str(problem.exc_value) != "Event loop is closed" and "TensorStore" not in str(problem.exc_value):
            usual_hook(problem)

    logger, usual_hook = logging.getLogger("absl"), sys.unraisablehook
    with ExitStack() as undoing:
        undoing.callback(logger.setLevel, logger.level)
        undoing.callback(setattr, sys, "unraisablehook", usual_hook)
        logger.setLevel(logging.CRITICAL)
        sys.unraisablehook = hide_late_callbacks
        try:
            yield
        except (Damaged, Unwritten):
            undoing.pop_all()  # Orbax's threads are yet to report the same failure
            raise


def _placed(shapes: dict[str, Any]) -> Any:
    return ocp.args.PyTreeRestore(shapes, ocp.checkpoint_utils.construct_restore_args(shapes))


def _seal(fields: Any) -> int:
    return zlib.crc32(json.dumps(fields, sort_keys=True).encode())


def _structure(arrays: dict[str, Any]) -> int:
    return _seal({name: (x.shape, str(x.dtype)) for name, x in arrays.items()})


def _brief(error: Exception) -> str:
    return "No space left on device" if "No space left" in str(error) else str(error).partition("\n")[0][:100]


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".").replace("/", ".")


def _by_name(tree: Any) -> dict[str, Any]:
    return {_name(path): x for path, x in jax.tree.leaves_with_path(tree) if x.size}


@jax.jit
def _summarise(trees: dict[str, dict[str, jax.Array]]) -> tuple[dict[str, Any], jax.Array]:
    """Each tree's bits summed modulo 2³², which no sharding changes; and whether the weights are finite."""

    def bits(x: jax.Array) -> jax.Array:
        x = jax.random.key_data(x) if jnp.issubdtype(x.dtype, jax.dtypes.prng_key) else x
        return x.view(f"uint{8 * min(x.dtype.itemsize, 4)}") if x.ndim else bits(x[None])

    sums = {name: sum(bits(x).sum(dtype=jnp.uint32) for x in tree.values()) for name, tree in trees.items()}
    return sums, jnp.array([jnp.isfinite(x).all() for x in trees.get("weights", {}).values()]).all()
