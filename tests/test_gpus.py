import pytest

from alexnet_jax import gpus

CUDA13, CUDA12 = gpus.BUILDS
H100, V100 = "9.0, {}, NVIDIA H100 80GB HBM3", "7.0, {}, Tesla V100-SXM2-16GB"


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """A stand-in for nvidia-smi, which refuses `compute_cap` if its row has none, as old drivers do."""

    def set_up(row, build):
        refusal = "" if row.count(",") == 2 else 'case "$1" in *compute_cap*) echo "Not a valid field"; exit 2; esac'
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{refusal}\necho '{row}'\necho '{row}'\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setattr(gpus, "installed_build", lambda: build)

    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("JAX_PLATFORMS", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    return set_up


@pytest.mark.parametrize(
    "row, build, cause, fix",
    [
        (H100.format("580.65.06"), None, "no CUDA build", ".[cuda]"),
        (H100.format("575.57.08"), None, "no CUDA build", ".[cuda12]"),
        (V100.format("580.65.06"), None, "no CUDA build", ".[cuda12]"),
        (H100.format("550.54.14"), CUDA13, "driver 550 is too old", ".[cuda12]"),
        (H100.format("566.36"), CUDA13, "driver 566 is too old", ".[cuda12]"),  # as WSL numbers it
        (V100.format("580.65.06"), CUDA13, "V100-SXM2-16GB is too old", ".[cuda12]"),
        (V100.format("515.65.01"), CUDA12, "driver 515 is too old", "525"),
        ("470.82.01, Tesla T4", CUDA13, "driver 470 is too old", "525"),
        ("5.0, 550.54.14, GeForce GTX 750 Ti", CUDA12, "750 Ti is too old", "5.2"),
        (H100.format("580.65.06"), CUDA13, "could not start", "LD_LIBRARY_PATH"),
    ],
)
def test_an_unused_gpu_gets_its_true_cause(machine, row, build, cause, fix):
    machine(row, build)
    assert cause in gpus.why_gpus_are_unused() and fix in gpus.why_gpus_are_unused()
    assert gpus.usable_gpus() == (2 if build else 0)


@pytest.mark.parametrize("name, value", [("JAX_PLATFORMS", "cpu"), ("CUDA_VISIBLE_DEVICES", "")])
def test_a_variable_that_hides_the_gpu_is_named(machine, monkeypatch, name, value):
    machine(H100.format("580.65.06"), CUDA13)
    monkeypatch.setenv(name, value)
    assert name in gpus.why_gpus_are_unused() and gpus.usable_gpus() == 0


def test_a_machine_without_a_gpu_has_nothing_to_explain(machine):
    assert gpus.why_gpus_are_unused() is None
    machine("No devices were found", CUDA13)
    assert gpus.why_gpus_are_unused() is None and gpus.visible_gpus() == 0


def test_nvlink_is_told_from_the_cards_name():
    linked = ["NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3", "NVIDIA H200", "NVIDIA B200", "Tesla V100-SXM2-16GB"]
    others = ["NVIDIA A100-PCIE-40GB", "NVIDIA A100 80GB PCIe", "NVIDIA H100 PCIe", "NVIDIA H100 NVL", "NVIDIA L4"]
    others += ["Tesla V100S-PCIE-32GB", "NVIDIA RTX A1000", "Quadro GV100", "NVIDIA GeForce RTX 4090"]
    assert [kind for kind in linked + others if gpus.has_nvlink(kind)] == linked


@pytest.mark.parametrize(
    "tasks_per_node, node, visible, claims",
    [
        ("1(x2)", 1, "0,1,2,3", [[0, 1, 2, 3]]),
        ("4(x2)", 0, "0,1,2,3", [[0], [1], [2], [3]]),
        ("4,2", 0, "0,1,2,3", [[0], [1], [2], [3]]),
        ("4,2", 1, "0,1,2,3", [[0, 1], [2, 3]]),
        ("1,4(x12),2,1", 13, "0,1,2,3", [[0, 1], [2, 3]]),
        ("2(x2)", 0, "2,3", [[0, 1], [0, 1]]),  # Slurm has bound each task to its own two
    ],
)
def test_a_nodes_tasks_claim_every_gpu_once(monkeypatch, tasks_per_node, node, visible, claims):
    job = {"SLURM_STEP_TASKS_PER_NODE": tasks_per_node, "SLURM_NODEID": node, "SLURM_GPUS_ON_NODE": 4}
    for task, claim in enumerate(claims):
        for name, value in (job | {"SLURM_LOCALID": task, "CUDA_VISIBLE_DEVICES": visible}).items():
            monkeypatch.setenv(name, str(value))
        assert gpus.slurm_gpus() == claim
