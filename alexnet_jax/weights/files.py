"""A trained model from a weights file, and into one."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from alexnet_jax.config import TORCHVISION_PREPROCESSING
from alexnet_jax.errors import UserError
from alexnet_jax.files import atomic
from alexnet_jax.model.layers import CLASSIFIER, BatchNorm, Network
from alexnet_jax.model.trained import Trained, Tree
from alexnet_jax.weights.arrays import Unusable, first_misfit, own
from alexnet_jax.weights.metadata import VERSION_KEY, describe, interpret
from alexnet_jax.weights.pth import read_pth
from alexnet_jax.weights.safetensors_file import read_safetensors, write_safetensors
from alexnet_jax.weights.state_dict import from_state_dict, is_torchvision, to_state_dict

IMAGENET1K_V1 = "https://download.pytorch.org/models/alexnet-owt-7be5be79.pth"  # named after its SHA-256


def read_weights(model: str | Path) -> Trained:
    """A .pth or .safetensors file, or `torchvision`. `classes` is empty where the file names none."""
    if str(model) == "torchvision":
        from alexnet_jax.download import download  # the network modules would slow every other start

        model = download(IMAGENET1K_V1, checksum=Path(IMAGENET1K_V1).stem.rpartition("-")[2])
    try:
        return _read(Path(model))
    except OSError as error:
        raise UserError(
            f"Cannot read {model}: {error.strerror or error}. "
            "Give a run folder, a .pth or .safetensors file, or torchvision."
        ) from error
    except Unusable as error:
        raise UserError(f"Cannot use {model}: {error}.") from error


def write_weights(trained: Trained, path: Path) -> None:
    """By the suffix: ONNX, or safetensors, with torchvision's keys if its AlexNet could load them."""
    if path.suffix.lower() == ".onnx":
        from alexnet_jax.weights.onnx_graph import to_onnx

        _write(trained, path, lambda scratch: scratch.write_bytes(to_onnx(trained).SerializeToString()))
    elif path.suffix.lower() != ".safetensors":
        raise UserError(f"Cannot tell what to write from the name {path}. End it in .safetensors or .onnx.")
    elif is_torchvision(trained.network):
        _write_tensors(trained, path, "torchvision")
    else:
        write_native(trained, path)


def write_native(trained: Trained, path: Path) -> None:
    """Safetensors with our own keys and layouts, which is the quickest to read back."""
    _write_tensors(trained, path, "native")


def _read(path: Path) -> Trained:
    with path.open("rb") as file:
        opening = file.read(9)  # the content decides, since people also say .pt, .bin, .ckpt and .pth.tar
    tensors: dict[str, Any]
    if opening[8:] == b"{":
        tensors, metadata = read_safetensors(path)
    elif opening.startswith((b"PK", b"\x80")):
        tensors, metadata = read_pth(path), {}
    else:
        raise Unusable("it is not a .pth or .safetensors file. Give one of those, a run folder, or torchvision")

    if VERSION_KEY not in metadata:
        network, params = from_state_dict(tensors)
        if spoilt := [name for name in params if not all(np.isfinite(x).all() for x in params[name].values())]:
            raise Unusable(f"{spoilt[0]} has weights that are not finite. Give an earlier checkpoint")
        return Trained(network, params, {}, (), TORCHVISION_PREPROCESSING)
    network, classes, preprocessing = interpret(metadata)
    if metadata.get("layout") != "torchvision":
        return Trained(network, *_from_native(network, tensors), classes, preprocessing)
    found, params = from_state_dict(tensors)
    if not (is_torchvision(network) and found.classes == network.classes):
        raise Unusable("its metadata does not describe its weights. Export it again")
    return Trained(network, params, {}, classes, preprocessing)


def _from_native(network: Network, tensors: dict[str, Any]) -> tuple[Tree, Tree]:
    shapes = {f"params/{node.name}/{key}": shape for node in network.nodes for key, shape in node.parameters.items()}
    for node in network.nodes:
        if isinstance(node.layer, BatchNorm):
            shapes |= {f"stats/{node.name}/{key}": node.output[-1:] for key in ("mean", "var")}
    if misfit := first_misfit(tensors, shapes):
        raise Unusable(f"{misfit}. Export it again")
    trees: dict[str, Tree] = {"params": {}, "stats": {}}
    for path in shapes:
        tree, name, key = path.split("/")
        trees[tree].setdefault(name, {})[key] = own(tensors[path])
    return trees["params"], trees["stats"]


def _to_native(trained: Trained) -> dict[str, np.ndarray]:
    trees = {"params": trained.params, "stats": trained.stats}
    return {
        f"{tree}/{name}/{key}": np.asarray(array)
        for tree, layers in trees.items()
        for name in sorted(layers)
        for key, array in sorted(layers[name].items())
    }


def _write_tensors(trained: Trained, path: Path, layout: str) -> None:
    def save(scratch: Path) -> None:
        tensors = _to_native(trained) if layout == "native" else to_state_dict(trained.network, trained.params)
        write_safetensors(scratch, tensors, describe(trained) | {"layout": layout})

    _write(trained, path, save)


def _write(trained: Trained, path: Path, save: Callable[[Path], object]) -> None:
    if CLASSIFIER not in trained.params:
        raise UserError("This model has only convolutions. Train a head on it with --init, and export that run.")
    try:
        with atomic(path) as scratch:
            save(scratch)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Give a place that exists and has room.") from error
