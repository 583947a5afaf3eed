"""Externally trained models give the probabilities of their original pipeline, with no wrapper."""

import argparse
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
from PIL import Image
from support import make_texture, save_image
from torch import nn
from torchvision import transforms as T

import uqbench
from uqbench.config import registry
from uqbench.data import write_table

pytestmark = pytest.mark.slow

CLASSES = ["normal", "abnormal"]
IMAGENET_NORMALISATION = T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
NET_SOURCE = """
import torch
from torch import nn
from torch.nn import functional as F

class Net(nn.Module):
    def __init__(self, outputs=2, inner=0.0, last=0.0):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, 4, stride=4)
        self.inner_dropout = nn.Dropout2d(inner)
        self.last_rate = last
        self.fc = nn.Linear(6 * 64, outputs)

    def forward(self, x):
        maps = self.inner_dropout(self.conv(x).relu())
        return self.fc(F.dropout(maps.view(len(x), -1), self.last_rate, self.training))

class Single(Net):
    def __init__(self):
        super().__init__(1)

    def forward(self, x):
        return {"logit": super().forward(x).squeeze(1).sigmoid(), "other": None}

def inner():
    return Net(inner=0.5)

def last():
    return Net(last=0.5)
"""


def write_dataset(splits=("val",) * 12 + ("test",) * 12):
    """Write an image for each of `splits`, and return the arguments of `uqbench.run` that read them."""
    rows = [[f"images/{index:02}.png", CLASSES[index % 2], f"p{index}", split] for index, split in enumerate(splits)]
    for index, row in enumerate(rows):
        save_image(row[0], make_texture(index, 60)[:, :50] // (1 + index % 2))
    write_table(Path("cases.csv"), ["path", "label", "patient", "split"], rows)
    return {"data": "table", "data_root": "cases.csv", "classes": CLASSES}


def build_net(factory_name="Net", seed=0):
    """Write net.py, and return a module from its class or function `factory_name`."""
    Path("net.py").write_text(NET_SOURCE)
    namespace = {}
    exec(NET_SOURCE, namespace)
    torch.manual_seed(seed)
    return namespace[factory_name]()


def train_and_predict(module, transform, mode="RGB", get_logits=lambda output: output):
    """Train `module` for three steps, and return its probability of "abnormal" for each image, by path."""
    paths = sorted(Path("images").iterdir())
    images = torch.stack([transform(Image.open(path).convert(mode)) for path in paths])
    optimizer = torch.optim.Adam(module.parameters(), 1e-4)
    for _ in range(3):
        optimizer.zero_grad()
        nn.functional.cross_entropy(get_logits(module.train()(images[:4])), torch.arange(4) % 2).backward()
        optimizer.step()
    with torch.no_grad():
        probabilities = get_logits(module.eval()(images)).softmax(1)[:, 1]
    return dict(zip(map(Path.as_posix, paths), probabilities.tolist(), strict=True))


def assert_probabilities_match(result, expected):
    actual = result.predictions().set_index("id")["p_abnormal"]
    assert np.ptp(actual) > 1e-4
    assert actual.to_dict() == pytest.approx({case_id: expected[case_id] for case_id in actual.index}, abs=1e-5)


RESIZE_TO_32 = T.Compose([T.Resize((32, 32)), T.ToTensor()])
SIZE_32_SETTINGS = {"train.size": 32}


def test_torchvision_resnet_from_lightning(cli):
    write_dataset()
    module = torchvision.models.resnet18(num_classes=2)
    expected = train_and_predict(module, T.Compose([T.Resize((224, 224)), T.ToTensor(), IMAGENET_NORMALISATION]))
    state = {f"model.{key}": value for key, value in module.state_dict().items()} | {"loss.weight": torch.ones(2)}
    torch.save(
        {"state_dict": state, "hyper_parameters": argparse.Namespace(root=Path()), "best": np.float64(1)}, "m.ckpt"
    )
    flags = ["--model", "torchvision:resnet18", "--checkpoint", "m.ckpt", "--uq", "softmax"]
    flags += ["--data", "table", "--data-root", "cases.csv"]
    assert "never guessed" in cli.error("run", *flags)
    result = uqbench.load(cli.json("run", *flags, "--classes", "Normal,Abnormal")["run_dir"])
    assert_probabilities_match(result, expected)
    assert list(result.record["changed"]) == ["model.checkpoint", "model.classes"]
    Path("m.ckpt").unlink()
    (prediction,) = uqbench.predict(result, "images/03.png")["predictions"]
    assert prediction["probabilities"]["abnormal"] == pytest.approx(expected["images/03.png"], abs=1e-5)
    assert "blur" in " ".join(uqbench.evaluate(result, settings={"sets.shifts": "blur"}).sets)
    assert uqbench.report(result).with_name("most-uncertain.png").exists()


def test_greyscale_timm_model_with_centre_crop():
    import timm

    arguments = write_dataset()
    module = timm.create_model("resnet10t", num_classes=2, in_chans=1)
    transform = T.Compose([T.Resize(40), T.CenterCrop(32), T.ToTensor(), T.Normalize(0.5, 0.25)])
    expected = train_and_predict(module, transform, "L")
    safetensors.torch.save_file(module.state_dict(), "m.safetensors")
    settings = SIZE_32_SETTINGS | {"data.shorter": 40, "data.filter": "bilinear"}
    with pytest.raises(uqbench.UqbenchError, match="takes 1 channel"):
        uqbench.run("timm:resnet10t", "softmax", checkpoint="m.safetensors", settings=settings, **arguments)
    settings |= {"model.mean": 0.5, "model.std": 0.25}
    result = uqbench.run("timm:resnet10t", "softmax", checkpoint="m.safetensors", settings=settings, **arguments)
    assert_probabilities_match(result, expected)
    (prediction,) = uqbench.predict(result, "images/03.png")["predictions"]
    assert prediction["probabilities"]["abnormal"] == pytest.approx(expected["images/03.png"], abs=1e-5)


def test_monai_densenet_from_data_parallel(monkeypatch):
    # MONAI 1.6 decorates two classes of another network with `torch.jit.interface`, which torch 2.16 lacks.
    monkeypatch.setattr(torch.jit, "interface", lambda cls: cls, raising=False)
    monai = pytest.importorskip("monai")
    arguments = write_dataset()
    model_arguments = {
        "spatial_dims": 2,
        "in_channels": 1,
        "out_channels": 2,
        "block_config": (2, 2, 2, 2),
        "dropout_prob": 0.1,
    }
    Path("m.py").write_text(
        f"from monai.networks import nets\ndef build():\n    return nets.DenseNet121(**{model_arguments})"
    )
    module = monai.networks.nets.DenseNet121(**model_arguments)
    expected = train_and_predict(module, T.Compose([T.Resize((64, 64)), T.ToTensor()]), "L")
    torch.save(nn.DataParallel(module).state_dict(), "m.pt")
    arguments |= {"checkpoint": "m.pt", "settings": {"train.size": 64}}
    assert_probabilities_match(uqbench.run("m.py:build", "softmax", **arguments), expected)
    assert uqbench.run("m.py:build", "mc-dropout", **arguments).predictions()["u_mutual_information"].min() > 0


def test_transformers_vit():
    transformers = pytest.importorskip("transformers")
    arguments = write_dataset()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.ViTConfig(image_size=32, patch_size=8, hidden_dropout_prob=0.1, **sizes)
    module = transformers.ViTForImageClassification(config)
    transform = T.Compose([RESIZE_TO_32, T.Normalize(0.5, 0.5)])
    expected = train_and_predict(module, transform, get_logits=lambda output: output.logits)
    module.save_pretrained("vit")
    Path("m.py").write_text(
        "import transformers as t\nbuild = lambda: t.ViTForImageClassification.from_pretrained('vit')"
    )
    arguments["settings"] = {"model.mean": 0.5, "model.std": 0.5}
    result = uqbench.run("m.py:build", "softmax", **arguments)
    assert_probabilities_match(result, expected)
    assert uqbench.report(result).with_name("most-uncertain.png").exists()
    assert uqbench.run("m.py:build", "mc-dropout", **arguments).predictions()["u_mutual_information"].min() > 0
    torch.save(module.state_dict(), "m.pt")
    result = uqbench.run(transformers.ViTForImageClassification(config), "softmax", checkpoint="m.pt", **arguments)
    assert_probabilities_match(result, expected)


def test_single_sigmoid_output_with_only_test_rows(cli):
    def get_logits(output):
        return torch.stack([1 - output["logit"], output["logit"]], 1).log()

    arguments = write_dataset(["test"] * 12) | {"checkpoint": "m.pt", "settings": SIZE_32_SETTINGS}
    module = build_net("Single")
    expected = train_and_predict(module, RESIZE_TO_32, get_logits=get_logits)
    torch.save({"epoch": 3, "model_state_dict": module.state_dict()}, "m.pt")
    result = uqbench.run("net.py:Single", "energy", shift=True, **arguments)
    assert_probabilities_match(result, expected)
    assert "no rule for referral" in cli("predict", result.run_dir, "images/00.png").stdout
    assert uqbench.report(result).exists()


@pytest.mark.parametrize(
    ("uq", "message"), [("temperature", "split val"), ("laplace", "split train"), ("mc-dropout", "with dropout")]
)
def test_rejects_method_with_unmet_requirement(uq, message):
    arguments = write_dataset(["test"] * 12)
    torch.save(build_net("Single").state_dict(), "m.pt")
    with pytest.raises(uqbench.UqbenchError, match=message):
        uqbench.run("net.py:Single", uq, checkpoint="m.pt", settings=SIZE_32_SETTINGS, **arguments)


@pytest.mark.parametrize("name", ["inner", "last"])
def test_mc_dropout_samples_module_dropout(name):
    arguments = write_dataset()
    module = build_net(name)
    module.fc.weight.data *= 8
    torch.save(module.state_dict(), "m.pt")
    settings = SIZE_32_SETTINGS | {"uq.passes": 1000}
    result = uqbench.run(f"net.py:{name}", "mc-dropout", checkpoint="m.pt", settings=settings, **arguments)
    predictions = result.predictions()
    images = torch.stack([RESIZE_TO_32(Image.open(path).convert("RGB")) for path in predictions["id"]])
    samples = torch.stack([module.train()(images).softmax(1)[:, 1].detach() for _ in range(1000)])
    assert predictions["p_abnormal"].to_numpy() == pytest.approx(samples.mean(0), abs=0.05)
    assert predictions["u_deviation"].to_numpy() == pytest.approx(samples.std(0), rel=0.15)


def test_sweep_treats_checkpoints_as_ensemble():
    write_dataset()
    member_probabilities = []
    for seed in range(2):
        module = build_net(seed=seed)
        member_probabilities.append(train_and_predict(module, RESIZE_TO_32))
        torch.save(module.state_dict(), f"{seed}.pt")
    Path("s.toml").write_text(
        'model = "net.py:Net"\nuq = ["softmax", "temperature"]\ndata = "table"\ndata_root = "cases.csv"\n'
        'checkpoint = ["0.pt", "1.pt"]\nclasses = "normal,abnormal"\nseeds = 2\nset = {"train.size" = 32}'
    )
    runs = uqbench.sweep("s.toml")["cells"]
    assert [run["uq"] for run in runs[::2]] == ["ensemble", "ensemble+temperature"]
    first_member, second_member = member_probabilities
    expected = {case_id: (first_member[case_id] + second_member[case_id]) / 2 for case_id in first_member}
    assert_probabilities_match(uqbench.load(runs[0]["run_dir"]), expected)
    assert not any(os.getcwd() in path.read_text() for path in Path("leaderboards").rglob("*.json"))


def test_benchmark_runs_methods_that_suit_checkpoint():
    arguments = write_dataset() | {"checkpoint": "m.pt", "settings": SIZE_32_SETTINGS}
    torch.save(build_net().state_dict(), "m.pt")
    runs = uqbench.benchmark(model="net.py:Net", quick=True, shift=False, **arguments)["cells"]
    assert {run["uq"] for run in runs if not run["error"]} == {"softmax", "temperature", "energy"}


def test_excludes_training_rows_and_patients():
    arguments = write_dataset(["train"] * 20 + ["val"] * 6 + ["test"] * 8) | {"settings": SIZE_32_SETTINGS}
    Path("cases.csv").write_text(Path("cases.csv").read_text().replace("p33", "p0"))
    torch.save(build_net().state_dict(), "m.pt")
    result = uqbench.run("net.py:Net", "laplace+temperature+guard", checkpoint="m.pt", **arguments)
    assert sorted(result.predictions("validation")["group"]) == [f"p{index}" for index in range(20, 26)]
    assert sorted(result.predictions()["group"]) == [f"p{index}" for index in range(26, 33)]


def run_checkpoint(content, arguments, settings=None):
    """Save `content` as a checkpoint of net.py's `Net`, and score it."""
    torch.save(content, "m.pt")
    settings = SIZE_32_SETTINGS | (settings or {})
    return uqbench.run("net.py:Net", "softmax", checkpoint="m.pt", settings=settings, **arguments)


def test_checkpoint_shares_leaderboard_with_trained_models():
    arguments = write_dataset(["train"] * 30 + ["val"] * 6 + ["test"] * 8)
    checkpoint_result = run_checkpoint(build_net().state_dict(), arguments)
    arguments["classes"] = None
    training_result = uqbench.run("net.py:inner", "mc-dropout", settings=SIZE_32_SETTINGS, epochs=1, **arguments)
    assert training_result.leaderboard == checkpoint_result.leaderboard


def test_run_directory_alone_does_not_import_model(cli):
    def unregister_model():
        registry.get_registry().remove_plugin(registry.get_registry().get_entry("models", "net.py:Net").plugin)

    result = run_checkpoint(build_net().state_dict(), write_dataset())
    command = ["predict", result.run_dir, "images/00.png"]
    unregister_model()
    assert cli(*command).exit_code == 0  # The cache records the model's file.
    unregister_model()
    shutil.rmtree("cache")
    assert "--plugin PATH/net.py:Net" in cli.error(*command)
    assert cli(*command, "--plugin", "net.py:Net").exit_code == 0


def test_errors_name_checkpoint_defect():
    arguments = write_dataset()
    state = build_net().state_dict()
    for content, message in (
        ({"epoch": 3}, "Save the weights alone"),
        ({"fc.weight": state["fc.weight"]}, "lacks conv.bias"),
        (state | {"extra.weight": torch.ones(6, 6, 1, 1)}, "also has extra.weight"),
        ({"teacher": state, "student": build_net(seed=1).state_dict()}, "model.prefix"),
        (state | {"fc.weight": torch.ones(3, 384), "fc.bias": torch.ones(3)}, "3 outputs"),
    ):
        with pytest.raises(uqbench.UqbenchError, match=message):
            run_checkpoint(content, arguments)


def test_run_executes_no_code_in_checkpoint():
    class CopyOnLoad:
        def __reduce__(self):
            return shutil.copy, ("m.pt", "copied")

    content = {"model": build_net().state_dict(), "ema": build_net(seed=1).state_dict(), "hook": CopyOnLoad()}
    run_checkpoint(content, write_dataset(), {"model.prefix": "ema"})
    assert not Path("copied").exists()


def test_rejects_classes_that_differ_from_data():
    with pytest.raises(uqbench.UqbenchError, match="the data's classes are abnormal, normal"):
        run_checkpoint(build_net().state_dict(), write_dataset() | {"classes": "a,b"})
