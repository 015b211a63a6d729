"""Checkpoints as people save them: where the AlexNet lies in one, and what its classes are called."""

import functools
import json
import re

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import alexnet_jax
from alexnet_jax.config import Model
from alexnet_jax.data.names import imagenet_classes
from alexnet_jax.errors import UserError
from alexnet_jax.store.models import export, read_model, whole_model
from alexnet_jax.weights import state_dict
from tests.weights import examples
from tests.weights.checkpoints import Call, Name, save, save_tar

UNITS = 8
TRUNK = examples.state_dict("features")
FOLDERS = tuple(sorted(map(str, range(12))))  # 0, 1, 10, 11, 2, …, as ImageFolder sorts them


@pytest.fixture(autouse=True)
def narrow_head(monkeypatch):
    """Or each file would take 230 MB. test_torchvision.py has the real width."""
    monkeypatch.setattr(state_dict, "Model", functools.partial(Model, units=UNITS))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pth"


def alexnet(prefix="", classes=3, seed=0):
    tensors = dict(TRUNK)
    for index, shape in {1: (UNITS, 9216), 4: (UNITS, UNITS), 6: (classes, UNITS)}.items():
        tensors[f"classifier.{index}.weight"] = examples.noise(seed + index, *shape) / shape[1] ** 0.5
        tensors[f"classifier.{index}.bias"] = examples.noise(seed, shape[0]) / 10
    return {prefix + key: tensor for key, tensor in tensors.items()}


def renamed(tensors, old, new):
    return {key.replace(old, new): tensor for key, tensor in tensors.items()}


def as_module(tensors):
    """What torch.save(model) pickles."""
    children = {key.partition(".")[0] for key in tensors if "." in key}
    modules = {
        child: as_module({key.partition(".")[2]: x for key, x in tensors.items() if key.startswith(f"{child}.")})
        for child in children
    }
    parameters = {key: x for key, x in tensors.items() if "." not in key}
    return Call("torch.nn.modules.module.Module", state={"_modules": modules, "_parameters": parameters})


def looped():
    checkpoint = {"model": alexnet()}
    checkpoint["self"] = checkpoint
    return checkpoint


EXTRAS = {"criterion.weight": np.ones(3), "n_averaged": np.ones(()), "features.0.total_ops": np.ones(1)}
OBJECTS = {"dtype": Name("torch.float16"), "cfg": Call("omegaconf.dictconfig.DictConfig", state={"lr": 0.1})}
WHOLE = {
    "net": alexnet("net."),
    "backbone with extras": alexnet("backbone.") | EXTRAS,
    "bare with extras": alexnet() | EXTRAS,
    "model_state beside objects": {"model_state": alexnet("module."), **OBJECTS},
    "deep": ({"runs": [{"weights": alexnet("a.b._orig_mod.")}]}, 0.9),
    "parallel features": renamed(alexnet(), "features.", "features.module."),
    "a whole module": as_module(alexnet()),
    "the same twice": {"best": alexnet(), "last": alexnet("module.")},
    "beside its average": {"ema": alexnet(seed=1), "state_dict": alexnet("model.")},
    "beside another network": {"student": alexnet(), "teacher": {"fc.weight": np.ones((3, 512))}},
    "in a loop": looped(),
}


def assert_is_ours(trained, layers=8):
    assert len(trained.params) == layers
    np.testing.assert_array_equal(trained.params["conv5"]["kernel"], TRUNK["features.10.weight"].transpose(2, 3, 1, 0))
    if layers == 8:
        np.testing.assert_array_equal(trained.params["fc8"]["kernel"], alexnet()["classifier.6.weight"].T)


@pytest.mark.parametrize("case", WHOLE)
def test_the_alexnet_is_found(path, case, capsys):
    assert_is_ours(whole_model(save(WHOLE[case], path)))
    assert ("not ema.features.*" in capsys.readouterr().err) == (case == "beside its average")


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        lambda x: Call("torch.nn.parameter.Parameter", (x,)),
        lambda x: Call("torch.nn.parameter.Parameter", state=(x, None, None, True, False)),
    ],
)
def test_the_oldest_container_is_read(path, wrap):
    assert_is_ours(whole_model(save_tar({key: wrap(x) for key, x in alexnet().items()}, path)))
    path.write_bytes(path.read_bytes()[:5_000_000])
    with pytest.raises(UserError, match="cut short"):
        read_model(path)


FOREIGN = {
    "no classifier": renamed(TRUNK, "features", "backbone") | {"head.weight": np.ones((3, 256))},
    "classifier.6.0.weight": renamed(alexnet(), "classifier.6", "classifier.6.0"),
    "classifier.8.weight": alexnet() | {"classifier.8.weight": np.ones((2, 3))},
    "classifier.1.weight has shape": alexnet() | {"classifier.1.weight": np.ones((UNITS, 256))},
    "head.weight is a further layer": alexnet("backbone.", 1000) | {"head.weight": np.ones((3, 1000))},
    "features.13.weight is a further layer": alexnet() | {"features.13.weight": np.ones(256)},
}


@pytest.mark.parametrize("cause", FOREIGN)
def test_another_head_leaves_the_convolutions_for_init(path, cause):
    assert_is_ours(read_model(save(FOREIGN[cause], path)), layers=5)
    with pytest.raises(UserError, match=f"{re.escape(cause)}.*--init"):
        whole_model(path)


@pytest.mark.parametrize(
    ("checkpoint", "complaint"),
    [
        ({"student": alexnet(), "teacher": alexnet(seed=1)}, "2 AlexNets, at student.features.*, teacher.features.*"),
        (alexnet() | alexnet("module.", seed=1), "2 AlexNets"),
        ({"conv1.weight": np.ones((64, 3, 7, 7))}, "no tensor like features.0.weight"),
        ({"model": alexnet(), "hook": Call("os.system", ("true",))}, "asks for 'os.system'"),
    ],
)
def test_what_cannot_be_settled_is_refused(path, checkpoint, complaint):
    with pytest.raises(UserError, match=re.escape(complaint)):
        read_model(save(checkpoint, path))


def test_a_checkpoints_own_code_is_neither_imported_nor_run(path, tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    (tmp_path / "beside.py").write_text(f"open({str(ran)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    calls = [Call("beside.Config"), Call("numpy.savetxt", (str(ran), [1]))]
    assert_is_ours(whole_model(save({"model": alexnet(), "extras": calls}, path)))
    assert not ran.exists()


BY_NAME = {name: FOLDERS.index(name) for name in sorted(FOLDERS, key=int)}


@pytest.mark.parametrize(
    ("extras", "expected"),
    [
        ({"class_to_idx": BY_NAME}, FOLDERS),
        ({"class_to_idx": BY_NAME, "classes": list(BY_NAME)}, FOLDERS),
        ({"idx_to_class": {index: int(name) for name, index in BY_NAME.items()}}, FOLDERS),
        ({"config": {"id2label": {str(index): name for name, index in BY_NAME.items()}}}, FOLDERS),
        ({"args": Call("argparse.Namespace", state={"class_names": FOLDERS, "classes": 12})}, FOLDERS),
        ({"meta": {"CLASSES": list(FOLDERS)}, "labels": [0, 0, 1]}, FOLDERS),
        ({"label2id": {name: str(index) for name, index in BY_NAME.items()}}, FOLDERS),
        ({"class_indices": BY_NAME}, FOLDERS),
        ({"label_map": dict(enumerate(FOLDERS))}, FOLDERS),
        ({"label_map": dict(enumerate(map(int, FOLDERS)))}, ()),
        ({"class_counts": BY_NAME}, ()),
        ({"classes": FOLDERS[:5]}, ()),
        ({"class_to_idx": {name: index + 1 for name, index in BY_NAME.items()}}, ()),
        ({"train": {"classes": FOLDERS}, "val": {"classes": FOLDERS[::-1]}}, ()),
    ],
)
def test_class_names_are_taken_only_when_they_are_certain(path, extras, expected):
    assert whole_model(save({"model": alexnet(classes=12), **extras}, path)).classes == expected


def test_class_names_in_anothers_safetensors_are_taken(path):
    save_file(alexnet(classes=12), path, {"class_to_idx": json.dumps(BY_NAME), "labels": "not JSON"})
    assert whole_model(path).classes == FOLDERS


def test_a_thousand_outputs_are_imagenets_unless_the_checkpoint_names_fewer(path, capsys):
    tensors = alexnet(classes=1000)
    assert whole_model(save(tensors, path)).classes == imagenet_classes()
    assert "Taking its 1,000 for ImageNet's" in capsys.readouterr().err
    trained = whole_model(save({"model": tensors, "class_to_idx": {"dog": 1, "cat": 0}}, path))
    assert (trained.classes, trained.network.classes) == (("cat", "dog"), 2)
    np.testing.assert_array_equal(trained.params["fc8"]["kernel"], tensors["classifier.6.weight"][:2].T)


def test_numbers_do_not_become_names_by_being_exported(path, tmp_path):
    export(save(alexnet(), path), tmp_path / "unnamed.safetensors")
    assert whole_model(tmp_path / "unnamed.safetensors").classes == ()
    export(path, tmp_path / "named.safetensors", classes=["0", "1", "2"])
    assert whole_model(tmp_path / "named.safetensors").classes == ("0", "1", "2")


def test_one_output_is_the_sigmoid_of_the_second_class(path):
    tensors = alexnet(classes=1) | {"classifier.6.weight": np.zeros((1, UNITS)), "classifier.6.bias": np.array([-1.5])}
    save({"model": tensors, "class_to_idx": {"cat": 0, "dog": 1}}, path)
    (answer,) = alexnet_jax.load(path).predict(Image.new("RGB", (9, 9)))
    dog = 1 / (1 + np.exp(1.5))
    assert {row["class"]: row["probability"] for row in answer} == pytest.approx({"cat": 1 - dog, "dog": dog})


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("\ufeffcrème, brûlée \r\n\r\n 10\r\nb\r\n\r\n".encode(), None),
        (b"name\na\nb\nc", "has 4 names, and the model has 3"),
        (b"a\nb\na", "has 'a' 2 times"),
        ("a\nb\nc".encode("utf-16"), "not UTF-8"),
        (None, "Cannot read"),
    ],
)
def test_a_classes_file_names_the_outputs_in_order(finished_run, tmp_path, content, complaint):
    if content:
        (tmp_path / "names.txt").write_bytes(content)
    if complaint:
        with pytest.raises(UserError, match=complaint):
            read_model(finished_run, tmp_path / "names.txt")
    else:
        assert read_model(finished_run, tmp_path / "names.txt").classes == ("crème, brûlée", "10", "b")
