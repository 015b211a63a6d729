"""The recipe of "One weird trick", on eight GPUs: 128 images on each, and eight times the rate.

    python launch/train.py --config configs/imagenet_8gpu.py --data /data/imagenet

Published: 56.72% top-1 in 15.68 hours, and 57.14% in 15.91 with the variable batch size
(--mesh.layout broadcast --mesh.model 8 --mesh.update-every-round). Those are quoted from Krizhevsky,
arXiv:1404.5997, and not checked against its text. We have not measured its accuracy.

Departures: those of imagenet_1gpu; the planner picks the layout, where the paper uses scheme (b); and the
rate rises over the first two epochs, since He's initialisation starts with larger gradients than the paper's.
"""

from alexnet_jax.config import Config, load_config, override


def get_config() -> Config:
    changes = {"reference_batch": 1024, "learning_rate": 0.08, "schedule.warmup": 2 / 90, "mesh.devices": 8}
    return override(load_config("imagenet_1gpu"), changes | {"name": "imagenet_8gpu"})
