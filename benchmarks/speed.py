"""Our speed beside PyTorch's, row by row, in one run.

    TORCH_PYTHON=... python benchmarks/speed.py [ROW...] [--photos FOLDER] [--write]
    TORCH_PYTHON=... python benchmarks/speed.py --gpu [GROUP or ROW...]
    python benchmarks/speed.py [ROW...] --against OTHER_CHECKOUT --no-pytorch

Contenders take turns; after the first round only the best of PyTorch's settings goes on.
Each of the GPU's groups is sized for under eight minutes on a cold machine.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median

from contenders import OTHER, OURS, STOCK, TORCHVISION, Bench, Contenders
from running import ENVIRONMENT
from tables import Table, machine

from alexnet_jax.config import Model, load_config
from alexnet_jax.gpus import usable_gpus
from alexnet_jax.ops.backend import cpu_has_bfloat16

HEADINGS = {
    "CPU": ["Row", "Work", "Ours", "Best peer", "Ratio", "Other peers", "Our peak GB"],
    "GPU": ["Row", "Work", "Ours", "Best peer", "Ratio"],
}
type Results = dict[str, list[float]]


@dataclass(frozen=True)
class Row:
    work: str
    target: str
    contenders: Callable[[Bench], Contenders]
    needs_photos: bool = False


def training(*arguments: object, **options: object) -> Callable[[Bench], Contenders]:
    return lambda bench: bench.training(*arguments, **options)


def whole_process(command: str, count: int, target: str) -> Row:
    work = f"`{command}` of {f'{count:,} files' if count > 1 else 'one file'}, whole process"
    return Row(work, target, partial(Bench.whole_process, command=command, count=count), needs_photos=True)


CPU = {
    "step": Row("Training step, `torchvision`, batch 128", "3×", Bench.headline),
    "fit": Row("The same through `fit`, from plain Python", "0.9×", Bench.fit),
    **{name: Row(f"Training step, `{name}`", "2×", training(Model(name))) for name in ("paper", "caffe", "owt_bn")},
    "small": Row("Training step, `small`", "2×", training(Model("small"), window=4)),
    "batch32": Row("`torchvision`, batch 32", "1.5×", training(batch=32, window=2)),
    "batch512": Row("`torchvision`, batch 512", "1.5×", training(batch=512, windows=2)),
    "untuned": Row(
        "`torchvision`, 160 pixels, batch 80", "1.5×", training(Model("torchvision", image_size=160), 80, window=2)
    ),
    "gloo64": Row("Two processes of 64 images, against DDP", "2×", training(processes=2)),
    "gloo16": Row("Two processes of 16 images, against DDP", "1.3×", training(batch=32, processes=2, window=2)),
    "files": Row(
        "Training from JPEG files, streamed from their pack", "2.2×", training(files=2000, window=3, windows=3), True
    ),
    "bfloat16": Row("bfloat16, against autocast", "1.1×", training(precision="bfloat16")),
    "eval": whole_process("eval", 2000, "1.6×"),
    "folder": whole_process("predict", 200, "1.6×"),
    "logits": Row("`.logits` of one file, warm", "1×", Bench.warm_logits, needs_photos=True),
    "one": whole_process("predict", 1, "1.3×"),
}

GPU_FILES, GPU_WINDOW = 20_000, 40_960  # images: a window lasts about half a second
FULL_BATCH = {"batch": 1024, "precision": "bfloat16", "window": GPU_WINDOW // 1024}


def gpu_step(name: str, model: Model, batch: int, target: str = "") -> Row:
    step = training(model, batch, precision="bfloat16", window=GPU_WINDOW // batch)
    return Row(f"Training step, {name}, batch {batch:,}", target, step)


def streamed(encoding: str, target: str) -> Row:
    step = training(files=GPU_FILES, encoding=encoding, windows=3, **FULL_BATCH)
    return Row(f"Training from a `{encoding}` pack, `--input.place host`", target, step, needs_photos=True)


GROUPS: dict[str, dict[str, Row]] = {
    "check": {},
    "torchvision": {
        "torchvision-128": gpu_step("`torchvision`", TORCHVISION, 128, "1.5×"),
        "torchvision-1024": gpu_step("`torchvision`", TORCHVISION, 1024, "2×"),
    },
    "lrn": {"lrn-1024": gpu_step("`torchvision` with LRN", Model("torchvision", lrn="paper"), 1024, "2.3×")},
    **{
        name: {f"{name}-{batch}": gpu_step(f"`{name}`", Model(name), batch) for batch in (128, 1024)}
        for name in ("owt", "owt_bn", "paper")
    },
    "cifar10": {
        "cifar10-256": gpu_step("`cifar10`'s network under SGD", load_config("cifar10").model, 256),
        "cifar10-seconds": Row("The `cifar10` recipe: seconds in steps", "under 6", Bench.cifar_seconds),
    },
    "resident": {
        "resident-raw": Row(
            "Training from a `raw` pack, `--input.place device`",
            "0.95×",
            partial(Bench.resident, files=GPU_FILES, **FULL_BATCH),
            needs_photos=True,
        )
    },
    "streamed": {"streamed-jpeg": streamed("jpeg", "20,000"), "streamed-raw": streamed("raw", "60,000")},
}
GPU = {name: row for group in GROUPS.values() for name, row in group.items()}


def best_peer(results: Results) -> str | None:
    return max(results.keys() - {OURS, OTHER, STOCK}, key=lambda name: median(results[name]), default=None)


def measure(contenders: Contenders, rounds: int) -> Results:
    results = {name: time() for name, time in contenders.items()}
    finalists = [name for name in contenders if name in (OURS, OTHER, best_peer(results))]
    for name in finalists * (rounds - 1):
        results[name] += contenders[name]()
    return results


def summary(values: list[float] | None) -> str:
    if not values:
        return ""
    middle, least, most = (f"{f(values):,.{2 * (max(values) < 10)}f}" for f in (median, min, max))
    return f"{middle} ({least}–{most})" if len(values) > 1 else middle


def table_cells(kind: str, name: str, results: Results, peak_bytes: int) -> list[str]:
    peer = best_peer(results)
    cells = {"Row": f"`{name}`", "Work": (CPU | GPU)[name].work, "Ours": summary(results[OURS])}
    cells |= {"Our peak GB": f"{peak_bytes / 1e9:.1f}"} if peak_bytes else {}
    if peer:
        cells["Best peer"] = f"{summary(results[peer])} {peer}"
        cells["Ratio"] = f"**{median(results[OURS]) / median(results[peer]):.2f}**"
    others = [who for who in results if who not in (OURS, OTHER, peer)]
    cells["Other peers"] = ", ".join(f"{summary([median(results[who])])} {who}" for who in others)
    return [cells.get(heading, "") for heading in HEADINGS[kind]]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"{', '.join(CPU)}; with --gpu: {', '.join(GROUPS)}")
    parser.add_argument("--gpu", action="store_true", help="the first GPU's rows; the group `check` tests its results")
    parser.add_argument("--photos", type=Path, help="class folders of real JPEGs; default: generated ones")
    parser.add_argument("--cifar", default="cifar10", metavar="DATA", help="CIFAR-10; default: its download")
    parser.add_argument("--repeats", type=int, help="rounds; default: 2, or 1 on a GPU")
    parser.add_argument("--quick", action="store_true", help="leave out torch.compile, PyTorch's defaults, stock JAX")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="time this checkout too, in turn with ours")
    parser.add_argument("--no-pytorch", action="store_true", help="leave out PyTorch and stock JAX")
    parser.add_argument("--write", action="store_true", help="put the rows into docs/performance.md")
    options = parser.parse_args()
    if unknown := set(options.rows) - set(GROUPS | GPU if options.gpu else CPU):
        parser.error(f"there is no row {unknown.pop()}")
    if not options.no_pytorch and "TORCH_PYTHON" not in os.environ:
        parser.error("set TORCH_PYTHON to a Python that has PyTorch, or give --no-pytorch")
    if options.write and (options.no_pytorch or options.quick):
        parser.error("--write needs PyTorch at its best, which --no-pytorch and --quick leave out")
    if options.against and not (options.against / "alexnet_jax").is_dir():
        parser.error(f"{options.against} is not a checkout of this project")
    if options.gpu and not usable_gpus():
        parser.error("--gpu needs an NVIDIA GPU, and the cuda or cuda12 extra")
    return options


def main() -> None:
    options = parse_options()
    kind, chosen = ("GPU", options.rows or list(GROUPS)) if options.gpu else ("CPU", options.rows or list(CPU))
    names = [name for choice in chosen for name in GROUPS.get(choice, [choice])] if options.gpu else chosen
    if not (options.rows or options.gpu or cpu_has_bfloat16()):  # both sides would only emulate it
        names.remove("bfloat16")
    if options.gpu:  # PyTorch gets one too
        ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    elif usable_gpus():
        ENVIRONMENT["JAX_PLATFORMS"] = "cpu"
    caption = f"On {machine(gpu=options.gpu, pytorch=not options.no_pytorch)}:"
    table = Table("performance.md", kind, HEADINGS[kind], caption, options.write, [f"`{row}`" for row in CPU | GPU])
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), "cuda" if options.gpu else "cpu", options.photos, options.cifar)
        bench.against = options.against and options.against.resolve()
        bench.pytorch, bench.quick = not options.no_pytorch, options.quick
        if "check" in chosen:
            bench.check_gpu()
        for name in names:
            row, bench.peak_bytes = (CPU | GPU)[name], 0
            results = measure(row.contenders(bench), options.repeats or (1 if options.gpu else 2))
            everyone = "; ".join(f"{who} {summary(values)}" for who, values in results.items())
            print(f"{name}: {everyone}. Target: {row.target or 'none'}", file=sys.stderr)
            generated = row.needs_photos and not options.photos
            replace(table, write=table.write and not generated).add(*table_cells(kind, name, results, bench.peak_bytes))
            if OTHER in results:
                print(f"{name}: {median(results[OURS]) / median(results[OTHER]):.2f} × {options.against}", flush=True)
            if table.write and generated:
                print(f"{name} was not written: the table is of real photos. Give --photos.", file=sys.stderr)


if __name__ == "__main__":
    main()
