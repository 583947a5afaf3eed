"""An export must reproduce `predict`. Each conversion takes seconds, so one test covers several methods."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from support import make_texture, read_csv, save_image

import uqbench
from uqbench import UqbenchError
from uqbench.config import registry
from uqbench.exporting import directory, onnx_file
from uqbench.nn import Method
from uqbench.results.stored_run import StoredRun
from uqbench_plugins.calibration.temperature import Temperature

pytestmark = pytest.mark.slow

RUN_WITHOUT_OTHER_PACKAGES = """
import runpy, sys
sys.modules.update(dict.fromkeys(["uqbench", "torch", "scipy", "onnx", "tifffile", "imagecodecs"]))
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_example(*arguments):
    command = [sys.executable, "-c", RUN_WITHOUT_OTHER_PACKAGES, "exported/example.py", *arguments]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)["predictions"]


def assert_example_equals_predict(result, paths, fold=0):
    expected_cases = uqbench.predict(result, paths, fold=fold, device="cpu")["predictions"]
    for actual, expected in zip(run_example(*paths), expected_cases, strict=True):
        del expected["folds_agree"]
        for key in ("probabilities", "uncertainty"):
            expected[key] = pytest.approx(expected[key], abs=1e-4, rel=1e-4 if key == "uncertainty" else None)
        assert actual == expected


def write_dataset(labels):
    """Write an image of its own size and aspect for each row of the DataFrame `labels`, and return their paths."""
    paths = [f"secret-directory/secret-{index}.png" for index in range(len(labels))]
    for index, (path, brightness) in enumerate(zip(paths, labels.to_numpy().sum(1), strict=True)):
        save_image(path, make_texture(index, 60)[: 30 + index % 31] // 2 + np.uint8(25 * brightness))
    labels.assign(path=paths, patient=[f"secret-{index}" for index in range(len(paths))]).to_csv(
        "cases.csv", index=False
    )
    return paths


def test_example_equals_predict_for_one_label(toy, cli, tmp_path):
    paths = write_dataset(pd.DataFrame({"label": np.arange(120) % 3}))
    settings = {"data.size": 40, "train.size": 20, "train.precision": "fp32", "dropweak.passes": 4}
    result = toy("dropweak+temperature+conformal", data="table", data_root="cases.csv", folds=2, settings=settings)
    Path("exported").mkdir()
    Path("exported/model.json").write_text(json.dumps({"generator": "uqbench export"}))
    output = cli.json("export", result.run_dir, "--out", "exported", "--fold", 1)
    assert output["files"] == ["README.md", "example.py", "model.json", "model.onnx", "reader.py"]
    for path in Path("exported").iterdir():
        for private_text in ("secret", str(tmp_path), sys.prefix, str(Path(uqbench.__file__).parent)):
            assert private_text.encode() not in path.read_bytes(), path
    assert_example_equals_predict(result, paths[:40], fold=1)

    rows = [row for row in read_csv(result.run_dir / "predictions.csv") if row["fold"] == "1"]
    probabilities = [[float(row[f"p_{name}"]) for name in "012"] for row in rows]
    auroc = roc_auc_score([row["label"] for row in rows], probabilities, multi_class="ovr")
    card = Path("exported/README.md").read_text()
    assert f"| AUROC | {auroc:.3f} (" in card
    assert f"| Cases | {len(rows)} |" in card
    assert "at least 90% coverage" in card
    assert "For research only" in card


def test_example_equals_predict_for_several_findings(toy):
    labels = pd.DataFrame(np.random.default_rng(0).integers(0, 2, (100, 2)), columns=["Mass", "Edema"])
    paths = write_dataset(labels)
    settings = {"data.size": 28, "train.precision": "fp32", "train.epochs": 2, "ensemble.members": 2}
    result = toy("ensemble+isotonic+guard", "ecg-cnn", data="table", data_root="cases.csv", settings=settings)
    assert uqbench.export(result, "exported")["cutoffs"].keys() == {"Mass", "Edema"}
    test_paths = [row["id"] for row in read_csv(result.run_dir / "predictions.csv")]
    assert set(test_paths) <= set(paths)
    assert_example_equals_predict(result, test_paths)


class InheritedTemperature(Temperature):
    """It does not declare `exportable` itself."""


class DataDependent(Method):
    exportable = True

    def calibrator(self, prediction, labels):
        return lambda new: new.revised(calibrated=np.asarray(new.probabilities)[:, ::-1])


def register_method(method_class):
    plugin = registry.Plugin("mine", "mine", "0")
    registry.get_registry().plugins.append(plugin)
    registry.get_registry().register_spec("methods", uqbench.MethodSpec("mine", "", method_class), plugin)


@pytest.mark.parametrize(
    ("uq", "message"),
    [("knn", "knn cannot be exported. These methods can: .*dropweak.*temperature"), ("mine", "mine cannot be")],
)
def test_refuses_a_method_by_name_before_converting(toy, monkeypatch, uq, message):
    register_method(InheritedTemperature)
    monkeypatch.delattr(directory, "trace_model")
    with pytest.raises(UqbenchError, match=message):
        uqbench.export(toy(uq), "exported")
    assert not Path("exported").exists()


def test_failure_keeps_the_earlier_export_and_other_files(toy):
    register_method(DataDependent)
    result = toy("mine")
    metadata = json.dumps({"generator": "uqbench export"})
    Path("exported").mkdir()
    Path("exported/model.json").write_text(metadata)
    with pytest.raises(UqbenchError, match=r"toy with mine cannot be exported: .*Nothing was written"):
        uqbench.export(result, "exported")
    assert Path("exported/model.json").read_text() == metadata
    assert not list(Path().glob(".exported*"))
    Path("exported/notes.txt").write_text("")
    for out, message in (
        ("exported", "holds notes.txt"),
        (result.run_dir, "did not write"),
        ("exported/notes.txt", "a file"),
    ):
        with pytest.raises(UqbenchError, match=message):
            uqbench.export(result, out)
    with pytest.raises(UqbenchError, match="no fold 1"):
        uqbench.export(result, "new", fold=1)


@pytest.mark.parametrize(
    ("name", "value"), [("probabilities", [[0.3002, 0.6998]]), ("uncertainty", [np.nan]), ("refer", [True])]
)
def test_check_detects_a_differing_output(name, value):
    expected = {"probabilities": np.array([[0.3, 0.7]]), "uncertainty": np.array([0.6]), "refer": np.array([False])}
    assert onnx_file.compare_outputs(expected, expected, np.array(0.65)) == 0
    with pytest.raises(ValueError, match=name):
        onnx_file.compare_outputs(expected | {name: np.array(value)}, expected, np.array(0.65))


@pytest.mark.parametrize("calibrator", ["vector-scaling", "isotonic"])
def test_example_reproduces_a_run_that_is_derived_from_tables(calibrator):
    rng = np.random.default_rng(0)
    for name, offset in (("source", 0), ("site", 1.5)):
        labels = rng.integers(0, 2, 200)
        risks = 1 / (1 + np.exp(-(rng.normal(2 * labels - 1) + offset)))
        pd.DataFrame({"label": labels, "p_0": 1 - risks, "p_1": risks}).round(2).to_csv(f"{name}.csv", index=False)
    result = uqbench.adapt("source.csv", "site.csv", uq=f"{calibrator}+operating-point")
    output = uqbench.export(result, "exported")
    expected = StoredRun.open(result).read_fold_artifacts(0).read_prediction("validation")
    cases = run_example("site.csv", "p_1")
    order = np.argsort([case["probabilities"]["1"] for case in cases])
    prediction = expected.prediction.take(np.argsort(expected.prediction.probabilities[:, 1]))
    cases = [cases[index] for index in order]
    assert [case["probabilities"]["1"] for case in cases] == pytest.approx(prediction.probabilities[:, 1], abs=1e-9)
    assert [int(case["class"]) for case in cases] == prediction.predicted.tolist()
    # Many rows have the threshold's own uncertainty, since the table is rounded.
    referred_mask = prediction.score(output["uncertainty"]) > output["threshold"]
    assert [case["refer"] for case in cases] == referred_mask.tolist()
