"""A table as an ONNX graph: normalised float32 `images` (N, 3, H, W) in, and `logits` out."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from alexnet_jax.errors import UserError
from alexnet_jax.model import layers
from alexnet_jax.model.layers import Node
from alexnet_jax.model.trained import Trained
from alexnet_jax.ops.pooling import averaging
from alexnet_jax.ops.reference import REACH
from alexnet_jax.weights.arrays import untranslatable
from alexnet_jax.weights.metadata import to_metadata

OPSET, IR_VERSION = 17, 8  # old enough for every runtime in use
LRN_CHANNELS = 2 * REACH + 1


@dataclass
class Graph:
    precision: str
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)

    def add(self, operator: str, name: str, *inputs: Any, **attributes: Any) -> str:
        """A node, named like its output. Inputs are other nodes' names, or arrays."""
        names = [x if isinstance(x, str) else f"{name}.{i}" for i, x in enumerate(inputs)]
        for label, x in zip(names, inputs, strict=True):
            if not isinstance(x, str):
                stored = x.dtype if getattr(x, "dtype", None) in (np.float16, np.int8) else np.float32
                self.constants.append(numpy_helper.from_array(np.asarray(x, stored), label))
        self.nodes.append(helper.make_node(operator, names, [name], name, **attributes))
        return name

    def kernel(self, name: str, values: np.ndarray, outputs: int) -> Any:
        """A kernel, stored in the graph's precision and widened to float32. `outputs` is its axis of filters or units.

        Runtimes fold these nodes into a constant as they load. DequantizeLinear would be run again for every batch.
        """
        if self.precision == "float32":
            return values
        if self.precision == "float16":
            if np.abs(values).max() > np.finfo(np.float16).max:
                raise UserError(f"{name} has weights too large for float16. Export as float32 or int8.")
            return self.add("Cast", f"{name}_kernel", values.astype(np.float16), to=onnx.TensorProto.FLOAT)
        others = tuple(axis for axis in range(values.ndim) if axis != outputs)
        step = np.maximum(np.abs(values).max(others, keepdims=True) / 127, np.finfo(np.float32).tiny)
        steps = self.add("Cast", f"{name}_steps", np.rint(values / step).astype(np.int8), to=onnx.TensorProto.FLOAT)
        return self.add("Mul", f"{name}_kernel", steps, step)


def to_onnx(trained: Trained, precision: str) -> bytes:
    """The file's bytes. Its last 66 are the metadata's `sha256`: the digest of all before them, as a JSON string."""
    network, graph, x = trained.network, Graph(precision), "images"
    if 4 * sum(node.size for node in network.nodes) > 0.99 * 2**31:
        raise UserError("These weights pass ONNX's limit of 2 GB. Export them as .safetensors.")
    for node in network.nodes:
        if node is network.head_nodes[0]:
            x = graph.add("Transpose", "channels_last", x, perm=(0, 2, 3, 1))
            x = graph.add("Flatten", "features", x)
        x = _add_layer(graph, node, x, trained.params.get(node.name, {}) | trained.stats.get(node.name, {}))
    graph.add("Identity", "logits", x)

    side = network.image_size
    images = helper.make_tensor_value_info("images", onnx.TensorProto.FLOAT, ("batch", 3, side, side))
    logits = helper.make_tensor_value_info("logits", onnx.TensorProto.FLOAT, ("batch", network.classes))
    model = helper.make_model(
        helper.make_graph(graph.nodes, "alexnet", [images], [logits], graph.constants),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="alexnet-jax",
    )
    helper.set_model_props(model, to_metadata(trained))
    # Protocol buffers that are written one after another read as one, so this entry is sure to come last.
    seal = onnx.ModelProto(metadata_props=[onnx.StringStringEntryProto(key="sha256", value=66 * " ")])
    content = model.SerializeToString() + seal.SerializeToString()[:-66]
    return content + f'"{hashlib.sha256(content).hexdigest()}"'.encode()


def _add_layer(graph: Graph, node: Node, x: str, weights: dict[str, Any]) -> str:
    name, bias = node.name, [weights["bias"]] if "bias" in weights else []
    match node.layer:
        case layers.Conv(_, size, stride, _, groups) as conv:
            kernel, (before, after) = np.transpose(weights["kernel"], (3, 2, 0, 1)), conv.edges
            window = _window(size, stride, before, after)
            return graph.add("Conv", name, x, graph.kernel(name, kernel, 0), *bias, group=groups, **window)
        case layers.Pool(size, stride, padding):
            return graph.add("MaxPool", name, x, **_window(size, stride, 0, padding))
        case layers.AverageTo(size):
            if node.input == node.output:
                return x
            # ONNX has no adaptive pooling, whose windows differ in size. It is linear along each axis.
            means = averaging(node.input[0], size)
            return graph.add("MatMul", name, graph.add("MatMul", f"{name}_rows", means, x), means.T)
        case layers.LRN(k, scale, towers):
            lrn = {"size": LRN_CHANNELS, "alpha": float(scale * LRN_CHANNELS), "beta": 0.75, "bias": float(k)}
            if node.in_head:
                raise UserError(f"{name}: ONNX's LRN takes only feature maps. Export as .py or .safetensors.")
            if towers == 1:
                return graph.add("LRN", name, x, **lrn)
            parts = [f"{name}_tower{i}" for i in range(towers)]
            graph.nodes.append(helper.make_node("Split", [x], parts, f"{name}_split", axis=1))
            return graph.add("Concat", name, *(graph.add("LRN", f"{p}_out", p, **lrn) for p in parts), axis=1)
        case layers.BatchNorm(epsilon):
            inputs = (weights[key] for key in ("scale", "bias", "mean", "var"))
            return graph.add("BatchNormalization", name, x, *inputs, epsilon=float(epsilon))
        case layers.ReLU():
            return graph.add("Relu", name, x)
        case layers.Tanh():
            return graph.add("Tanh", name, x)
        case layers.Root(epsilon):
            positive = graph.add("Relu", f"{name}_positive", x)
            return graph.add("Sqrt", name, graph.add("Add", f"{name}_shifted", positive, epsilon))
        case layers.Dropout():
            return x
        case layers.Dense():
            return graph.add("Gemm", name, x, graph.kernel(name, np.asarray(weights["kernel"]), 1), *bias)
    raise untranslatable(node, "ONNX")


def _window(size: int, stride: int, before: int, after: int) -> dict[str, tuple[int, ...]]:
    return {"kernel_shape": (size, size), "strides": (stride, stride), "pads": (before, before, after, after)}
