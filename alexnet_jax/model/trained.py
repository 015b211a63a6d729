"""A trained model on the host: what a run folder, a weights file and an export have in common."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from alexnet_jax.config import Preprocessing
from alexnet_jax.model.layers import Network

type Tree = dict[str, dict[str, Any]]  # {layer's name: {"kernel" | "bias" | "scale" | "mean" | "var": array}}


class Weights(NamedTuple):
    params: Tree
    stats: Tree

    @property
    def variables(self) -> dict[str, Tree]:
        """As Flax takes them."""
        return {"params": self.params, "batch_stats": self.stats}


@dataclass(frozen=True)
class Trained:
    network: Network
    params: Tree  # float32. A file with the convolutions alone has no entries for the head
    stats: Tree  # batch norm's running mean and variance
    classes: tuple[str, ...]  # as the data names them: folder names, WNIDs
    preprocessing: Preprocessing
