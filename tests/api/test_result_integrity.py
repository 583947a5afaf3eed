"""Stored results are never mixed up, stale or lost."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import make_texture, read_csv, read_probabilities, save_image
from torch import nn

import uqbench
from uqbench.config.fingerprint import fingerprint_object
from uqbench.data import write_table
from uqbench.nn import Method, Prediction
from uqbench.pipeline.engine import Engine
from uqbench.results import run_directory
from uqbench.util import cache

pytestmark = pytest.mark.slow

PLUGIN_TEMPLATE = """
import uqbench
from uqbench.nn import Method, Prediction
{imports}

class Custom(Method):
    def sampler(self, fold):
        return lambda images: Prediction.from_logits(sign() * fold.network.head(fold.features(images)))

@uqbench.hookimpl
def uqbench_methods():
    return [uqbench.MethodSpec("custom", "", Custom)]
"""


def load_plugin_with_sign(sign, helper_path):
    """Load a method that multiplies its logits by `sign`, which it imports from the module at `helper_path`."""
    Path(helper_path).parent.mkdir(exist_ok=True)
    Path(helper_path).write_text(f"def sign():\n    return {sign:+}\n")
    helper_module = helper_path.removesuffix(".py").replace("/", ".")
    Path("custom.py").write_text(PLUGIN_TEMPLATE.format(imports=f"from {helper_module} import sign"))
    uqbench.add_plugin("custom.py")


def get_rows_by_seeds():
    return {tuple(row["seeds"]): row for row in uqbench.leaderboard()[0]["rows"]}


@pytest.mark.parametrize("helper_path", ["signs.py", "parts/signs.py"])
def test_separates_code_versions_and_marks_latest(toy, helper_path, cli):
    load_plugin_with_sign(-1, helper_path)
    inverted_accuracies = [toy("custom", seed=seed).metrics["accuracy"]["value"] for seed in range(2)]
    load_plugin_with_sign(+1, helper_path)
    assert toy("custom").metrics["accuracy"]["value"] == pytest.approx(1 - inverted_accuracies[0])
    assert {seeds: row["current"] for seeds, row in get_rows_by_seeds().items()} == {(0,): True, (0, 1): False}
    stdout = cli("leaderboard").stdout
    assert all(f"[{version} code " in stdout for version in ("current", "earlier"))
    load_plugin_with_sign(-1, helper_path)
    toy("custom")
    assert {seeds: row["current"] for seeds, row in get_rows_by_seeds().items()} == {(0,): False, (0, 1): True}


class ScaledLogits(Method):
    def sampler(self, fold):
        return lambda images: Prediction.from_logits(self.options * fold.network.head(fold.features(images)))


def test_different_method_instances_are_separate_entries(toy):
    for scale, seed in ((1, 0), (1, 1), (50, 0)):
        toy(ScaledLogits(scale), seed=seed)
    assert get_rows_by_seeds().keys() == {(0,), (0, 1)}


def test_script_object_digest_is_equal_across_processes():
    script = """
import dataclasses, torch
from uqbench.config.fingerprint import fingerprint_object
@dataclasses.dataclass
class Custom:
    names: set
    weight: torch.Tensor
    def has_name(self, name):
        return name in {"a", "b", "c"}
print(*(fingerprint_object(Custom({"x", "y", "z"}, weight)).digest for weight in (torch.ones(3), torch.zeros(3))))
"""
    digests = subprocess.check_output([sys.executable, "-c", script]).split()
    shifted_line_digests = subprocess.check_output([sys.executable, "-c", "\n" + script]).split()
    assert digests == shifted_line_digests
    assert digests[0] != digests[1]


def test_reading_annotations_keeps_class_digest():
    class Custom:
        rate: float = 0.1

    expected = fingerprint_object(Custom)
    assert Custom.__annotations__ == {"rate": float}
    assert fingerprint_object(Custom) == expected


class GainModel(nn.Module):
    def __init__(self, gain):
        super().__init__()
        torch.manual_seed(0)
        self.gain = gain
        self.classifier = nn.Linear(1, 2)

    def forward(self, images):
        return self.classifier(self.gain * images.mean((2, 3)))


def test_module_attribute_distinguishes_runs(toy):
    result = toy(model=GainModel(1.0))
    assert toy(model=GainModel(1.0)).run_dir == result.run_dir
    assert (read_probabilities(toy(model=GainModel(-9.0))) != read_probabilities(result)).all()


@pytest.mark.parametrize(
    "clear_cache", [uqbench.cache_clear, lambda: shutil.rmtree(next(cache.get_cache_directory().glob("networks/*")))]
)
def test_run_survives_clearing_cache(toy, monkeypatch, clear_cache):
    original_fit = Engine.fit_fold

    def fit_and_clear_cache(*arguments):
        predictor = original_fit(*arguments)
        clear_cache()
        return predictor

    monkeypatch.setattr(Engine, "fit_fold", fit_and_clear_cache)
    result = toy(folds=3, shift=True)
    assert len(list(result.run_dir.glob("fold*/member0/weights.safetensors"))) == 3
    assert run_directory.find_corrupt_file(result.run_dir) is None


@pytest.mark.parametrize("corrupt_file", [Path.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))])
def test_repairs_corrupt_run_and_keeps_user_files(toy, corrupt_file, capsys):
    run_path = toy(folds=2).run_dir
    weights_path = run_path / "fold1/member0/weights.safetensors"
    expected_weights = weights_path.read_bytes()
    (run_path / "notes.txt").write_text("User notes")
    uqbench.cache_clear()
    corrupt_file(weights_path)
    np.save("case.npy", np.zeros((28, 28), np.uint8))
    with pytest.raises(uqbench.UqbenchError, match=r"weights\.safetensors is damaged"):
        uqbench.predict(run_path, ["case.npy"])
    toy(folds=2)
    assert weights_path.read_bytes() == expected_weights
    assert (run_path / "notes.txt").read_text() == "User notes"
    assert "weights.safetensors is damaged" in capsys.readouterr().err


def test_copied_run_directory_is_valid(toy):
    shutil.copytree(toy().run_dir, "copy", copy_function=shutil.copyfile)
    assert run_directory.find_corrupt_file(Path("copy")) is None


def test_leaderboard_keeps_sets_of_earlier_runs(toy):
    for index in range(20):
        save_image(f"other/{'ab'[index % 2]}/{index}.png", make_texture(index))
    toy(shift=True)
    toy(ood="phantom")
    toy(ood="folder", ood_root="other")
    (record_path,) = toy().leaderboard.glob("records/*.json")
    record = json.loads(record_path.read_text())
    assert len(record["shift"]) == 18
    assert sorted(name for name, scores in record["sets"].items() if scores["kind"] == "ood") == ["folder", "phantom"]


def test_replaced_external_record_is_archived_and_logged(toy, capsys):
    cases = read_csv(toy().run_dir / "predictions.csv")
    results = []
    for probability in (0.3, 0.3, 0.8):
        rows = [[case["id"], case["label"], probability, 1 - probability] for case in cases]
        write_table(Path("p.csv"), ["id", "label", "p_c0", "p_c1"], rows)
        results.append(uqbench.score("p.csv", name="tool"))
    (archived_path,) = results[0].leaderboard.glob("replaced/*.json")
    assert json.loads(archived_path.read_text())["metrics"] == results[0].metrics
    assert capsys.readouterr().err.count(str(archived_path)) == 1


def write_images(directory, first_seed):
    for index in range(12):
        save_image(f"{directory}/c{index % 2}/{index}.png", make_texture(first_seed + index))


def list_ood_fingerprints(set_name):
    return {board["set_fingerprint"] for board in uqbench.leaderboard(on=set_name)}


def test_sets_with_same_name_keep_their_scores(toy):
    for index in range(2):
        write_images(f"ood{index}", 100 * index)
    results = [toy(ood="folder", ood_root=f"ood{index}") for index in (0, 1, 0)]
    toy("energy", ood="folder", ood_root="ood1")
    expected = {result.sets["folder"]["fingerprint"] for result in results}
    assert len(expected) == 2
    assert list_ood_fingerprints("folder") == expected
    assert sorted(len(board["rows"]) for board in uqbench.leaderboard(on="folder")) == [1, 2]
    assert len(uqbench.leaderboard(on="mixture")) == 2
    assert len(list(results[0].leaderboard.glob("sets/folder*/leaderboard.csv"))) == 2


def test_evaluate_adds_second_ood_set_of_same_dataset(toy):
    for index in range(2):
        write_images(f"ood{index}", 100 * index)
    result = toy(ood="folder", ood_root="ood0")
    for _ in range(2):
        sets = uqbench.evaluate(result, ood="folder", ood_root="ood1").sets
        assert sets["folder"] == result.sets["folder"]
        assert [scores["kind"] for scores in sets.values()].count("ood") == 2


def test_every_valid_set_name_gets_separate_files(toy):
    names = ["北京", "上海", "北" * 60, "北" * 59 + "京", "a/b", "a b", "a_b", "..", ".x", "😀" * 60]
    for index in range(len(names)):
        write_images(f"site{index}", 100 * index)
    result = toy(external={name: f"site{index}" for index, name in enumerate(names)})
    assert len(list(result.leaderboard.glob("sets/*/leaderboard.csv"))) == len(names) + 1
    assert len({tuple(result.predictions(name).p_c0) for name in names}) == len(names)
    assert run_directory.find_corrupt_file(result.run_dir) is None


def test_records_of_same_seed_merge_their_sets(toy):
    toy(settings={"sets.shifts": "blur"}, out="laptop")
    (path,) = toy(ood="phantom").leaderboard.glob("records/*.json")
    shutil.copy(next(Path("laptop").glob("leaderboards/*/records/*.json")), path.with_name("laptop.json"))
    assert {"shift", "phantom"} <= set(uqbench.leaderboard()[0]["sets"])
