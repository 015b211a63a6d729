"""results.json: the step that a finished run's model is from, its scores by split, and the mesh."""

import json
from pathlib import Path
from typing import Any

from alexnet_jax.inference.intervals import mean_over_classes, scores_by_source
from alexnet_jax.inference.scores import Scores, class_counts
from alexnet_jax.store.folder import RESULTS, read_description, read_record, reading

CHOSEN = "the model was chosen on these images, so the score is optimistic"


def read_results(folder: Path) -> dict[str, Any]:
    """Empty until the run finishes. `chosen_on` is the split, if any, on which the model beat the run's last."""
    if not (folder / RESULTS).exists():
        return {}
    classes = read_description(folder).classes
    with reading(folder / RESULTS):
        results = json.loads((folder / RESULTS).read_bytes())
        for fields in results["scores"].values():
            fields.setdefault("counts", class_counts(fields["confusions"], classes))  # format 1 has none
            str(Scores(**fields))  # fails if one is missing, or is not a number
        overall = mean_over_classes(scores_by_source(results))
        step = int(results["step"])
        if "chosen_on" not in results:  # format 1
            results["chosen_on"] = "val" if step != read_record(folder).config.steps else None
        return {
            "step": step,
            "scores": results["scores"],
            "mesh": results.get("mesh"),
            "chosen_on": results["chosen_on"],
            "cross_validation": results.get("cross_validation"),
            "mean_over_classes": overall,
        }
