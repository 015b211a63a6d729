"""What has a limit and no peer: the wait for --help, a checkpoint's stall, and the step's share of the machine.

python benchmarks/limits.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import jax
import numpy as np
from running import ENVIRONMENT, alexnet

from alexnet_jax.config import Config, Model
from alexnet_jax.training.job import settle

EVERY, SAVES = 6, 3


def step_gaps() -> np.ndarray:
    """Seconds from each step's line to the next, (saves, EVERY): each row opens with a checkpoint."""
    with tempfile.TemporaryDirectory() as out:
        flags = "--config", Path(__file__).with_name("plain_sgd.py"), "--data", "synthetic", "--out", out
        flags += "--model.variant", "torchvision", "--log-every", 1
        flags += "--checkpoint-every", EVERY, "--stop-at", EVERY * (SAVES + 1)
        command = [sys.executable, "-m", "alexnet_jax", "train", *map(str, flags)]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=ENVIRONMENT) as process:
            assert process.stderr
            gaps = np.diff([time.perf_counter() for line in process.stderr if line.startswith("step")])
    print("Seconds between steps:", gaps.round(2))
    return gaps[EVERY - 1 :].reshape(SAVES, EVERY)


def product_rate() -> float:
    """Operations a second in XLA's product of two large matrices."""
    square, product = jax.numpy.ones((2048, 2048)), jax.jit(jax.numpy.matmul)
    return 2 * 2048**3 / min(timeit.repeat(lambda: product(square, square).block_until_ready(), number=1, repeat=10))


def main() -> None:
    print(f"--help: {statistics.median(alexnet('--help').seconds for _ in range(5)):.2f} s (limit 0.3)")
    gaps = step_gaps()
    step = np.median(gaps[:, EVERY // 2 :])
    stalls, costs = gaps[:, 0] - step, (gaps - step).sum(1)
    print(f"A step: {step:.2f} s. Saves stall it by {stalls.round(2)} s; with the writing they cost {costs.round(2)} s")

    job = settle(Config(data="synthetic", model=Model("torchvision")), jax.devices()[:1], None)
    done, rate = job.phases()[0].step.lower(job.batch).cost_analysis()["flops"], product_rate()
    first, *others = (node.multiplications for node in job.record.network.nodes)
    direct = job.batch * (4 * first + 6 * sum(others))  # images need no gradient
    print(f"It does {done / 1e9:.0f} GFLOP, at {done / step / rate:.0%} of the product's {rate / 1e9:.0f} GFLOP/s.")
    print(f"Convolving directly would take {direct / 1e9:.0f} GFLOP, or {direct / rate:.2f} s at that rate.")


if __name__ == "__main__":
    main()
