"""The Caltech-256 baseline recipe in tuned PyTorch. Prints test accuracy and seconds after each stage, as JSON."""

import json
import sys
import time

START = time.perf_counter()

import torch  # noqa: E402
from safetensors.torch import load_file  # noqa: E402
from torch import nn  # noqa: E402
from torchvision import datasets, models, transforms  # noqa: E402

settings = json.loads(sys.argv[1])
torch.manual_seed(settings["seed"])
crop = [transforms.Resize(256), transforms.CenterCrop(224)]
tensor = [transforms.ToTensor(), transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]


def loader(split: str) -> torch.utils.data.DataLoader:
    steps = crop + [transforms.AutoAugment()] * (split == "train") + tensor
    images = datasets.ImageFolder(f"{settings['data']}/{split}", transforms.Compose(steps))
    return torch.utils.data.DataLoader(images, 64, shuffle=split == "train", num_workers=1, persistent_workers=True)


train, val, test = map(loader, ("train", "val", "test"))
with torch.device("meta"):
    trunk = models.alexnet().features
trunk.load_state_dict({k.removeprefix("features."): v for k, v in load_file(settings["weights"]).items()}, assign=True)
head = [nn.Dropout(0.5), nn.Linear(9216, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Dropout(0.3)]
model = nn.Sequential(trunk, nn.Flatten(), *head, nn.Linear(128, len(train.dataset.classes)))
model.to(memory_format=torch.channels_last)


@torch.no_grad()
def score(batches: torch.utils.data.DataLoader) -> tuple[float, float]:
    model.eval()
    pairs = [(model(x.to(memory_format=torch.channels_last)), labels) for x, labels in batches]
    logits, labels = map(torch.cat, zip(*pairs, strict=True))
    return nn.functional.cross_entropy(logits, labels).item(), (logits.argmax(1) == labels).float().mean().item()


results, testing = [], 0.0
for epochs, rate, frozen in ((15, 1e-3, True), (6, 1e-4, False)):
    trunk.requires_grad_(not frozen)
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], rate, fused=True)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=2)
    for _ in range(epochs):
        model.train()
        for x, labels in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(memory_format=torch.channels_last)), labels).backward()
            optimizer.step()
        plateau.step(score(val)[0])
    trained = time.perf_counter()
    results.append([score(test)[1], trained - START - testing])
    testing += time.perf_counter() - trained
print(json.dumps(results))
