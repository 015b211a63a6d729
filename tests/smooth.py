"""A config (this file is one) whose table has no ReLU and no max pooling, and so no tie for rounding to tip.

Whole runs of it agree across meshes, kernels and processors. It also compiles in a moment.
"""

from dataclasses import replace

from alexnet_jax import AverageTo, BatchNorm, Conv, Dense, Dropout, Tanh
from alexnet_jax.config import Model
from tests.tiny import TINY

TABLE = [Conv(4, 3), BatchNorm(), Tanh(), AverageTo(2), Dense(16), Tanh(), Dropout(0.2)]
SMOOTH = replace(TINY, name="smooth", model=Model(TABLE, image_size=8), steps=12, eval_every=6, checkpoint_every=6)


def get_config():
    return SMOOTH
