"""PyTorch's training step for one of our layer tables, on noise. Prints images/s for each window of steps, as JSON.

Runs under PyTorch's own Python, and takes its settings as one JSON argument.
"""

import itertools
import json
import os
import sys
import time

import torch
from torch import nn


class TowerLRN(nn.Module):
    """`form` is "stock", nn.LocalResponseNorm; "banded", a far quicker 1×1 convolution; or "slices", to be fused."""

    def __init__(self, channels: int, k: float, scale: float, towers: int, form: str) -> None:
        super().__init__()
        self.k, self.scale, self.towers, self.form = k, scale, towers, form
        self.stock = nn.LocalResponseNorm(5, 5 * scale, 0.75, k)
        i, j = torch.arange(channels)[:, None], torch.arange(channels)
        band = ((i - j).abs() <= 2) & (i * towers // channels == j * towers // channels)
        self.register_buffer("band", scale * band[:, :, None, None].float())

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.form == "stock":
            return torch.cat([self.stock(tower) for tower in x.chunk(self.towers, 1)], 1)
        root = torch.rsqrt(self.k + self.window_sums(x * x))
        return (x * root * root.sqrt()).to(x.dtype)

    def window_sums(self, squares: torch.Tensor) -> torch.Tensor:
        if self.form == "banded":
            return nn.functional.conv2d(squares, self.band)
        padded = nn.functional.pad(squares.movedim(1, -1).unflatten(-1, (self.towers, -1)), (2, 2))
        width = padded.shape[-1] - 4
        return self.scale * sum(padded[..., i : i + width] for i in range(5)).flatten(-2).movedim(-1, 1)


def build(nodes: list[dict], tuned: bool, lrn: str) -> nn.Sequential:
    modules: list[nn.Module] = []
    flat = False
    for node in nodes:
        kind, layer, width = node["kind"], node["layer"], node["input"][-1]
        if len(node["input"]) == 1 and not flat:
            modules.append(nn.Flatten())
            flat = True
        if kind == "Conv":
            before, after = node["edges"]
            if before != after:
                modules.append(nn.ZeroPad2d((before, after, before, after)))
            shape = layer["filters"], layer["size"], layer["stride"], before if before == after else 0
            modules.append(nn.Conv2d(width, *shape, groups=layer["groups"], bias=node["bias"]))
        elif kind == "Pool":
            modules.append(nn.MaxPool2d(layer["size"], layer["stride"], ceil_mode=bool(layer["padding"])))
        elif kind == "AverageTo" and (node["input"][0] != layer["size"] or not tuned):
            modules.append(nn.AdaptiveAvgPool2d(layer["size"]))
        elif kind == "LRN":
            modules.append(TowerLRN(width, **layer, form=lrn))
        elif kind == "BatchNorm":
            modules.append((nn.BatchNorm1d if flat else nn.BatchNorm2d)(width))
        elif kind == "ReLU":
            modules.append(nn.ReLU(inplace=True))
        elif kind == "Dropout":
            modules.append(nn.Dropout(layer["rate"]))
        elif kind == "Dense":
            modules.append(nn.Linear(width, layer["units"], bias=node["bias"]))
    return nn.Sequential(*modules)


def batches(settings: dict, device: str, order: torch.memory_format):
    """Noise that stays on the device in the step's own type, or torchvision's loader on a folder of JPEGs."""
    batch, size = settings["batch"] // settings["processes"], settings["nodes"][0]["input"][0]
    if not settings.get("folder"):
        noise = (
            torch.randn(batch, 3, size, size).to(device, getattr(torch, settings["precision"]), memory_format=order),
            torch.randint(10, (batch,)).to(device),
        )
        while True:
            yield noise
    from torchvision import datasets, transforms

    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    usual = [transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(mean, std)]
    steps = [transforms.Resize(256), transforms.RandomCrop(size)]
    steps += [transforms.PILToTensor()] if settings["tuned"] else usual
    images = datasets.ImageFolder(settings["folder"], transforms.Compose(steps))
    endless = torch.utils.data.RandomSampler(images, num_samples=10**9)  # so that no epoch's end empties the queue
    options = {"sampler": endless, "num_workers": settings["workers"], "pin_memory": device == "cuda"}
    centre, spread = (255 * torch.tensor(colour, device=device)[:, None, None] for colour in (mean, std))
    for x, labels in torch.utils.data.DataLoader(images, batch, **options):
        x = x.to(device, memory_format=order, non_blocking=True)
        if settings["tuned"]:  # as we do: the workers stop at uint8, and the device does the rest
            x = torch.where(torch.rand(batch, 1, 1, 1, device=device) < 0.5, x.flip(3), x)
            x = x.contiguous(memory_format=order).float().sub_(centre).div_(spread)
        yield x, labels.to(device, non_blocking=True)


def main(rank: int, settings: dict) -> None:
    tuned, processes, device = settings["tuned"], settings["processes"], settings["device"]
    order = torch.channels_last if tuned else torch.contiguous_format
    torch.backends.cudnn.benchmark = tuned
    lrn = "slices" if settings["mode"] and device == "cuda" else "banded" if tuned else "stock"
    model = build(settings["nodes"], tuned, lrn).to(device, memory_format=order)
    if processes > 1:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, cores[rank::processes])
        torch.set_num_threads(len(cores) // processes)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        torch.distributed.init_process_group("gloo", f"file://{settings['store']}", rank=rank, world_size=processes)
        model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=tuned, static_graph=tuned)
    if settings["mode"]:  # "reduce-overhead" replays the compiled passes as CUDA graphs
        model = torch.compile(model, mode=settings["mode"])
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, weight_decay=5e-4, fused=tuned or None)
    stream, marks = batches(settings, device, order), [time.perf_counter()]
    for _ in range(settings["windows"]):
        for _ in range(settings["window"]):
            x, labels = next(stream)
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=settings["precision"] == "bfloat16"):
                loss = nn.functional.cross_entropy(model(x), labels)
            loss.backward()
            optimizer.step()
        loss.item()
        marks.append(time.perf_counter())
    if rank == 0:
        print(json.dumps([settings["window"] * settings["batch"] / (b - a) for a, b in itertools.pairwise(marks)]))


if __name__ == "__main__":
    given = json.loads(sys.argv[1])
    if given["processes"] > 1:
        torch.multiprocessing.spawn(main, (given,), given["processes"])
    else:
        main(0, given)
