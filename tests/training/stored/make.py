"""How paused-1.tar.xz was made, with the release of format 1 (2f86ffc). Run it in an empty folder.

Each run is paused, and `losses.json` has the losses with which that release went on.
"""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

from alexnet_jax import train
from alexnet_jax.config import Mesh, Optimizer, Schedule, Stage, override
from tests.tiny import TINY, losses

BASE = replace(TINY, data="pack-1", steps=16, eval_every=99, checkpoint_every=99)
STAGES = (Stage(first_layer="head", cached_views=2), Stage(share=3, first_layer="conv3", rate=0.5))
RUNS = {}
for name in ("sgd", "nesterov", "paper", "lars", "adam", "adamw", "muon"):
    optimizer = Optimizer(name, weight_decay=0.05, bias_rate=2, trunk_rate=0.5, trunk_decay=3)
    plain = replace(BASE, optimizer=optimizer, learning_rate={"lars": 3.0}.get(name, 0.01))
    RUNS[name] = replace(plain, schedule=Schedule("cosine", warmup=0.4)), 5
    RUNS[f"{name}-stages"] = replace(plain, stages=STAGES, average=0.9, schedule=Schedule("linear", warmup=0.25)), 6
RUNS["cached"] = replace(RUNS["adamw-stages"][0], label_smoothing=0.1), 2
RUNS["plateau"] = replace(RUNS["paper"][0], steps=28, learning_rate=0.3, schedule=Schedule("plateau", patience=0)), 13
RUNS["rounds"] = replace(RUNS["adam"][0], mesh=Mesh("exchange", 2, update_every_round=True), fake_devices=2), 5
RUNS["rounds"] = override(RUNS["rounds"][0], {"augment.pca_noise": 0.1, "input.crop": "resized"}), 5

if __name__ == "__main__":
    import jax

    jax.config.update("jax_num_cpu_devices", 2)
    shutil.copytree(Path(__file__).with_name("pack-1"), "pack-1")
    for name, (config, pause) in RUNS.items():
        run = train(config, out=f"paused/{name}", stop_at=pause)
        later = train(config, out=shutil.copytree(run, f"later/{name}"), stop_at=pause + 6)
        (run / "losses.json").write_text(json.dumps(losses(later)))
        for events in run.glob("events.*"):
            events.unlink()
    with tarfile.open("paused-1.tar.xz", "w:xz") as archive:
        archive.add("paused", ".")
