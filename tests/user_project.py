"""A user's plugin, data and library, in which each input can be toggled between two values."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from support import save_image

import uqbench

PLUGIN_TEMPLATE = '''
"""{docstring}"""
import dataclasses, importlib, json, os
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import nn

import helper
import labnets
import uqbench
from uqbench.nn import Method, Network, Prediction, default_head, freeze
{comment}
HERE = Path(__file__).parent
SLOPE = json.loads((HERE / "import.json").read_text()) + float(os.environ["IMPORT_VARIABLE"])


@dataclasses.dataclass
class BlockSpec:
    width: int
    activation: str


BLOCK = BlockSpec(8, {activation!r})


def build(options, task):
    """{docstring}"""
    first = nn.Conv2d(task.channels, BLOCK.width, 3, 3)
    first.bias.data = load_file(f"{{HERE}}/initial." + "safetensors")["bias"]
    layers = [first, nn.LeakyReLU(SLOPE + helper.OFFSET), getattr(nn, BLOCK.activation)(), labnets.Activation()]
    return Network(task, nn.Sequential(*layers, nn.{pooling}(1), nn.Flatten()), default_head(8, task.classes))


def build_frozen(options, task):
    return freeze(build, options, task, [0.5], [0.5])


class ScaledLoss(Method):
    def loss(self, logits, labels, progress):
        scale = float(Path("loss.txt").read_text()) if progress > 0.5 else 1.0
        return super().loss(scale * logits, labels, progress)


class ScaledSampler(Method):
    def sampler(self, fold):
        from lazy import get_scale

        scale = get_scale() * importlib.import_module("dyn" + "amic").SCALE * float(os.getenv("RUN_VARIABLE"))
        scale *= load_file(HERE / "weights" / f"{{2 * 'x'}}.safetensors")["scale"].item()
        scale *= load_file("prior.safetensors")["scale"].item() * torch.load("scale.pt").item()
        return lambda images: Prediction.from_logits(scale * fold.network.head(fold.features(images)))


class EditedWeights(Method):
    def sampler(self, fold):
        weight = next(fold.network.body.parameters())
        weight.data.copy_(weight.data.flip(0))
        return super().sampler(fold)


class Sharpened(Method):
    def calibrator(self, prediction, labels):
        power = len(os.listdir("powers"))
        return lambda raw: raw.revised(calibrated=raw.probabilities**power / (raw.probabilities**power).sum(1)[:, None])


@uqbench.hookimpl
def uqbench_models():
    recipes = {{"default": {{"train.augment": False}}}}
    return [
        uqbench.ModelSpec("tiny", "", build),
        uqbench.ModelSpec("tiny-frozen", "", build_frozen, uqbench.HeadOptions, recipes=recipes),
    ]


@uqbench.hookimpl
def uqbench_methods():
    classes = {{"loss": ScaledLoss, "sampler": ScaledSampler, "edited": EditedWeights, "sharpened": Sharpened}}
    return [uqbench.MethodSpec(name, "", cls) for name, cls in classes.items()]
'''

EDITS = {
    "spec argument": ("tiny", "softmax"),
    "frozen encoder": ("tiny-frozen", "softmax"),
    "imported constant": ("tiny", "edited"),
    "file at import": ("tiny", "softmax"),
    "variable at import": ("tiny-frozen", "softmax"),
    "initial weights": ("tiny", "softmax"),
    "library version": ("tiny", "softmax"),
    "file in a loss": ("tiny", "loss"),
    "lazy import": ("tiny", "sampler"),
    "dynamic import": ("tiny", "sampler"),
    "variable in a sampler": ("tiny", "sampler"),
    "safetensors in a sampler": ("tiny-frozen", "sampler"),
    "safetensors under a computed name": ("tiny", "sampler"),
    "checkpoint in a sampler": ("tiny", "sampler"),
    "directory listing": ("tiny", "sharpened"),
    "labels": ("tiny", "softmax"),
    "pixels": ("tiny", "softmax"),
}
"""Maps each edit to a model and a method whose predictions it changes."""


class Project:
    """The user's files, in the working directory. `active_edits` holds the names of the edits that are applied."""

    def __init__(self, monkeypatch):
        self.monkeypatch = monkeypatch
        self.active_edits = set()
        monkeypatch.setattr(sys, "path", [*sys.path, str(Path("site-packages").resolve())])
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        self.write_files()

    def toggle_edit(self, edit):
        self.active_edits ^= {edit}
        self.write_files()

    def select_variant(self, edit, original, edited):
        return edited if edit in self.active_edits else original

    def write_files(self):
        """Write every file, with a fixed modification time, and load the plugin as a new process would."""
        select = self.select_variant
        plugin = PLUGIN_TEMPLATE.format(
            docstring=select("docstring", "One.", "Another.\n\n    Longer."),
            comment=select("comment", "", "# A comment.\n\n"),
            activation=select("spec argument", "Tanh", "Softsign"),
            pooling=select("frozen encoder", "AdaptiveAvgPool2d", "AdaptiveMaxPool2d"),
        )
        text_by_path = {
            "plugin.py": plugin,
            "helper.py": f"OFFSET = {select('imported constant', 0.1, 0.2)}\n{select('comment', '', '# A comment.')}",
            "lazy.py": f"def get_scale():\n    return {select('lazy import', 1, 2)}\n",
            "dynamic.py": f"SCALE = {select('dynamic import', 1, 3)}\n{select('comment', '', '# A comment.')}",
            "import.json": json.dumps(select("file at import", 0.1, 0.3)),
            "loss.txt": select("file in a loss", "1", "5"),
            "cases.csv": self.format_case_table(),
        }
        for name, text in text_by_path.items():
            Path(name).write_text(text)
        for index in range(40):
            pixels = np.random.default_rng(index).normal(90 + 60 * (index % 2), select("pixels", 30, 50), (28, 28))
            save_image(f"images/{index}.bmp", pixels.clip(0, 255).astype(np.uint8))
        save_file({"bias": torch.full((8,), select("initial weights", 0.0, 0.5))}, "initial.safetensors")
        save_file({"scale": torch.tensor(select("safetensors in a sampler", 1.0, 0.7))}, "prior.safetensors")
        Path("weights").mkdir(exist_ok=True)
        computed_scale = torch.tensor(select("safetensors under a computed name", 1.0, 0.8))
        save_file({"scale": computed_scale}, "weights/xx.safetensors")
        torch.save(torch.tensor(select("checkpoint in a sampler", 1.0, 0.6)), "scale.pt")
        shutil.rmtree("powers", ignore_errors=True)
        for index in range(select("directory listing", 2, 3)):
            Path(f"powers/{index}").mkdir(parents=True)
        self.monkeypatch.setenv("IMPORT_VARIABLE", select("variable at import", "0.0", "0.4"))
        self.monkeypatch.setenv("RUN_VARIABLE", select("variable in a sampler", "1.0", "1.3"))
        self.install_library(*select("library version", ("1.0", "Identity"), ("2.0", "Softplus")))
        for path in [*map(Path, text_by_path), *Path("images").iterdir()]:
            os.utime(path, (1e9, 1e9))
        for name in ("labnets", "dynamic"):
            sys.modules.pop(name, None)
        uqbench.add_plugin("plugin.py")

    def format_case_table(self):
        flipped_label_count = self.select_variant("labels", 0, 9)
        lines = [f"images/{index}.bmp,{(index + (index < flipped_label_count)) % 2},P{index}\n" for index in range(40)]
        return "".join(["path,label,patient\n", *lines])

    def install_library(self, version, activation):
        shutil.rmtree("site-packages", ignore_errors=True)
        directory = Path(f"site-packages/lab_models-{version}.dist-info")
        directory.mkdir(parents=True)
        (directory / "METADATA").write_text(f"Metadata-Version: 2.1\nName: lab-models\nVersion: {version}\n")
        (directory / "top_level.txt").write_text("labnets\n")
        os.utime(directory, (1e9, 1e9))
        Path("site-packages/labnets.py").write_text(f"from torch.nn import {activation} as Activation\n")

    def run(self, model, uq, **arguments):
        settings = {"data.size": 28, "train.lr": 0.02, "train.batch_size": 8, "train.precision": "fp32"}
        arguments = {"data_root": "cases.csv", "settings": settings, "folds": 1, "epochs": 2} | arguments
        return uqbench.run(model, uq, "table", **arguments)
