import subprocess
import sys

SCRIPT = """
import logging, os, pkgutil, signal, sys, warnings
import cv2, flax.linen, grain, jax, matplotlib, onnx, optax, orbax.checkpoint, pi_heif, scipy.io, scipy.special
from PIL import Image, PngImagePlugin

def state():
    return {
        "hooks": (sys.excepthook, sys.unraisablehook, [signal.getsignal(n) for n in (1, 2, 15)]),
        "logging": [(logger.level, logger.handlers[:]) for logger in map(logging.getLogger, (None, "absl"))],
        "environment": dict(os.environ),
        "jax": (dict(jax.config.values), jax._src.xla_bridge.backends_are_initialized()),
        "pillow": (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, "HEIF" in Image.OPEN),
        "matplotlib": dict(dict.items(matplotlib.rcParams)),
        "warnings": warnings.filters[:],
    }

import matplotlib.figure
before = state()
import alexnet_jax
for module in pkgutil.walk_packages(alexnet_jax.__path__, "alexnet_jax."):
    if not module.name.endswith("__main__"):
        __import__(module.name)
assert all(getattr(alexnet_jax, name) for name in alexnet_jax.__all__)
print(*(name for name, value in state().items() if value != before[name]))
"""


def test_importing_every_module_changes_no_global_state():
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True).split() == []
