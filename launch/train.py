"""`alexnet train`, as a script: python launch/train.py --config configs/imagenet_8gpu.py --data /data/imagenet"""

import sys

from alexnet_jax.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
