"""A trained model, ready to be asked about pictures."""

import itertools
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import P
from PIL import Image

from alexnet_jax.allocator import scratch_kept
from alexnet_jax.config import Preprocessing
from alexnet_jax.data.cores import cores
from alexnet_jax.data.images import evaluation_view, read_image
from alexnet_jax.data.names import display_name
from alexnet_jax.errors import UserError
from alexnet_jax.inference.scores import crops, probabilities, top_classes
from alexnet_jax.model.layers import CLASSIFIER, Network
from alexnet_jax.model.module import AlexNet, normalise
from alexnet_jax.model.trained import Trained, Weights
from alexnet_jax.ops.backend import compiler_options, paced
from alexnet_jax.parallel.cluster import cache_programs
from alexnet_jax.store.models import whole_model

type Picture = str | Path | Image.Image | np.ndarray
type Pictures = Picture | Iterable[Picture]
type Skip = Callable[[Any, UserError], None]  # is handed each unreadable picture, which then gets no row
BATCH = 128


def load(model: str | Path) -> "Classifier":
    """Open a run folder, a .pth or .safetensors file, or "torchvision"."""
    return Classifier(whole_model(model))


class Classifier:
    """Each method takes paths, PIL images or uint8 arrays (one, or many), and gives a row for each picture."""

    def __init__(self, trained: Trained) -> None:
        cache_programs()
        self.network, self.preprocessing, self.classes = (trained.network, trained.preprocessing, list(trained.classes))
        self.weights = Weights(trained.params, trained.stats)
        self._placed: dict[int, tuple[jax.sharding.Mesh, Weights]] = {}

    def predict(self, images: Pictures, skip: Skip | None = None) -> list[list[dict[str, Any]]]:
        """The five likeliest classes: `label` to show, `class` as the data names it, and `probability`."""
        return self.ranked(self.layer(CLASSIFIER, images, skip))

    def logits(self, images: Pictures) -> np.ndarray:
        return self.layer(CLASSIFIER, images)

    def features(self, images: Pictures) -> np.ndarray:
        """What the classifier reads: fc7's activations, in the standard heads."""
        return self.layer(self.network.nodes[-2].name, images)

    def layer(self, name: str, images: Pictures, skip: Skip | None = None) -> np.ndarray:
        """Any layer's output, by its name in `network.nodes`."""
        single = isinstance(images, str | Path | Image.Image) or (isinstance(images, np.ndarray) and images.ndim < 4)
        pictures: list[Any] = [images] if single else list(images)  # type: ignore[arg-type]
        batch = batch_for(len(pictures))

        def crop(picture: Picture) -> np.ndarray | None:
            try:
                view = evaluation_view(read_image(picture), self.preprocessing.resize)
            except UserError as error:
                if skip is None:
                    raise
                return skip(picture, error)
            return next(crops(view[None], self.preprocessing.crop))[0]

        results = [np.empty((0, *next(node.output for node in self.network.nodes if node.name == name)), np.float32)]
        counts = [0]
        with ThreadPoolExecutor(cores()) as pool, scratch_kept():
            for chunk in itertools.batched(pictures, batch):
                cut = [c for c in (pool.map if batch > 1 else map)(crop, chunk) if c is not None]
                padded = np.zeros((batch, *self.network.nodes[0].input), np.uint8)
                padded[: len(cut)] = cut or 0
                results[-1] = np.asarray(results[-1])  # the batch before ran while this one was decoded
                results.append(self.run(padded, name))
                counts.append(len(cut))
        return np.concatenate([np.asarray(result)[:count] for result, count in zip(results, counts, strict=True)])

    def run(self, crops: np.ndarray, name: str = CLASSIFIER) -> Any:
        """A layer's output for uint8 crops, split over as many of this process's devices as divide them."""
        count = math.gcd(len(crops), jax.local_device_count())
        if count not in self._placed:
            mesh = jax.sharding.Mesh(jax.local_devices()[:count], ("data",), axis_types=(jax.sharding.AxisType.Auto,))
            self._placed[count] = mesh, jax.device_put(self.weights, jax.NamedSharding(mesh, P()))
        mesh, weights = self._placed[count]
        return paced(_program(self.network, self.preprocessing, name, mesh)(weights, crops))

    def ranked(self, logits: np.ndarray) -> list[list[dict[str, Any]]]:
        chances = probabilities(logits, self.network)
        return [
            [
                {"label": display_name(self.classes[i]), "class": self.classes[i], "probability": float(row[i])}
                for i in top
            ]
            for row, top in zip(chances, top_classes(chances), strict=True)
        ]


def batch_for(count: int) -> int:
    """A size that splits `count` pictures evenly, out of few enough sizes that compiled programs are reused."""
    even = math.ceil(count / math.ceil(count / BATCH)) if count else 1
    return 1 << (even - 1).bit_length() if even < 16 else -(-even // 16) * 16


@cache
def _program(network: Network, preprocessing: Preprocessing, name: str, mesh: jax.sharding.Mesh) -> Any:
    @jax.shard_map(mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
    def layer(weights: Weights, crops: jax.Array) -> jax.Array:
        return AlexNet(network).apply(weights.variables, normalise(crops, preprocessing), until=name)

    return jax.jit(layer, compiler_options=compiler_options())
