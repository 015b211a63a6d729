"""torchvision's AlexNet on picture files: their top five, or the seconds of warm calls on one picture."""

import json
import sys
import time
from pathlib import Path

import torch
from PIL import Image
from safetensors.torch import load_file
from torchvision.models import AlexNet_Weights, alexnet

settings = json.loads(sys.argv[1])
order = torch.channels_last if settings["tuned"] else torch.contiguous_format
with torch.device("meta" if settings["tuned"] else "cpu"):  # tuned: draw no weights only to replace them
    model = alexnet()
model.load_state_dict(load_file(settings["weights"]), assign=True)
model = model.eval().to(memory_format=order)
transform, path = AlexNet_Weights.IMAGENET1K_V1.transforms(), Path(settings["path"])


def read(file: Path) -> torch.Tensor:
    return transform(Image.open(file).convert("RGB"))


class Pictures(torch.utils.data.Dataset):
    files = sorted(file for file in path.rglob("*") if file.is_file()) or [path]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> torch.Tensor:
        return read(self.files[index])


with torch.inference_mode():
    if settings.get("calls"):
        seconds = []
        for _ in range(settings["calls"]):
            start = time.perf_counter()
            model(read(path)[None].to(memory_format=order))
            seconds.append(time.perf_counter() - start)
        print(json.dumps(seconds))
    else:
        loader = torch.utils.data.DataLoader(Pictures(), 32, num_workers=settings.get("workers", 0))
        tops = [model(x.to(memory_format=order)).softmax(1).topk(5).indices for x in loader]
        print(json.dumps(torch.cat(tops).tolist()))
