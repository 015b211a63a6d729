"""Our speed beside PyTorch's, row by row, in one run.

    TORCH_PYTHON=... python benchmarks/speed.py [ROW...] [--photos FOLDER] [--repeats N] [--write]
    TORCH_PYTHON=... python benchmarks/speed.py --gpu

Contenders take turns; after the first round only the best of PyTorch's settings goes on.
--write puts the rows that ran into docs/performance.md.
"""

import argparse
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from input import repeat
from PIL import Image
from running import PEERS, alexnet, pytorch, run

from alexnet_jax.config import Model
from alexnet_jax.data.cores import cores
from alexnet_jax.data.images import find_pictures
from alexnet_jax.gpus import usable_gpus
from alexnet_jax.model.variants import build_network
from alexnet_jax.store.metrics import read_metrics
from alexnet_jax.store.models import read_model
from alexnet_jax.weights.files import write_weights

HERE, WARM_UP = Path(__file__).parent, 2
type Contenders = dict[str, Callable[[], list[float]]]  # each gives its rates, after warming up


@dataclass
class Bench:
    scratch: Path
    photos: Path | None
    device: str
    compiled: bool
    defaults: bool
    peak_bytes: int = 0

    def fresh(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    @cached_property
    def pictures(self) -> list[Path]:
        """The user's, or 200 generated ones of ImageNet's usual size."""
        if self.photos:
            return find_pictures(self.photos)
        rng, folder = np.random.default_rng(0), self.fresh()
        for i in range(200):
            (folder / str(i)).mkdir()
            blur = Image.fromarray(rng.integers(0, 256, (20, 26, 3), np.uint8)).resize((500, 375))
            grainy = (np.array(blur) + rng.normal(0, 8, (375, 500, 3))).clip(0, 255).astype(np.uint8)
            Image.fromarray(grainy).save(folder / str(i) / "0.jpg", quality=95)
        return find_pictures(folder)

    def folder(self, count: int) -> Path:
        if not (folder := self.scratch / f"{count}-files").exists():
            repeat(self.pictures, folder, count)
        return folder

    @cached_property
    def weights(self) -> Path:
        """A file that torchvision loads too, whose classes include the pictures' folders."""
        run, path = self.fresh(), self.scratch / "alexnet.safetensors"
        self.train(run, "--model.variant", "torchvision", "--data", "synthetic", "--batch-size", 2, "--steps", 1)
        names = sorted({picture.parent.name for picture in self.pictures})
        write_weights(
            replace(read_model(run), classes=(*names, *(f"other {i}" for i in range(len(names), 1000)))), path
        )
        return path

    def train(self, out: Path, *flags: object) -> list[dict]:
        places = "--out", out, "--pack-dir", self.scratch / "packs"
        self.peak_bytes = alexnet("train", "--config", HERE / "plain_sgd.py", *places, *flags).peak_bytes
        return [row for row in read_metrics(out) if "loss" in row]

    def training(
        self,
        variant: str = "torchvision",
        batch: int = 128,
        *,
        size: int | None = None,
        precision: str = "float32",
        processes: int = 1,
        files: str | None = None,
        window: int = 1,
        windows: int = 5,
    ) -> Contenders:
        """Images/s in `windows` windows of `window` steps, after WARM_UP more. `files` is the pack's encoding."""
        windows += WARM_UP
        data = self.folder(max(2000, 20 * batch) if self.device == "cuda" else 2000) if files else None
        flags = ["--model.variant", variant, "--model.image-size", size, "--batch-size", batch]
        flags += ["--precision", precision, "--processes", processes, "--log-every", window]
        flags += ["--data", data or "synthetic", "--input.encoding", files or "auto", "--input.val-fraction", 0]
        network = build_network(
            Model(variant, image_size=size), len({p.parent for p in self.pictures}) if files else 1000
        )
        rows = [
            {"kind": type(node.layer).__name__, "layer": vars(node.layer), "input": node.input}
            | {"edges": getattr(node.layer, "edges", None), "bias": "bias" in node.parameters}
            for node in network.nodes
        ]

        def ours() -> list[float]:
            logged = self.train(self.fresh(), *flags, "--stop-at", window * windows)
            return [row["images_per_second"] for row in logged[WARM_UP:]]

        def peer(tuned: bool = True, compiled: bool = False, workers: int = 0) -> list[float]:
            settings = {"rows": rows, "batch": batch, "precision": precision, "processes": processes, "folder": data}
            settings |= {"window": window, "windows": windows, "device": self.device, "store": self.fresh() / "store"}
            done = pytorch("step.py", tuned, compiled=compiled, workers=workers, **settings)
            return json.loads(done.output.splitlines()[-1])[WARM_UP:]

        workers = cores() if files else 0
        contenders: Contenders = {"ours": ours, "tuned": partial(peer, workers=workers)}
        if self.compiled and not files:
            contenders["compiled"] = partial(peer, compiled=True)
        return contenders | ({"defaults": partial(peer, tuned=False, workers=workers)} if self.defaults else {})

    def headline(self) -> Contenders:
        stock = [sys.executable, PEERS / "stock_jax.py", 128, 3]
        extra = {"stock JAX": lambda: json.loads(run(stock).output)[1:]} if self.defaults else {}
        return self.training(windows=7) | extra

    def whole_process(self, command: str, count: int) -> Contenders:
        """Pictures/s from start to exit, with programs compiled before and nothing packed."""
        path = self.folder(count) if count > 1 else self.pictures[0]

        def ours() -> list[float]:
            arguments = ["--data", path, "--pack-dir", self.fresh()] if command == "eval" else [path]
            return [count / alexnet(command, self.weights, *arguments, "--json").seconds]

        def peer(tuned: bool = True, workers: int = 0) -> list[float]:
            return [count / pytorch("inference.py", tuned, weights=self.weights, path=path, workers=workers).seconds]

        ours(), peer()
        contenders: Contenders = {"ours": ours, "tuned": peer, "defaults": partial(peer, tuned=False)}
        return contenders | ({"with workers": partial(peer, workers=cores())} if count > 1 else {})

    def warm_logits(self) -> Contenders:
        script = "import alexnet_jax, sys, timeit; m = alexnet_jax.load(sys.argv[1]);"
        script += "print(timeit.repeat(lambda: m.logits(sys.argv[2]), number=1, repeat=60))"
        peer = partial(pytorch, "inference.py", weights=self.weights, path=self.pictures[0], calls=60)
        runs = {"ours": partial(run, [sys.executable, "-c", script, self.weights, self.pictures[0]])}
        runs |= {"tuned": peer, "defaults": partial(peer, tuned=False)}
        return {name: lambda go=go: [1 / s for s in json.loads(go().output)[20:]] for name, go in runs.items()}

    def check_gpu(self) -> None:
        """Speed means nothing unless the GPU computes what the CPU does, and learns."""
        flags = "--data", "synthetic", "--batch-size", 16, "--stop-at", 6, "--log-every", 1, "--learning-rate", 0.03
        gpu, cpu = (
            np.diff([row["loss"] for row in self.train(self.fresh(), *flags, *on)])
            for on in (["--precision", "bfloat16"], ["--fake-devices", 1])
        )
        # Any network starts at the log of the class count, so it is the changes that are compared.
        assert np.linalg.norm(gpu - cpu) < 0.2 * np.linalg.norm(cpu), (gpu, cpu)
        alexnet("train", "--config", "quickstart", "--out", out := self.fresh())
        assert read_metrics(out)[-1]["top1"] >= 0.9
        print(f"The loss changes by {gpu} here, and by {cpu} in float32 on the CPU. The quickstart learns.")


# name: (description, target ratio, contenders)
type Rows = dict[str, tuple[str, float, Callable[[Bench], Contenders]]]
CPU: Rows = {
    "step": ("Training step, `torchvision`, batch 128", 2.0, Bench.headline),
    **{v: (f"The same, `{v}`", 2.0, partial(Bench.training, variant=v)) for v in ("paper", "caffe", "owt_bn")},
    "small": ("The same, `small`", 2.0, partial(Bench.training, variant="small", window=4)),
    "batch32": ("`torchvision`, batch 32", 1.5, partial(Bench.training, batch=32, window=2)),
    "batch512": ("`torchvision`, batch 512", 1.5, partial(Bench.training, batch=512, windows=2)),
    "untuned": ("`torchvision`, 160 pixels, batch 80", 1.5, partial(Bench.training, batch=80, size=160, window=2)),
    "gloo64": ("Two processes of 64 images, against DDP", 2.0, partial(Bench.training, processes=2)),
    "gloo16": (
        "Two processes of 16 images, against DDP",
        1.3,
        partial(Bench.training, batch=32, processes=2, window=2),
    ),
    "files": (
        "Training from JPEG files, after packing",
        2.2,
        partial(Bench.training, files="jpeg", window=3, windows=3),
    ),
    "bfloat16": ("bfloat16, against autocast", 1.1, partial(Bench.training, precision="bfloat16")),
    "eval": ("`eval` of 2,000 files, whole process", 1.6, partial(Bench.whole_process, command="eval", count=2000)),
    "folder": (
        "`predict` of 200 files, whole process",
        1.6,
        partial(Bench.whole_process, command="predict", count=200),
    ),
    "logits": ("`.logits` of one file, warm", 1.0, Bench.warm_logits),
    "one": ("`predict` of one file, whole process", 1.3, partial(Bench.whole_process, command="predict", count=1)),
}
ON_GPU = partial(Bench.training, batch=1024, precision="bfloat16")
GPU: Rows = {
    "gpu-step": ("GPU: training step, bfloat16, batch 1,024", 1.3, partial(ON_GPU, window=40)),
    "gpu-jpeg": ("GPU: training from a JPEG pack", 8.0, partial(ON_GPU, files="jpeg", window=2 * cores(), windows=2)),
    "gpu-raw": ("GPU: training from a raw pack", 8.0, partial(ON_GPU, files="raw", window=2 * cores(), windows=2)),
}


def measure(bench: Bench, name: str, repeats: int) -> str:
    """A row of the table. The peer is whichever of PyTorch's settings did best."""
    description, target, make = (CPU | GPU)[name]
    contenders, bench.peak_bytes = make(bench), 0
    rates = {contender: time() for contender, time in contenders.items()}
    best = max(rates.keys() - {"ours", "stock JAX"}, key=lambda contender: statistics.median(rates[contender]))
    for _ in range(repeats - 1):
        for contender in ("ours", best):
            rates[contender] += contenders[contender]()
    middle = {contender: statistics.median(values) for contender, values in rates.items()}
    print(f"{name}: " + ", ".join(f"{contender} {rate:.4g}" for contender, rate in middle.items()), file=sys.stderr)

    def cell(contender: str) -> str:
        if not (values := rates.get(contender)):
            return ""
        median, least, most = (f"{f(values):,.{2 * (max(values) < 10)}f}" for f in (statistics.median, min, max))
        return f"{median} ({least}–{most})" if len(values) > 1 else median

    cells = [f"`{name}`", description, cell("ours"), f"{cell(best)} {best}", cell("defaults"), cell("stock JAX")]
    cells += [
        f"**{middle['ours'] / middle[best]:.2f}**",
        f"{target}",
        f"{bench.peak_bytes / 1e9:.1f}" if bench.peak_bytes else "",
    ]
    return f"| {' | '.join(cells)} |"


def write(name: str, row: str) -> None:
    page = HERE.parent / "docs" / "performance.md"
    text, count = re.subn(rf"(?m)^\| `{name}` \|.*$", lambda _: row, page.read_text())
    page.write_text(text if count else text.replace("\n\n<!-- end of table -->", f"\n{row}\n\n<!-- end of table -->"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(CPU | GPU))
    parser.add_argument("--photos", type=Path, help="class folders of real JPEGs; default: generated ones")
    parser.add_argument("--repeats", type=int, help="default: 2, or 1 on a GPU")
    parser.add_argument("--gpu", action="store_true", help="check the GPU, then time its rows")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile, PyTorch's defaults, stock JAX")
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    if "TORCH_PYTHON" not in os.environ or set(options.rows) - set(CPU | GPU):
        parser.error("set TORCH_PYTHON to a Python that has PyTorch, and name only rows that --help lists")
    if options.gpu and not usable_gpus():
        parser.error("--gpu needs an NVIDIA GPU and the cuda extra")
    with tempfile.TemporaryDirectory() as scratch:
        full = not options.quick
        bench = Bench(Path(scratch), options.photos, "cuda" if options.gpu else "cpu", full, full and not options.gpu)
        if options.gpu:
            bench.check_gpu()
        for name in options.rows or (GPU if options.gpu else CPU):
            print(row := measure(bench, name, options.repeats or (1 if options.gpu else 2)), flush=True)
            if options.write:
                write(name, row)


if __name__ == "__main__":
    main()
