"""Which files a model is exported as, and what opens them."""

import keyword
import typing
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from alexnet_jax.errors import UserError
from alexnet_jax.model.layers import CLASSIFIER
from alexnet_jax.model.trained import Trained
from alexnet_jax.weights.files import write_native, write_torchvision, writing
from alexnet_jax.weights.state_dict import is_torchvision

Precision = Literal["float32", "float16", "int8"]


class Export(NamedTuple):
    files: tuple[Path, ...]
    opens_in: str


def export_files(path: Path, precision: str) -> tuple[Path, ...]:
    """The files that an export to `path` writes. One that cannot be made is refused."""
    suffix = path.suffix.lower()
    if suffix not in (".safetensors", ".onnx") and path.suffix != ".py":
        raise UserError(f"Cannot tell what to write from {path}. End it in .py (for PyTorch), .onnx or .safetensors.")
    if precision not in typing.get_args(Precision):
        raise UserError(f"--precision is {precision!r}, but must be float32, float16 or int8.")
    if precision != "float32" and suffix != ".onnx":
        raise UserError(f"--precision {precision} is for .onnx files. Leave it out, or export as .onnx.")
    if suffix == ".py" and path.stem in ("torch", "numpy", "PIL"):
        raise UserError(f"{path} would hide the package {path.stem}, which it imports. Choose another name.")
    return (path, path.with_suffix(".npz")) if suffix == ".py" else (path,)


def write_weights(trained: Trained, path: Path, precision: Precision = "float32") -> Export:
    """By the suffix: a PyTorch module, ONNX, or safetensors, with torchvision's keys if its AlexNet could load them."""
    files = export_files(path, precision)
    if CLASSIFIER not in trained.params:
        raise UserError("This model has only convolutions. Train a head on it with --init, and export that run.")
    if path.suffix == ".py":
        from alexnet_jax.weights.torch_module import to_torch

        source, tensors = to_torch(trained)
        with writing(path) as module, writing(files[1]) as weights, weights.open("wb") as file:
            module.write_text(source, encoding="utf-8")
            np.savez(file, **tensors)  # type: ignore[arg-type]
        importable = path.stem.isidentifier() and not keyword.iskeyword(path.stem)
        opening = f"from {path.stem} import" if importable else f"importlib.import_module({path.stem!r}) has"
        return Export(files, f"Opens in PyTorch, with NumPy and Pillow: {opening} CLASSES, load, preprocess")
    if path.suffix.lower() == ".onnx":
        from alexnet_jax.weights.onnx_graph import OPSET, to_onnx

        with writing(path) as scratch:
            scratch.write_bytes(to_onnx(trained, precision))
        return Export(files, f"Opens in ONNX runtimes (opset {OPSET}), such as onnxruntime, and not in alexnet.")
    if is_torchvision(trained.network):
        write_torchvision(trained, path)
        return Export(
            files, f"Opens in alexnet, and in torchvision.models.alexnet(num_classes={trained.network.classes})."
        )
    write_native(trained, path)
    return Export(files, "Opens in alexnet only. For PyTorch, export as .py.")
