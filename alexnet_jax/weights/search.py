"""Finding torchvision's AlexNet among a checkpoint's entries, whatever it is called and whatever lies beside it."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from alexnet_jax.model.layers import Shape
from alexnet_jax.weights.arrays import Unusable, first_misfit
from alexnet_jax.weights.state_dict import expected_shapes, torchvision_network

WRAPPERS = r"(?:(?:module|_orig_mod|model)\.)*"  # DataParallel, torch.compile, Lightning
# Where a checkpoint keeps the model itself, as against an average of it, a teacher or an earlier best.
USUAL_PLACE = re.compile(r"((model_?)?state(_dict)?\.|(model|net|network|module|_orig_mod|features)\.)*")
LAYER_KEY = re.compile(r"(^|\.)(weight|bias|running_mean)$")  # other tensors are counters, masks and optimizer state
FEATURES = expected_shapes(torchvision_network(1000), "features")
LAST_POOL = 12  # its index in `features`
MAX_CANDIDATES = 16
NO_HEAD = "it has no classifier beside its features"


@dataclass(frozen=True)
class Found:
    place: str  # what comes before the convolutions' `0.weight`
    tensors: dict[str, np.ndarray]  # by torchvision's keys
    headless: str | None  # why the tensors are only the convolutions', if they are


def find_alexnet(entries: dict[str, Any]) -> tuple[Found, list[str]]:
    """The AlexNet, and the places of those passed over. Among different ones, it is the one in the usual place."""
    layers = {key: value for key, value in entries.items() if LAYER_KEY.search(key)}
    places = [key.removesuffix("0.weight") for key in layers if f".{key}".endswith(".0.weight")]
    fitting = [place for place in places if _shape(layers[f"{place}0.weight"]) == FEATURES["0.weight"]]
    if len(fitting) > MAX_CANDIDATES:
        raise _ambiguous(fitting)
    trunks = [place for place in fitting if not _trunk_misfit(layers, place)]
    if not trunks:
        nearest = fitting or [place for place in places if "features." in place]
        cause = _trunk_misfit(layers, nearest[0]) if nearest else "it has no tensor like features.0.weight"
        raise Unusable(f"{cause}. Give the weights of torchvision.models.alexnet, or of its features alone")

    heads = {place: _head_place(layers, place) for place in trunks}
    candidates = [_with_head(layers, place, heads) for place in trunks]
    distinct: list[Found] = []
    for found in sorted(candidates, key=lambda found: not USUAL_PLACE.fullmatch(found.place)):
        if not any(_same(found.tensors, other.tensors) for other in distinct):
            distinct.append(found)
    usual = [found for found in distinct if USUAL_PLACE.fullmatch(found.place)] or distinct
    if len(usual) > 1:
        raise _ambiguous([found.place for found in distinct])
    return usual[0], [found.place for found in distinct if found is not usual[0]]


def _ambiguous(places: list[str]) -> Unusable:
    return Unusable(
        f"it holds {len(places)} AlexNets, at {', '.join(f'{place}*' for place in places[:4])}. "
        "Save the one that you mean by itself: torch.save(model.state_dict(), path)"
    )


def _shape(value: Any) -> Shape:
    return value.shape if isinstance(value, np.ndarray) else ()


def _misfit(inside: dict[str, Any], place: str, shapes: dict[str, Shape]) -> str | None:
    return first_misfit(inside, {place + key: shape for key, shape in shapes.items()})


def _index(key: str, place: str) -> int | None:
    """Of the layer that `key` belongs to, if it is in the Sequential at `place`."""
    found = re.match(rf"{re.escape(place)}(\d{{1,9}})\.", key)
    return int(found[1]) if found else None


def _trunk_misfit(layers: dict[str, Any], place: str) -> str | None:
    return _misfit({k: x for k, x in layers.items() if _index(k, place) in range(LAST_POOL + 1)}, place, FEATURES)


def _head_place(layers: dict[str, Any], trunk: str) -> str | None:
    """Of the `classifier` that lies beside the `features` at `trunk`."""
    if parent := re.fullmatch(rf"(.*)features\.{WRAPPERS}", trunk):
        head = re.compile(rf"{re.escape(parent[1])}classifier\.{WRAPPERS}")
        return next((found[0] for key in layers if (found := head.match(key))), None)
    return None


def _with_head(layers: dict[str, Any], place: str, heads: dict[str, str | None]) -> Found:
    """The convolutions at `place`, with their head only if it is torchvision's and nothing else may read from them."""
    trunk = {f"features.{key}": layers[place + key] for key in FEATURES}
    if (head := heads[place]) is None:
        return Found(place, trunk, NO_HEAD)
    classes = next(iter(_shape(layers.get(f"{head}6.weight"))), 0) or 1000
    shapes = expected_shapes(torchvision_network(classes), "classifier")
    if misfit := _misfit({key: x for key, x in layers.items() if key.startswith(head)}, head, shapes):
        return Found(place, trunk, f"its head is not torchvision's ({misfit})")
    widths = [(classes,), shapes["1.weight"][1:], shapes["6.weight"][1:]]  # of the logits, features and hidden units
    known = tuple(filter(None, heads.values()))
    for key, tensor in layers.items():
        if (_index(key, place) or 0) > LAST_POOL or (_shape(tensor)[1:] in widths and not key.startswith(known)):
            return Found(place, trunk, f"{key} is a further layer (if the model does not use it, save without it)")
    return Found(place, trunk | {f"classifier.{key}": layers[head + key] for key in shapes}, None)


def _same(a: dict[str, np.ndarray], b: dict[str, np.ndarray]) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[key], b[key]) for key in a)
