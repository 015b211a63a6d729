"""Copies, which are files with the same bytes, and near-copies, which are one picture resized or compressed again.

Near-copies are found by their sketches: 16 × 16 greys and 2 × 2 colours. A k-d tree on a summary of the sketches
proposes a few neighbours for each, so that the time is n log n, and `_alike` decides.
"""

import struct
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from PIL import Image

from alexnet_jax.data.cores import cores
from alexnet_jax.data.pack import Split

SIDE = 16
SKETCH = np.dtype([("grey", "u1", SIDE * SIDE), ("colour", "u1", 12), ("size", "<u4", 2)])
NEIGHBOURS, BLOCK = 4, 2**13
LEAST_CONTRAST = 2  # grey levels: a flatter picture is too like every other flat one
UNKNOWN = 2**32 - 1  # the long side of a picture that was reduced before it was sketched
FEW = 5  # near-copies that may be most of a class without being taken for a fixed camera's


def sketch(image: Image.Image, size: tuple[int, int] | None = None) -> bytes:
    """A `SKETCH` of an RGB picture. `size` stands in for its own."""
    small = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR, reducing_gap=8)
    return small.convert("L").tobytes() + small.reduce(SIDE // 2).tobytes() + struct.pack("<2I", *size or image.size)


def copy_groups(splits: Mapping[str, Split]) -> list[list[tuple[str, int]]]:
    """The groups of two or more copies and near-copies among these images, each as a split's name and an index.

    For all the images of a data set, pass its `with_copies`.
    """
    places = [(name, index) for name, split in splits.items() for index in range(len(split))]
    packed = all(split.rows["sketch"].all() for split in splits.values())

    def sketches(start: int) -> bytes:
        find = _packed_sketch if packed else _view_sketch
        return b"".join(find(splits[name], index) for name, index in places[start : start + 64])

    with ThreadPoolExecutor(cores()) as pool:
        found = np.frombuffer(b"".join(pool.map(sketches, range(0, len(places), 64))), SKETCH)
    digests = np.concatenate([split.digests for split in splits.values()])
    labels = np.concatenate([split.labels for split in splits.values()])
    return [[places[i] for i in group] for group in find_groups(digests, found, labels)]


def _packed_sketch(split: Split, index: int) -> bytes:
    row = split.rows[index]
    return split.read(int(row["offset"] + row["length"]), SKETCH.itemsize, int(row["sketch"]))


def _view_sketch(split: Split, index: int) -> bytes:
    """Of the central square, which is all that every split keeps."""
    row = split.rows[index]
    size = (row["width"], row["height"]) if row["whole"] else (split.resize, UNKNOWN)
    return sketch(Image.fromarray(split.view(index)), size)


def find_groups(digests: np.ndarray, sketches: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    """The indices in each group of two or more. The groups do not depend on the order of the images."""
    _, first, files = np.unique(digests, return_index=True, return_inverse=True)
    groups = _near_groups(sketches, first)[files]
    # Where most of a class looks the same, as from a fixed camera, looking the same is no sign of a copy.
    distinct = np.unique(np.c_[labels, groups, files], axis=0)
    pairs, counts = np.unique(distinct[:, :2], axis=0, return_counts=True)
    scenes = pairs[(counts > FEW) & (2 * counts > np.bincount(distinct[:, 0])[pairs[:, 0]]), 1]
    groups = np.where(np.isin(groups, scenes), len(first) + files, groups)
    shared = np.flatnonzero(np.bincount(groups)[groups] > 1)
    shared = shared[np.argsort(groups[shared], kind="stable")]
    return np.split(shared, np.flatnonzero(np.diff(groups[shared])) + 1) if len(shared) else []


def _near_groups(sketches: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    """A group's number for each of `sketches[chosen]`."""
    from scipy.sparse import coo_array  # late: only where a split is made
    from scipy.sparse.csgraph import connected_components
    from scipy.spatial import KDTree

    def blocks(indices: np.ndarray) -> list[np.ndarray]:
        return np.array_split(indices, 1 + len(indices) // BLOCK)

    def joined(members: np.ndarray) -> np.ndarray:
        summaries = np.concatenate([_summary(sketches[block]) for block in blocks(members)])
        tree, pairs = KDTree(summaries), []
        for block in blocks(tree.indices):  # in the tree's own order, for memory locality
            # A near-copy differs a little along every axis, so a rough search finds it.
            _, found = tree.query(summaries[block], 1 + NEIGHBOURS, eps=4, distance_upper_bound=24, workers=cores())
            a, b = np.broadcast_arrays(block[:, None], found)
            a, b = (side[(found != block[:, None]) & (found < len(members))] for side in (a, b))
            pairs.append(np.stack([a, b])[:, _alike(sketches[members[a]], sketches[members[b]])])
        a, b = np.hstack(pairs)
        return connected_components(coo_array((np.ones(len(a), bool), (a, b)), (len(members),) * 2), directed=False)[1]

    groups = joined(chosen)
    # A large group may come out in parts, each holding all its members' neighbours. Join one member of each again.
    while np.bincount(groups).max() > NEIGHBOURS:
        merged = joined(chosen[np.unique(groups, return_index=True)[1]])
        if merged.max() == groups.max():
            break
        groups = merged[groups]
    return groups


def _summary(sketches: np.ndarray) -> np.ndarray:
    """(n, 19): 4 × 4 greys and the mean colour."""
    greys = sketches["grey"].reshape(-1, 4, SIDE // 4, 4, SIDE // 4).mean((2, 4)).reshape(-1, 16)
    return np.hstack([greys, sketches["colour"].reshape(-1, 4, 3).mean(1)])


def _alike(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Whether each pair differs only by what compression and resizing do, and by little beside its own contrast.

    Both leave more in the sketch of a small picture, whose cells average fewer pixels.
    """
    side = np.minimum(a["size"].min(1), b["size"].min(1)).clip(1)
    same_size = ((a["size"] == b["size"]) & (a["size"] != UNKNOWN)).all(1)
    allowed = np.where(same_size, 1.25 + 60 / side, 2.5 + 150 / side)  # grey levels
    contrast = np.minimum(a["grey"].std(1, np.float32), b["grey"].std(1, np.float32))
    grey, colour = (abs(a[part].astype(np.int32) - b[part]) for part in ("grey", "colour"))
    close = np.sqrt((grey * grey).mean(1)) <= np.minimum(allowed, contrast / 4)
    return close & (grey.max(1) <= 5 * allowed) & (colour.max(1) <= 2 + allowed) & (contrast >= LEAST_CONTRAST)


def among(digests: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Which of these files have a copy among the others."""
    ordered = np.sort(others)
    return np.searchsorted(ordered, digests) != np.searchsorted(ordered, digests, side="right")


def in_two_classes(digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The digests of files that have more than one label."""
    order = np.argsort(digests)
    digests, labels = digests[order], labels[order]
    return np.unique(digests[1:][(digests[1:] == digests[:-1]) & (labels[1:] != labels[:-1])])
