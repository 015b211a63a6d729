"""What may differ when a run is taken up again. Nothing that changes the computation may."""

from pathlib import Path
from typing import Any

from alexnet_jax.config import Config, flag, flatten, idle_fields, to_json, validate
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import BatchNorm, Custom, Network
from alexnet_jax.naming import describe, without_schedules
from alexnet_jax.store.folder import Record

WHERE_AND_HOW_OFTEN = {
    *("name", "data", "out", "pack_dir", "input.place", "workers", "fake_devices", "processes", "deterministic"),
    *("mesh.layout", "mesh.model", "mesh.devices", "mesh.cpu_devices", "accumulate"),
    *("stop_at", "extend", "log_every", "eval_every", "checkpoint_every", "profile", "callbacks"),
}


def refuse_changes(folder: Path, earlier: Record, wanted: Config) -> None:
    """`wanted` has its batch size and steps settled."""
    wanted = validate(to_json(wanted, describe))  # as it would be read back
    assert earlier.config.steps and wanted.steps
    old, new = flatten(earlier.config), flatten(wanted)
    free = WHERE_AND_HOW_OFTEN | (idle_fields(earlier.config).keys() & idle_fields(wanted).keys())
    if _sees_its_batch(earlier.network):
        free -= {"accumulate"}
    if wanted.init:
        free |= {"model.variant"}
    if wanted.precision and wanted.precision == earlier.resolved.precision:
        free |= {"precision"}
    longer = wanted.steps > earlier.config.steps
    stretched = {name for name in old.keys() & new.keys() if _only_its_schedule_differs(name, old[name], new[name])}
    if longer and wanted.extend:
        free |= {"steps", *stretched}
    changes = [name for name in old | new if old.get(name) != new.get(name) and name not in free]
    by_epochs = all(round(c["epochs"] * earlier.examples / c["batch_size"]) == c["steps"] for c in (old, new))
    if "steps" in changes and by_epochs and old["epochs"] != new["epochs"]:
        changes[changes.index("steps")] = "epochs"  # which is what was typed
    elif "batch_size" in changes and "steps" in changes:
        changes.remove("steps")  # they may differ only because the batch size does
    if changes:
        listed = ", ".join(f"{flag(name)} {_typed(old.get(name))} (now {_typed(new.get(name))})" for name in changes)
        extendable = longer and set(changes) - stretched in ({"steps"}, {"epochs"})
        extend = "add --extend to go on for longer, " if extendable else ""
        raise UserError(f"{folder} holds a run with {listed}. Repeat its options, {extend}or choose another --out.")


def refuse_other_run(folder: Path, earlier: Record, wanted: Record) -> None:
    """Refuses other images or other rounds, in which runs with equal configs may still differ."""
    if earlier.fingerprint != wanted.fingerprint:
        given = f"--data {wanted.config.data} holds" if wanted.config.data else "these"
        raise UserError(f"{folder} was trained or validated on other images than {given}. Choose another --out.")
    if earlier.resolved.mesh not in (None, wanted.resolved.mesh):
        raise UserError(
            f"{folder} updates after every round of the mesh {earlier.resolved.mesh}, and {wanted.resolved.mesh} "
            "would have other rounds. Resume it on as many devices, with the same --mesh.layout and --mesh.model."
        )


def _only_its_schedule_differs(name: str, old: Any, new: Any) -> bool:
    """Of a user's own optimizer or schedule, which only the user can stretch over a longer run."""
    kind = name.rpartition(".")[2]
    if old is None or new is None or kind not in ("optimizer", "schedule"):
        return False
    return kind == "schedule" or without_schedules(str(old)) == without_schedules(str(new))


def _sees_its_batch(network: Network) -> bool:
    """Whether an example's output may depend on the others in its micro-batch."""
    return any(isinstance(node.layer, BatchNorm | Custom) for node in network.nodes)


def _typed(value: Any) -> str:
    """A value as it is typed on the command line."""
    text = " ".join(map(str, value)) if isinstance(value, tuple) else str(value)
    return text if len(text) < 300 else f"{text[:300]}…"
