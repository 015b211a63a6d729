"""results.json: the step that a finished run's model is from, its scores by split, and the mesh."""

import json
from pathlib import Path
from typing import Any

from alexnet_jax.inference.scores import Scores
from alexnet_jax.store.folder import RESULTS, reading


def read_results(folder: Path) -> dict[str, Any]:
    """Empty until the run finishes."""
    if not (folder / RESULTS).exists():
        return {}
    with reading(folder / RESULTS):
        results = json.loads((folder / RESULTS).read_bytes())
        for fields in results["scores"].values():
            str(Scores(**fields))  # fails if one is missing, or is not a number
        return {"step": int(results["step"]), "scores": results["scores"], "mesh": results.get("mesh")}
