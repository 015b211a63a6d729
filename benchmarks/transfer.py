"""`finetune` and `caltech256` beside the baseline recipe in PyTorch, from the same pretrained convolutions.

    TORCH_PYTHON=... python benchmarks/transfer.py WEIGHTS.safetensors DATA [--seeds 3]

DATA has train/ and test/ class folders. Each class gives 100 training, 10 validation and 200 test images.
Seconds are whole processes, packing included, and leave out scoring the test images.
"""

import argparse
import json
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from running import alexnet, pytorch

from alexnet_jax.config import load_config


def draw(source: Path, folder: Path) -> None:
    for name in sorted(path.name for path in (source / "train").iterdir()):
        train, test = (sorted((source / split / name).iterdir()) for split in ("train", "test"))
        for split, files in {"fit/train": train[:100], "fit/val": train[100:110], "test": test[:200]}.items():
            (folder / split / name).mkdir(parents=True)
            for file in files:
                (folder / split / name / file.name).symlink_to(file.resolve())
    for split in ("train", "val"):
        (folder / split).symlink_to(folder / "fit" / split)


def ours(config: str, weights: Path, data: Path, seed: int, *flags: object) -> tuple[float, float]:
    out = Path(tempfile.mkdtemp(dir=data.parent))
    places = "--data", data / "fit", "--out", out / "run", "--pack-dir", out / "packs"
    seconds = alexnet("train", "--config", config, "--init", weights, "--seed", seed, *places, *flags).seconds
    scored = alexnet("eval", out / "run", "--data", data / "test", "--pack-dir", data.parent / "packs", "--json")
    return json.loads(scored.output)["top1"], seconds


def frozen_steps(examples: int) -> int:
    config = load_config("finetune")
    steps = round(config.epochs * examples / config.reference_batch)
    return round(steps * config.stages[0].share / sum(stage.share for stage in config.stages))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("source", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    options, results = parser.parse_args(), defaultdict(list)
    with tempfile.TemporaryDirectory() as scratch:
        draw(options.source, data := Path(scratch, "data"))
        pause = "--stop-at", frozen_steps(len(list(data.glob("fit/train/*/*"))))
        for seed in range(options.seeds):
            frozen, whole = json.loads(pytorch("transfer.py", weights=options.weights, data=data, seed=seed).output)
            latest = {"Baseline in PyTorch, frozen stage": frozen, "Baseline in PyTorch": whole}
            latest["`caltech256`"] = ours("caltech256", options.weights, data, seed, "--input.test-fraction", 0)
            latest["`finetune`, frozen stage"] = ours("finetune", options.weights, data, seed, *pause)
            latest["`finetune`"] = ours("finetune", options.weights, data, seed)
            print(f"Seed {seed}: {latest}", flush=True)
            for name, result in latest.items():
                results[name].append(result)
    print("| | Top-1 % | Seconds |\n|---|---|---|")
    for name, runs in results.items():
        top1, seconds = np.transpose(runs)
        spread = f" ± {100 * top1.std(ddof=1):.1f}" if len(runs) > 1 else ""
        print(f"| {name} | {100 * top1.mean():.1f}{spread} | {seconds.mean():.0f} |")


if __name__ == "__main__":
    main()
