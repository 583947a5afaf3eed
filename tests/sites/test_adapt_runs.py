"""`adapt` on a run with networks, and the methods that use a site in `run`."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, read_csv, save_image

import uqbench
from uqbench.results.fold_artifacts import SITE_FLAG

pytestmark = [pytest.mark.usefixtures("few_resamples"), pytest.mark.slow]
CLASSES = ("benign", "malignant", "normal")
WALKTHROUGH_PATH = ROOT / "docs/walkthrough-site.md"


def write_site(name, patient_count, offset, seed, classes=CLASSES):
    """Write a table of noise images whose brightness is that of their class, plus `offset`. Return its path."""
    rng = np.random.default_rng(seed)
    lines = ["path,label,patient"]
    for index in range(2 * patient_count):
        label = classes[index % len(classes)]
        pixels = rng.normal(60 + 40 * CLASSES.index(label) + offset + rng.normal(0, 8), 15, (28, 28))
        save_image(f"{name}/images/{index:04}.png", pixels.clip(0, 255).astype(np.uint8))
        lines.append(f"images/{index:04}.png,{label},{name}-{index // 2}")
    Path(name, "cases.csv").write_text("\n".join(lines))
    return f"{name}/cases.csv"


@pytest.fixture
def train(toy):
    settings = {"train.randomise": "none", "train.epochs": 8, "split.validation": 0.4, "data.size": 28}
    settings["train.precision"] = "fp32"

    def run(uq, extra_settings=None, classes=CLASSES, **arguments):
        table = write_site("home", 60, 0, 0, classes)
        return toy(uq, data="table", data_root=table, settings=settings | (extra_settings or {}), **arguments)

    return run


def predict_probabilities(run, images):
    return np.array([list(row["probabilities"].values()) for row in uqbench.predict(run, images)["predictions"]])


def get_accuracy(metrics):
    return metrics["accuracy"]["value"]


def test_derived_run_works_without_its_parent_and_training_data(train):
    site = write_site("north", 40, 40, 1)
    parent = train(
        "mc-dropout+temperature+conformal",
        {"conformal.by_class": False, "conformal.alpha": 0.2},
        folds=2,
        external={"north": site},
    )
    shutil.rmtree("home")
    unchanged = uqbench.adapt(parent, "north", uq="none", fold=1)
    expected = [list(row["probabilities"].values()) for row in uqbench.predict(parent, site, fold=1)["predictions"]]
    assert predict_probabilities(unchanged, site) == pytest.approx(np.array(expected), abs=1e-6)

    result = uqbench.adapt(parent, "north", fold=1)
    assert get_accuracy(result.metrics_before) < 0.6
    assert get_accuracy(result.metrics) > 0.8
    assert result.metrics_before["coverage"]["value"] < 0.75 <= result.metrics["coverage"]["value"]
    assert result.record["parent"]["methods"][-1] == "conformal"
    shutil.rmtree(parent.run_dir)
    later_site = write_site("later", 20, 40, 2)
    evaluated = uqbench.evaluate(result.run_dir, external={"later": later_site})
    predicted_classes = [row["class"] for row in uqbench.predict(result.run_dir, later_site)["predictions"]]
    accuracy = np.mean(
        [name == row["label"] for name, row in zip(predicted_classes, read_csv(later_site), strict=True)]
    )
    assert get_accuracy(evaluated.sets["later"]["metrics"]) == pytest.approx(accuracy)
    assert accuracy > 0.8
    assert "was adapted to north" in uqbench.report(result.run_dir).read_text()
    with pytest.raises(uqbench.UqbenchError, match="overlaps the source"):
        uqbench.evaluate(result.run_dir, external={"same": site})
    with pytest.raises(uqbench.UqbenchError, match="already adapted"):
        uqbench.adapt(result, later_site)


def test_site_weights_are_stored_for_each_member(train):
    parent = train("ensemble")
    site = write_site("north", 20, 40, 1)
    original = predict_probabilities(parent, site)
    result = uqbench.adapt(parent, site, uq="adabn")
    assert SITE_FLAG in result.record["flags"]
    assert get_accuracy(result.metrics) > get_accuracy(result.metrics_before) + 0.2
    assert len(list(result.run_dir.glob("site/member*"))) == len(list(parent.run_dir.glob("fold0/member*")))
    probabilities = predict_probabilities(result.run_dir, site)
    assert np.mean(probabilities.argmax(1) == np.arange(40) % 3) > 0.8
    assert predict_probabilities(result.run_dir, "north/images/0000.png") == pytest.approx(probabilities[:1], abs=1e-5)
    assert predict_probabilities(parent, site) == pytest.approx(original)


def test_ignored_labels_may_name_other_classes(train):
    parent = train("softmax", classes=CLASSES[:2])
    site = write_site("north", 12, 60, 1)
    assert uqbench.monitor(parent, site)["drift"]
    assert uqbench.adapt(parent, site, uq="align", label_column="none").metrics == {}
    with pytest.raises(uqbench.UqbenchError, match="has the class 'normal'"):
        uqbench.adapt(parent, site, uq="align")


def test_missing_class_must_be_declared(train):
    parent = train("softmax")
    site = write_site("north", 12, 20, 1, CLASSES[:2])
    with pytest.raises(uqbench.UqbenchError, match=r"has 'normal'.*--absent"):
        uqbench.adapt(parent, site)
    assert "'normal'" in uqbench.adapt(parent, site, absent="normal").record["notes"][-1]
    with pytest.raises(uqbench.UqbenchError, match="overlaps the source"):
        uqbench.adapt(parent, "home/cases.csv")


@pytest.mark.parametrize("uq", ["adabn", "align"])
def test_run_applies_site_methods_only_to_other_sets(train, uq):
    external = {"north": write_site("north", 30, 25, 1)}
    baseline = train("softmax", external=external)
    result = train(uq, external=external)
    assert result.metrics["nll"]["value"] == pytest.approx(baseline.metrics["nll"]["value"])
    assert get_accuracy(result.sets["north"]["metrics"]) > get_accuracy(baseline.sets["north"]["metrics"]) + 0.05
    rows = uqbench.leaderboard(on="north")[0]["rows"]
    assert {row["uq"]: SITE_FLAG in row["flags"] for row in rows} == {"softmax": False, uq: True}


def test_walkthrough_ends_in_an_equal_export(train, cli):
    shutil.copytree(train("temperature", classes=CLASSES[:2]).run_dir, "runs/RUN")
    shutil.rmtree("home")
    write_site("leeds", 30, 25, 1, CLASSES[:2])
    namespace = {}
    for language, code in re.findall(r"```(sh|python)\n(.*?)```", WALKTHROUGH_PATH.read_text(), re.DOTALL):
        program, *arguments = shlex.split(code) if language == "sh" else [language]
        if language == "python":
            exec(code, namespace)
        elif program == "uqbench":
            result = cli(*arguments)
            assert result.exit_code == 0, result.output
        else:
            output = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout
    adapted = namespace["adapted"]
    assert adapted.metrics["nll"]["value"] < adapted.metrics_before["nll"]["value"]
    (expected,) = uqbench.predict(adapted, arguments[-1])["predictions"]
    (actual,) = json.loads(output)["predictions"]
    assert actual["class"] == expected["class"]
    assert actual["probabilities"] == pytest.approx(expected["probabilities"], abs=1e-4)
