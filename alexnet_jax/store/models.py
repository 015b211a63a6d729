"""MODEL, wherever a command takes one: a run folder, a weights file or `torchvision`."""

import os
from dataclasses import replace
from pathlib import Path

from alexnet_jax.console import note
from alexnet_jax.data.names import imagenet_classes
from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import CLASSIFIER
from alexnet_jax.model.trained import Trained
from alexnet_jax.store.folder import MODEL, checkpoint_steps, read_description
from alexnet_jax.weights.classes import Classes, given_names
from alexnet_jax.weights.exports import Export, Precision, export_files, write_weights
from alexnet_jax.weights.files import read_weights


def export(
    model: str | Path,
    out: str | Path,
    *,
    precision: Precision = "float32",
    classes: Classes | None = None,
    force: bool = False,
) -> Export:
    """Write a run folder, a weights file or "torchvision" in the form that the suffix of `out` names.

    Args:
      model: what to export.
      out: NAME.py, a PyTorch module with its weights in NAME.npz; NAME.onnx; or NAME.safetensors.
      precision: how an ONNX file stores its kernels: "float32", "float16" or "int8".
      classes: the outputs' names in order, or a text file with one a line, in place of the model's own.
      force: replace files that exist.

    Returns:
      The `files` that were written, and `opens_in`, a sentence on what will open them.
    """
    out = Path(out).expanduser()
    for path in export_files(out, precision):
        if os.path.lexists(path) and not force:
            raise UserError(f"{path} exists. Choose another name, or replace it with --force.")
    return write_weights(whole_model(model, classes), out, precision)


def whole_model(model: str | Path, classes: Classes | None = None) -> Trained:
    """As `read_model`, but a file of which only the convolutions can be used is refused."""
    return _named(_read(model, whole=True), model, classes)


def read_model(model: str | Path, classes: Classes | None = None) -> Trained:
    """The model, with `classes` for its names if they are given. Its own are empty if nobody has named its outputs."""
    return _named(_read(model, whole=False), model, classes)


def _named(trained: Trained, model: str | Path, classes: Classes | None) -> Trained:
    if CLASSIFIER not in trained.params:
        if classes is not None:
            raise UserError(f"{model} gives only convolutions, so it has no classes to name. Leave out --classes.")
        return trained
    if classes is not None:
        names = given_names(classes, trained.network.classes)
        if trained.classes not in ((), names):
            note(f"The names from --classes replace those that {model} has.")
        return replace(trained, classes=names)
    if not trained.classes and trained.network.classes == len(imagenet_classes()):
        if str(model) != "torchvision":
            note(f"{model} names no classes. Taking its 1,000 for ImageNet's; --classes FILE gives others.")
        return replace(trained, classes=imagenet_classes())
    return trained


def _read(model: str | Path, whole: bool) -> Trained:
    """An unfinished run gives the weights that did best on its validation images, or else its newest."""
    folder = Path(model)
    if not folder.is_dir():
        return read_weights(model, whole=whole)
    description = read_description(folder)
    if (folder / MODEL).exists():
        return read_weights(folder / MODEL)
    if not checkpoint_steps(folder):
        raise UserError(f"{folder} has no checkpoint yet. Let it train until it has saved one.")

    from alexnet_jax.store.checkpoints import best_weights  # a finished run needs neither JAX nor Orbax to be read

    return replace(description, **best_weights(folder, description.network)._asdict())
