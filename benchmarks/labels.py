"""How many swapped labels `alexnet check` has among its first 100 suspects, and in how many seconds.

    python benchmarks/labels.py MODEL cifar10/test [--peer] [--write]

Each of three seeds takes its own 100 images of every class folder, and gives 5% of them another label at random.
--peer ranks the same features with cleanlab instead, which must be installed with scikit-learn.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from tables import Table, machine

EACH, SWAPPED, FIRST = 100, 0.05, 100


def write_noisy(source: Path, folder: Path, seed: int) -> set[str]:
    """Returns the names of the files whose labels are wrong."""
    classes, random = sorted(path.name for path in source.iterdir()), np.random.default_rng(100 + seed)
    files = [path for name in classes for path in sorted((source / name).iterdir())[EACH * seed :][:EACH]]
    swapped, wrong = set(random.permutation(len(files))[: round(SWAPPED * len(files))]), set()
    for number, index in enumerate(random.permutation(len(files))):
        shift = random.integers(1, len(classes)) if index in swapped else 0
        label = classes[(classes.index(files[index].parent.name) + shift) % len(classes)]
        name = f"{label}/{number}{files[index].suffix}"
        (folder / label).mkdir(parents=True, exist_ok=True)
        shutil.copy(files[index], folder / name)
        wrong |= {name} if shift else set()
    return wrong


def ours(model: str, data: Path) -> dict[str, list[str]]:
    """The whole command, with nothing packed or compiled before."""
    command = [sys.executable, "-m", "alexnet_jax", "check", data, "--model", model, "--json"]
    environment = os.environ | {"ALEXNET_CACHE": str(data.with_name("cache"))}
    found = json.loads(subprocess.check_output([*command, "--out", data.with_suffix(".html")], env=environment))
    return {"check": [suspect["file"] for suspect in found["suspects"]]}


def peer(model: str, data: Path) -> dict[str, list[str]]:
    """cleanlab's rankings, from five-fold logistic regression at several strengths."""
    from cleanlab.rank import get_label_quality_scores
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import cross_val_predict

    from alexnet_jax.inference.pictures import list_pictures, picture_batches
    from alexnet_jax.inference.suspects import FeatureExtractor
    from alexnet_jax.store.models import read_model

    files, trained = list_pictures(data), read_model(model)
    features = np.concatenate(list(FeatureExtractor(trained)(picture_batches(files, trained.preprocessing))))
    features -= features.mean(0)
    values, vectors = np.linalg.eigh(features @ features.T)
    features = vectors * np.sqrt(values.clip(0))  # only rotated, into as many columns as images
    labels, rankings = np.unique([path.parent.name for path in files], return_inverse=True)[1], {}
    for strength in (1, 3, 10, 30):
        fit = LogisticRegression(C=strength, max_iter=500)
        chances = cross_val_predict(fit, features, labels, cv=5, method="predict_proba")
        for method in ("self_confidence", "normalized_margin"):
            order = np.argsort(get_label_quality_scores(labels, chances, method=method))
            rankings[f"cleanlab, {method}, C={strength}"] = [str(files[i].relative_to(data)) for i in order]
    return rankings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("images", type=Path)
    parser.add_argument("--peer", action="store_true")
    parser.add_argument("--write", action="store_true", help="put the row into docs/inference.md")
    options, shares, seconds = parser.parse_args(), defaultdict(list), []
    for seed in range(3):
        with tempfile.TemporaryDirectory() as scratch:
            wrong, start = write_noisy(options.images, data := Path(scratch, "photos"), seed), time.perf_counter()
            for name, ranking in (peer if options.peer else ours)(options.model, data).items():
                shares[name].append(len(wrong & set(ranking[:FIRST])) / len(wrong))
            seconds.append(time.perf_counter() - start)
    best = max(shares.values(), key=sum)
    caption = f"`{'/'.join(options.images.resolve().parts[-2:])}`, on {machine()}:"
    table = Table("inference.md", "labels", ("Method", "Three seeds", "Mean", "Seconds"), caption, options.write)
    method = f"cleanlab, the best of {len(shares)} settings" if options.peer else "`alexnet check`"
    time_taken = "" if options.peer else f"{np.mean(seconds):.0f}"
    table.add(method, ", ".join(f"{share:.0%}" for share in best), f"{np.mean(best):.0%}", time_taken)


if __name__ == "__main__":
    main()
