"""Writes the two small checkpoints beside it, one in each container. Run it with PyTorch."""

import argparse
import collections
from pathlib import Path

import numpy as np
import torch

base = torch.arange(24.0).reshape(2, 3, 4)
state = collections.OrderedDict(
    plain=base,
    view=base.permute(2, 0, 1)[1:, :, ::2],
    half=base.half(),
    bfloat=base.bfloat16(),
    parameter=torch.nn.Parameter(base.double()),
    count=torch.tensor(7),
)
extras = {
    "args": argparse.Namespace(lr=0.1, data=Path("photos"), device=torch.device("cpu")),
    "best": np.float64(0.5),
    "losses": np.ones(2),
    "milestones": collections.Counter([30, 60]),
    "history": collections.defaultdict(list, loss=[1.0]),
}
for name, zipped in (("zip.pth", True), ("legacy.pth", False)):
    path = Path(__file__).with_name(name)
    torch.save({"model": state, **extras}, path, _use_new_zipfile_serialization=zipped)
