"""A trained model from a weights file, and into a safetensors file."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from alexnet_jax.config import TORCHVISION_PREPROCESSING
from alexnet_jax.console import note
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic
from alexnet_jax.model.layers import CLASSIFIER, Network
from alexnet_jax.model.trained import Trained, Tree
from alexnet_jax.weights.arrays import Unusable, aligned_copy, first_misfit
from alexnet_jax.weights.classes import carried_names
from alexnet_jax.weights.metadata import VERSION_KEY, from_metadata, to_metadata
from alexnet_jax.weights.pth import is_pth, read_pth
from alexnet_jax.weights.safetensors_file import read_safetensors, write_safetensors
from alexnet_jax.weights.search import NO_HEAD, find_alexnet
from alexnet_jax.weights.state_dict import from_state_dict, is_torchvision, to_state_dict, torchvision_network

IMAGENET1K_V1 = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"  # named after its SHA-256


def read_weights(model: str | Path, *, whole: bool = False) -> Trained:
    """A .pth or .safetensors file, or `torchvision`. `classes` is empty where the file names none.

    Under a head that is missing or is not torchvision's, the convolutions come alone, unless `whole` refuses that.
    """
    if str(model) == "torchvision":
        from alexnet_jax.download import download  # the network modules would slow every other start

        try:
            model = download(IMAGENET1K_V1, checksum=Path(IMAGENET1K_V1).stem.rpartition("-")[2])
        except UserError as error:
            raise UserError(f"{error} Or name other weights (in training, with --init).") from error
    try:
        trained = _read(Path(model), whole)
        for key, array in _native_tensors(trained).items():
            if not np.isfinite(array).all():
                raise Unusable(
                    f"{key.split('/')[1]} has weights that are not finite. "
                    "Fetch it again if it is damaged, or give an earlier checkpoint if its training diverged"
                )
        return trained
    except OSError as error:
        raise UserError(
            f"Cannot read {model}: {error.strerror or error}. "
            "Give a run folder, a .pth or .safetensors file, or torchvision."
        ) from error
    except Unusable as error:
        raise UserError(f"Cannot use {model}: {error}.") from error


def write_native(trained: Trained, path: Path) -> None:
    """Safetensors with our own keys and layouts, which is the quickest to read back."""
    with writing(path) as scratch:
        write_safetensors(scratch, _native_tensors(trained), to_metadata(trained) | {"layout": "native"})


def write_torchvision(trained: Trained, path: Path) -> None:
    """Safetensors with the state dict of torchvision's AlexNet."""
    with writing(path) as scratch:
        tensors = to_state_dict(trained.network, trained.params)
        write_safetensors(scratch, tensors, to_metadata(trained) | {"layout": "torchvision"})


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """As `atomic`, with a failure as one line."""
    try:
        with atomic(path) as scratch:
            yield scratch
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give a place that exists and has room.") from error


def _read(path: Path, whole: bool) -> Trained:
    with path.open("rb") as file:
        opening = file.read(512)  # the content decides, since people also say .pt, .bin, .ckpt and .pth.tar
    if opening[8:9] != b"{":
        if not is_pth(opening):
            raise Unusable("it is not a .pth or .safetensors file. Give one of those, a run folder, or torchvision")
        return _imported(path, read_pth(path), whole)
    tensors, metadata = read_safetensors(path)
    if VERSION_KEY not in metadata:
        return _imported(path, {**metadata, **tensors}, whole)
    network, classes, preprocessing = from_metadata(metadata)
    if metadata.get("layout") != "torchvision":
        return Trained(network, *_from_native(network, tensors), classes, preprocessing)
    found, params = from_state_dict(find_alexnet(tensors)[0].tensors)
    if not (is_torchvision(network) and CLASSIFIER in params and found.classes == network.classes):
        raise Unusable("its metadata does not describe its weights. Export it again")
    return Trained(network, params, {}, classes, preprocessing)


def _imported(path: Path, entries: dict[str, Any], whole: bool) -> Trained:
    """The AlexNet in a checkpoint that PyTorch's users saved."""
    found, others = find_alexnet(entries)
    if found.headless and whole:
        raise Unusable(
            f"{found.headless}, so it gives its convolutions alone. "
            "Train a head on them: alexnet train --config finetune --init"
        )
    if found.headless not in (None, NO_HEAD):
        note(f"Taking only the convolutions of {path}: {found.headless}.")
    if others:
        note(f"{path} holds different AlexNets. Taking {found.place}*, and not {'* or '.join(others)}*.")
    network, params = from_state_dict(found.tensors)
    trained = Trained(network, params, {}, (), TORCHVISION_PREPROCESSING)
    if found.headless:
        return trained
    if network.classes == 1:  # the softmax of (0, z) is (1 - sigmoid(z), sigmoid(z))
        trained = _with_classifier(trained, {k: np.insert(x, 0, 0, -1) for k, x in params[CLASSIFIER].items()})
    return _with_names(trained, path, carried_names(entries))


def _with_names(trained: Trained, path: Path, lists: dict[str, tuple[str, ...]]) -> Trained:
    outputs = trained.network.classes
    fitting = {names for names in lists.values() if len(names) == outputs}
    if not fitting and outputs == 1000:  # fine-tuned under ImageNet's classifier, whose first units took the labels
        fitting = {names for key, names in lists.items() if "class" in key.lower() and 1 < len(names) < outputs}
    if len(fitting) != 1:
        if lists:
            note(f"Passing over {', '.join(list(lists)[:4])} in {path}: not one list of its {outputs:,} classes.")
        return trained
    (names,) = fitting
    if len(names) < outputs:
        note(f"{path} names {len(names)} classes, so only the first {len(names)} of its 1,000 outputs are used.")
        trained = _with_classifier(trained, {k: x[..., : len(names)] for k, x in trained.params[CLASSIFIER].items()})
    return replace(trained, classes=names)


def _with_classifier(trained: Trained, classifier: dict[str, np.ndarray]) -> Trained:
    params = trained.params | {CLASSIFIER: {key: aligned_copy(array) for key, array in classifier.items()}}
    return replace(trained, network=torchvision_network(len(classifier["bias"])), params=params)


def _from_native(network: Network, tensors: dict[str, Any]) -> tuple[Tree, Tree]:
    shapes = {
        f"{tree}/{node.name}/{key}": shape
        for node in network.nodes
        for tree, arrays in (("params", node.parameters), ("stats", node.statistics))
        for key, shape in arrays.items()
    }
    if misfit := first_misfit(tensors, shapes):
        raise Unusable(f"{misfit}. Export it again")
    trees: dict[str, Any] = {"params": {}, "stats": {}}
    for key in shapes:
        *parents, leaf = key.split("/")
        branch = trees
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = aligned_copy(tensors[key])
    return trees["params"], trees["stats"]


def _native_tensors(trained: Trained) -> dict[str, np.ndarray]:
    def leaves(tree: Any, path: str) -> Iterator[tuple[str, np.ndarray]]:
        if isinstance(tree, Mapping):
            for key in sorted(tree):
                yield from leaves(tree[key], f"{path}/{key}")
        else:
            yield path, np.asarray(tree)

    return dict([*leaves(trained.params, "params"), *leaves(trained.stats, "stats")])
