"""MODEL, wherever a command takes one: a run folder, a weights file or `torchvision`."""

from dataclasses import replace
from pathlib import Path

from alexnet_jax.console import note
from alexnet_jax.data.names import imagenet_classes
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import CLASSIFIER
from alexnet_jax.model.trained import Trained
from alexnet_jax.store.folder import MODEL, checkpoint_steps, read_record
from alexnet_jax.weights.files import read_weights


def whole_model(model: str | Path) -> Trained:
    trained = read_model(model)
    if CLASSIFIER not in trained.params:
        raise UserError(
            f"{model} holds convolutions alone. Train a head on it: alexnet train --config finetune --init."
        )
    return replace(trained, classes=class_names(trained))


def class_names(trained: Trained) -> tuple[str, ...]:
    """A file that names none has ImageNet's if it has 1,000, and numbers otherwise."""
    count = trained.network.classes
    return trained.classes or (imagenet_classes() if count == 1000 else tuple(map(str, range(count))))


def read_model(model: str | Path) -> Trained:
    """An unfinished run gives the weights that did best on its validation images, or else its newest."""
    folder = Path(model)
    if not folder.is_dir():
        return read_weights(model)
    record = read_record(folder)
    if (folder / MODEL).exists():
        return read_weights(folder / MODEL)
    if not checkpoint_steps(folder):
        raise UserError(f"{folder} has no checkpoint yet. Let it train until it has saved one.")

    import jax  # a finished run needs neither JAX nor Orbax to be read

    from alexnet_jax.model.module import weight_shapes
    from alexnet_jax.store.checkpoints import Checkpoints, Damaged

    host = jax.NamedSharding(jax.sharding.Mesh(jax.local_devices()[:1], ("data",)), jax.P())
    shapes = jax.tree.map(lambda x: x.update(sharding=host), weight_shapes(record.network))
    checkpoints, name = Checkpoints(folder, writing=False), "average" if record.config.average else "weights"
    try:
        best = checkpoints.progress(checkpoint_steps(folder)[0])["best_step"]
        weights = checkpoints.restore(best or checkpoint_steps(folder)[0], name, shapes)
    except Damaged as damage:
        note(f"{damage} Taking the newest whole one.")
        weights = checkpoints.newest(lambda step: checkpoints.restore(step, name, shapes))
    params, stats = jax.device_get(weights)
    return Trained(record.network, params, stats, record.classes, record.preprocessing)
