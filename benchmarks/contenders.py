"""The work that benchmarks/speed.py times, as each contender does it."""

import itertools
import json
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from PIL import Image
from running import CHECKOUT, PEERS, alexnet, python, pytorch

from alexnet_jax.config import Model, flag
from alexnet_jax.data.cores import cores
from alexnet_jax.data.images import find_pictures
from alexnet_jax.model.variants import build_network
from alexnet_jax.store.metrics import read_metrics

OURS, OTHER, DEFAULTS, STOCK = "ours", "other checkout", "defaults", "stock JAX"
PLAIN_SGD = Path(__file__).with_name("plain_sgd.py")
TORCHVISION = Model("torchvision")
WARM_UP = 2  # windows
FIT = """
import sys, optax
from alexnet_jax import AlexNet, fit

optimizer = optax.chain(optax.add_decayed_weights(5e-4), optax.sgd(1e-4, momentum=0.9))
fit(AlexNet("torchvision", classes=1000), optimizer, "synthetic", steps=10**6, batch_size=128, out=sys.argv[1],
    log_every=1, checkpoint_every=10**6, stop_at=int(sys.argv[2]))
"""
LOGITS = """
import sys, timeit, alexnet_jax

model = alexnet_jax.load(sys.argv[1])
print(timeit.repeat(lambda: model.logits(sys.argv[2]), number=1, repeat=60))
"""
type Contenders = dict[str, Callable[[], list[float]]]  # each gives its measurements, after warming up


@dataclass
class Bench:
    scratch: Path
    device: str = "cpu"
    photos: Path | None = None
    cifar: str = "cifar10"
    against: Path | None = None
    pytorch: bool = True
    quick: bool = False
    peak_bytes: int = 0  # of our latest training process
    made: dict[object, Path] = field(default_factory=dict)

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

    @cached_property
    def classes(self) -> list[str]:
        return sorted({picture.parent.name for picture in self.pictures})

    def folder(self, count: int) -> Path:
        """The pictures, repeated. Each copy ends in bytes of its own, so that nobody can save work on a repeat."""
        if count not in self.made:
            self.made[count] = self.fresh()
            for i, picture in zip(range(count), itertools.cycle(self.pictures)):
                path = self.made[count] / picture.parent.name / f"{i}{picture.suffix}"
                path.parent.mkdir(exist_ok=True)
                path.write_bytes(picture.read_bytes() + b"%d" % i)
        return self.made[count]

    def weights(self, checkout: Path) -> Path:
        """This checkout's export of a net with 1,000 classes, among them the pictures'. torchvision loads it too."""
        if checkout not in self.made:
            rng, data, out = np.random.default_rng(0), self.fresh(), self.fresh()
            for name in [*self.classes, *(f"other {i}" for i in range(len(self.classes), 1000))]:
                (data / name).mkdir()
                Image.fromarray(rng.integers(0, 256, (8, 8, 3), np.uint8)).save(data / name / "0.png")
            flags = "--model.variant", "torchvision", "--data", data, "--input.val-fraction", 0, "--batch-size", 2
            self.train(*flags, "--steps", 1, checkout=checkout, out=out)
            self.made[checkout] = self.fresh() / "alexnet.safetensors"
            alexnet("export", out, self.made[checkout], checkout=checkout)
            self.peak_bytes = 0
        return self.made[checkout]

    def train(
        self, *flags: object, config: object = PLAIN_SGD, checkout: Path = CHECKOUT, out: Path | None = None
    ) -> list[dict]:
        """The rows that `alexnet train` logs."""
        out = out or self.fresh()
        places = "--out", out, "--pack-dir", self.scratch / ("packs" if checkout == CHECKOUT else "other packs")
        done = alexnet("train", "--config", config, *places, *flags, checkout=checkout)
        if checkout == CHECKOUT:
            self.peak_bytes = done.peak_bytes
        return read_metrics(out)

    def line_up(self, ours: Callable[[Path], list[float]], peers: Contenders) -> Contenders:
        checkouts = {OURS: CHECKOUT} | ({OTHER: self.against} if self.against else {})
        return {name: partial(ours, checkout) for name, checkout in checkouts.items()} | (peers if self.pytorch else {})

    def training(
        self,
        model: Model = TORCHVISION,
        batch: int = 128,
        *,
        precision: str = "float32",
        processes: int = 1,
        files: int = 0,
        encoding: str = "jpeg",
        place: str = "host",
        window: int = 1,
        windows: int = 5,
        defaults: bool = False,
    ) -> Contenders:
        """Images/s in `windows` windows of `window` steps, after WARM_UP more: on noise, or on so many files.

        `defaults` adds PyTorch without its tuning, which is slow to time and never the best peer.
        """
        windows += WARM_UP
        data = self.folder(files) if files else None
        flags = [*_flags(model), "--batch-size", batch, "--precision", precision, "--processes", processes]
        flags += ["--log-every", window, "--stop-at", window * windows, "--data", data or "synthetic"]
        flags += ["--input.encoding", encoding, "--input.val-fraction", 0] if files else []
        nodes = [
            {"kind": type(node.layer).__name__, "layer": vars(node.layer), "input": node.input}
            | {"edges": getattr(node.layer, "edges", None), "bias": "bias" in node.parameters}
            for node in build_network(model, len(self.classes) if files else 1000).nodes
        ]

        def ours(checkout: Path) -> list[float]:
            placed = files and (checkout == CHECKOUT or _has_flag(checkout, "--input.place"))
            return _rates(self.train(*flags, *(["--input.place", place] if placed else []), checkout=checkout))

        def peer(tuned: bool = True, mode: str | None = None) -> list[float]:
            settings = {"nodes": nodes, "batch": batch, "precision": precision, "processes": processes, "folder": data}
            settings |= {"window": window, "windows": windows, "device": self.device, "store": self.fresh() / "store"}
            done = pytorch("step.py", tuned, mode=mode, workers=cores(), **settings)
            return json.loads(done.output.splitlines()[-1])[WARM_UP:]

        peers: Contenders = {"tuned": peer}
        if not self.quick and not files:
            peers["compiled"] = partial(peer, mode="default")
            peers |= {"CUDA graphs": partial(peer, mode="reduce-overhead")} if self.device == "cuda" else {}
        if defaults and not self.quick:
            peers[DEFAULTS] = partial(peer, tuned=False)
        return self.line_up(ours, peers)

    def headline(self) -> Contenders:
        stock = {STOCK: lambda: json.loads(python(PEERS / "stock_jax.py", 128, 3).output)[1:]}
        return self.training(windows=7, defaults=True) | (stock if self.pytorch and not self.quick else {})

    def fit(self) -> Contenders:
        def ours() -> list[float]:
            self.peak_bytes = python("-c", FIT, out := self.fresh(), WARM_UP + 7).peak_bytes
            return _rates(read_metrics(out))

        def command() -> list[float]:
            peak_bytes, rates = self.peak_bytes, self.training(windows=7)[OURS]()
            self.peak_bytes = peak_bytes
            return rates

        return {OURS: ours, "the command": command}

    def resident(self, files: int, **step: object) -> Contenders:
        on_files = self.training(files=files, encoding="raw", place="device", **step)
        return {OURS: on_files[OURS], "`synthetic`": self.training(**step)[OURS]}

    def cifar_seconds(self, *flags: object) -> Contenders:
        def ours(checkout: Path) -> list[float]:
            rows = self.train("--data", self.cifar, *flags, config="cifar10", checkout=checkout)
            return [max(row.get("seconds", 0) for row in rows)]

        return self.line_up(ours, {})

    def whole_process(self, command: str, count: int) -> Contenders:
        """Pictures/s from start to exit, with programs compiled before and nothing packed."""
        path = self.folder(count) if count > 1 else self.pictures[0]

        def ours(checkout: Path) -> list[float]:
            arguments = ["--data", path, "--pack-dir", self.fresh()] if command == "eval" else [path]
            done = alexnet(command, self.weights(checkout), *arguments, "--json", checkout=checkout)
            assert command != "eval" or json.loads(done.output)["count"] == count, "eval left pictures out"
            return [count / done.seconds]

        def peer(tuned: bool = True, workers: int = 0) -> list[float]:
            done = pytorch("inference.py", tuned, weights=self.weights(CHECKOUT), path=path, workers=workers)
            return [count / done.seconds]

        peers: Contenders = {"tuned": peer, DEFAULTS: partial(peer, tuned=False)}
        contenders = self.line_up(ours, peers | ({"with workers": partial(peer, workers=cores())} if count > 1 else {}))
        for name in contenders.keys() & {OURS, OTHER, "tuned"}:
            contenders[name]()
        return contenders

    def warm_logits(self) -> Contenders:
        def rates(seconds: str) -> list[float]:
            return [1 / call for call in json.loads(seconds)[20:]]

        def ours(checkout: Path) -> list[float]:
            return rates(python("-c", LOGITS, self.weights(checkout), self.pictures[0], checkout=checkout).output)

        def peer(tuned: bool = True) -> list[float]:
            settings = {"weights": self.weights(CHECKOUT), "path": self.pictures[0], "calls": 60}
            return rates(pytorch("inference.py", tuned, **settings).output)

        return self.line_up(ours, {"tuned": peer, DEFAULTS: partial(peer, tuned=False)})

    def check_gpu(self) -> None:
        """Speed means nothing unless the GPU computes what the CPU does, and learns."""
        flags = "--data", "synthetic", "--batch-size", 16, "--stop-at", 6, "--log-every", 1, "--learning-rate", 0.03
        gpu, cpu = (
            np.diff([row["loss"] for row in self.train(*flags, *on) if "loss" in row])
            for on in (["--precision", "bfloat16"], ["--fake-devices", 1])
        )
        # Any network starts at the log of the class count, so it is the changes that are compared.
        assert np.linalg.norm(gpu - cpu) < 0.2 * np.linalg.norm(cpu), (gpu, cpu)
        assert [row["top1"] for row in self.train(config="quickstart") if "top1" in row][-1] >= 0.9
        print(f"The loss changes by {gpu} here, and by {cpu} in float32 on the CPU. The quickstart learns.")


def _rates(rows: list[dict]) -> list[float]:
    return [row["images_per_second"] for row in rows if "loss" in row][WARM_UP:]


def _flags(model: Model) -> list[object]:
    changed = {name: value for name, value in vars(model).items() if value != getattr(Model(), name)}
    return [word for name, value in changed.items() for word in (flag(f"model.{name}"), *np.ravel(value))]


def _has_flag(checkout: Path, name: str) -> bool:
    return name in alexnet("train", "--help", checkout=checkout).output
