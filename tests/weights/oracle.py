"""PyTorch's side of the tests. It runs in PyTorch's process, in the folder that the two share."""

import argparse
import contextlib
import importlib
import json
import sys
import zipfile
from pathlib import Path

import numpy as np
import torch
import torchvision
from PIL import Image

from tests.weights import checkpoints, examples

preprocess = torchvision.models.AlexNet_Weights.IMAGENET1K_V1.transforms()


def alexnet(tensors):
    with torch.device("meta"):
        model = torchvision.models.alexnet(num_classes=len(tensors["classifier.6.bias"]), dropout=0)
    model.load_state_dict({key: torch.as_tensor(x) for key, x in tensors.items()}, assign=True)
    return model


@torch.no_grad()
def photo_logits(model):
    photos = [preprocess(Image.open(path).convert("RGB")) for path in sorted(Path().glob("*.jpg"))]
    return model(torch.stack(photos))


@torch.no_grad()
def every_layer(model, side):
    x = torch.tensor(examples.images(side))
    for layer in (*model.features, model.avgpool):
        x = layer(x)
        yield x.permute(0, 2, 3, 1).clone()
    x = x.flatten(1)
    for layer in model.classifier:
        x = layer(x)
        yield x.flatten(1).clone()


def save_every_way(model):
    torch.save(model.state_dict(), "bare.pth")
    torch.save(dict(model.features.named_parameters()), "features.pt")
    torch.save(torch.nn.Sequential(model.features, torch.nn.Linear(256, 2)), "module.pth")
    torch.save(model.features, "old_module.pth", _use_new_zipfile_serialization=False)
    for save in (checkpoints.save, checkpoints.save_tar):  # the other tests' files are ones that PyTorch reads
        saved = torch.load(save(examples.state_dict("features"), Path("written.pth")), weights_only=False)
        np.testing.assert_equal({key: x.numpy() for key, x in saved.items()}, examples.state_dict("features"))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    checkpoint = {
        "model_state": {key: x.half() for key, x in torch.nn.DataParallel(model).state_dict().items()},
        "optimizer": optimizer.state_dict(),
        "lr_scheduler": torch.optim.lr_scheduler.MultiStepLR(optimizer, [30]).state_dict(),
        "args": argparse.Namespace(lr=0.1, dtype=torch.float16, transform=preprocess),
        "class_to_idx": {name: 6 - i for i, name in enumerate("abcdefg")},
        "criterion": torch.nn.CrossEntropyLoss(torch.ones(7)),
        "odd tensors": [torch.ones(2, dtype=torch.complex64), torch.ones(1).expand(9), torch.eye(2).to_sparse()],
    }
    torch.save(checkpoint, "checkpoint.pth.tar", _use_new_zipfile_serialization=False)
    trunk = {
        key: x.to(torch.bfloat16, memory_format=torch.channels_last if x.ndim == 4 else torch.preserve_format)
        for key, x in model.state_dict().items()
        if key.startswith("features")
    }
    torch.save({"model": trunk, "epoch": 3}, "channels_last.pth", pickle_protocol=4)


def losses(model):
    optimizer = torch.optim.SGD(model.parameters(), examples.RATE, examples.MOMENTUM, weight_decay=examples.DECAY)
    normalise = torchvision.transforms.Normalize(preprocess.mean, preprocess.std)
    for images, labels in examples.batches():
        logits = model(normalise(torch.tensor(images).permute(0, 3, 1, 2) / 255))
        loss = torch.nn.functional.cross_entropy(logits, torch.tensor(labels))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def snippet_logits():
    """Of the manual's snippet, run in each picture's folder."""
    code, rows = Path("snippet.txt").read_text(), []
    for folder in sorted(Path().glob("picture *")):
        with contextlib.chdir(folder):
            exec(code, names := {})
        rows.append(names["logits"].detach())
    return torch.cat(rows)


@torch.no_grad()
def run_modules():
    """For test_torch_module.py."""
    sys.path.insert(0, str(Path.cwd()))
    results = {"snippet": snippet_logits().tolist()}
    for path in Path().glob("case_*.py"):
        module, inputs = importlib.import_module(path.stem), path.with_suffix(".npy")
        x = torch.from_numpy(np.load(inputs)) if inputs.exists() else module.preprocess("deep.png")[None]
        results[path.stem.removeprefix("case_")] = module.load()(x).tolist()
    module = importlib.import_module("case_levelled")
    results["deep colour"] = module.load()(module.preprocess(np.load("colour.npy"))[None]).tolist()
    try:
        module.preprocess("colour.png")
    except ValueError as error:
        results["refusal"] = str(error)
    module, weights = importlib.import_module("case_small"), Path("case_small.npz")
    results["classes"], content = module.CLASSES, weights.read_bytes()
    weights.write_bytes(content[:1000] + bytes(100) + content[1100:])
    try:
        module.load()
    except zipfile.BadZipFile as error:
        results["damage"] = str(error)
    Path("results.json").write_text(json.dumps(results))


def main():
    model = alexnet(examples.state_dict())
    save_every_way(model)
    results = {"imported": photo_logits(model), "exported": snippet_logits()}
    for side in (224, 227):
        results |= {f"{side}/{i}": x for i, x in enumerate(every_layer(model, side))}
    np.savez("results.npz", losses=list(losses(model)), **results)
