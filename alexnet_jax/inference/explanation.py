"""Grad-CAM (Selvaraju et al., 2017): which parts of a picture speak for the class that the model chose.

With feature maps A and that class's logit y, each map k gets the weight w_k = mean over pixels of ∂y/∂A_k,
and the heat is max(0, Σ_k w_k A_k).
"""

from functools import partial

import jax
import numpy as np
from PIL import Image, ImageOps

from alexnet_jax.errors import UserError
from alexnet_jax.inference.forward import Forward, central
from alexnet_jax.model.layers import Network, ReLU, Tanh
from alexnet_jax.model.trained import Weights

SMALLEST_SHOWN = 224  # pixels


def feature_maps(network: Network) -> list[str]:
    """For each convolution, the layer that holds its activated maps."""
    maps = [node for node in network.nodes if len(node.output) == 3]
    if not maps:
        raise UserError("This model has no feature maps. Give one with convolutions.")
    activated = [node for node in maps if isinstance(node.layer, ReLU | Tanh)]
    return list({node.block: node.name for node in maps + activated}.values())


@partial(jax.jit, static_argnames=("forward", "layer"))
def grad_cam(forward: Forward, weights: Weights, views: jax.Array, layer: str) -> jax.Array:
    """The heat (n, height, width) over a layer's maps, for each view's likeliest class."""
    maps = forward.sharded.apply(weights, forward.inputs(views), until=layer)[0]
    logits, backward = jax.vjp(lambda maps: forward.sharded.apply(weights, maps, after=layer)[0], maps)
    (gradient,) = backward(jax.nn.one_hot(logits.argmax(1), logits.shape[1]))
    return jax.nn.relu((gradient.mean((1, 2), keepdims=True) * maps).sum(-1))


def heat_picture(view: np.ndarray, size: int, heat: np.ndarray) -> Image.Image:
    """The crop that the model saw, and beside it the same under its heat, which runs from blue to yellow."""
    side = max(size, SMALLEST_SHOWN)
    seen = Image.fromarray(central(view, size)).resize((side, side), Image.Resampling.BICUBIC)
    levels = Image.fromarray((255 * heat / (heat.max() or 1)).astype(np.uint8))
    colours = ImageOps.colorize(levels.resize(seen.size, Image.Resampling.BILINEAR), "navy", "yellow", mid="red")
    return Image.fromarray(np.hstack([np.asarray(seen), np.asarray(Image.blend(seen, colours, 0.5))]))
