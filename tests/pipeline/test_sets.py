"""External, held-out, shifted and out-of-distribution sets, from the flags to the leaderboards."""

import csv
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from support import (
    ROOT,
    SHARED_DATA_DIRECTORY,
    compute_within_fold_auroc,
    load_prepared_dataset,
    make_dicom_bytes,
    make_texture,
    read_csv,
    requires_real_data,
    save_image,
)

import uqbench
from uqbench.data import write_table
from uqbench.results import run_directory

pytestmark = pytest.mark.slow

SMALL_SIZE_SETTINGS = {"data.size": 28}
COLUMNS = ["path", "label", "patient", "site", "sex"]
TABLE_FLAGS = ["--model", "toy", "--data", "table", "--data-root", "internal", "--set", "data.size=28"]


def write_dataset(directory, sites, patients_per_site=40, start_index=0, labels=("benign", "malignant")):
    """Write two images per patient and a label table, and return the table's rows.

    The second class is the brighter one, except at the site "far", where it is the darker one.
    """
    rows = []
    for index in range(start_index, start_index + 2 * patients_per_site * len(sites)):
        patient_index = index // 2
        site = sites[patient_index % len(sites)]
        class_index = patient_index // len(sites) % 2
        save_image(f"{directory}/{index}.png", make_texture(index, 28) // 2 + 100 * (class_index ^ (site == "far")))
        rows.append([f"{index}.png", labels[class_index], f"patient{patient_index}", site, "FM"[index // 4 % 2]])
    write_table(Path(directory, "labels.csv"), COLUMNS, rows)
    return rows


@pytest.fixture
def run_on_table(toy):
    """Return a function that runs the toy model on the dataset in the directory "internal"."""

    def run(uq="softmax", **arguments):
        arguments = {"folds": 2, "epochs": 6} | arguments
        return toy(uq, data="table", data_root="internal", settings=SMALL_SIZE_SETTINGS, **arguments)

    return run


def count_cached_networks():
    return uqbench.cache_info()["kinds"]["networks"]["entries"]


def test_held_out_site_is_excluded_and_scored_per_fold(run_on_table):
    rows = write_dataset("internal", ["near", "far"])
    rows[0][2] = rows[2][2]  # One patient has images at both sites.
    write_table(Path("internal/labels.csv"), COLUMNS, rows)
    result = run_on_table(hold_out="Site=FAR")
    held_out_ids = {row[0] for row in rows if row[3] == "far"}
    split_rows = read_csv(result.run_dir / "split.csv")
    predictions = read_csv(result.run_dir / "sets" / "far.csv")
    scores = result.sets["far"]
    assert {row["id"] for row in predictions} == held_out_ids
    assert len(predictions) == 160
    assert {row["id"] for row in split_rows}.isdisjoint({*held_out_ids, "0.png"})
    assert (scores["kind"], scores["n_cases"], scores["n_groups"]) == ("external", 80, 40)
    assert result.record["n_cases"] == 79

    fold_aurocs = []
    fold_nlls = []
    for fold in "01":
        probabilities = np.array([float(row["p_malignant"]) for row in predictions if row["fold"] == fold])
        malignant_mask = np.array([row["label"] == "malignant" for row in predictions if row["fold"] == fold])
        fold_aurocs.append(roc_auc_score(malignant_mask, probabilities))
        fold_nlls.append(-np.log(np.where(malignant_mask, probabilities, 1 - probabilities)).mean())
    assert scores["metrics"]["auroc"]["value"] == pytest.approx(np.mean(fold_aurocs))
    assert scores["metrics"]["nll"]["value"] == pytest.approx(np.mean(fold_nlls))
    assert scores["metrics"]["accuracy"]["high"] < 0.4 < 0.7 < result.metrics["accuracy"]["low"]

    validation_cases = {(row["id"], row["fold"]) for row in read_csv(result.run_dir / "sets" / "validation.csv")}
    assert validation_cases == {
        (row["id"], row["fold"]) for row in split_rows if row["side"] in ("stop", "calibration")
    }


def test_leave_one_site_out(run_on_table):
    site_by_id = {row[0]: row[3] for row in write_dataset("internal", ["a", "b", "c"], 20)}
    result = run_on_table(hold_out="site", folds=None)
    case_counts = {name: scores["n_cases"] for name, scores in result.sets.items() if scores["kind"] == "external"}
    assert case_counts == {"a": 40, "b": 40, "c": 40, "held-out": 120}
    split_rows = read_csv(result.run_dir / "split.csv")
    for fold, site in zip("012", "abc", strict=True):
        assert {row["fold"] for row in read_csv(result.run_dir / "sets" / f"{site}.csv")} == {fold}
        assert site not in {site_by_id[row["id"]] for row in split_rows if row["fold"] == fold}
    assert uqbench.score(result.run_dir / "predictions.csv").metrics["accuracy"] == result.metrics["accuracy"]


def test_external_set_matches_class_names_and_drops_overlap(run_on_table):
    write_dataset("internal", ["near"])
    rows = write_dataset("external", ["near"], 20, start_index=1000, labels=("BENIGN", "Malignant"))
    for row in rows[:2]:
        row[2] = "PATIENT3"
    flipped_duplicate = load_prepared_dataset("table", "internal", SMALL_SIZE_SETTINGS).images[5, 0, :, ::-1]
    save_image("external/1002.png", np.array(flipped_duplicate))
    write_table(Path("external/labels.csv"), COLUMNS, rows)
    for index in range(12):
        save_image(f"classes/Malignant/{index}.png", make_texture(5000 + index, 40) // 2 + 100)
    result = run_on_table(external={"clinic": "external/labels.csv", "one class": "classes"})
    assert result.sets["clinic"]["n_cases"] == 36
    assert "4 cases of clinic were left out" in result.sets["clinic"]["notes"][0]
    assert min(result.sets[name]["metrics"]["accuracy"]["value"] for name in ("clinic", "one class")) > 0.8
    assert result.sets["one class"]["metrics"]["auroc"]["value"] is None
    assert result.metrics == run_on_table().metrics


def write_ct_site(directory, intensity_offset, start_index):
    """Write 40 CT slices of the site "s{intensity_offset}", and return their rows for a label table."""
    Path(directory).mkdir(exist_ok=True)
    rows = []
    for index in range(start_index, start_index + 40):
        pixels = make_texture(index, 28).astype(np.int16) + intensity_offset + 50 * (index % 2)
        Path(directory, f"{index}.dcm").write_bytes(make_dicom_bytes(pixels, Modality="CT"))
        rows.append([f"{index}.dcm", "ab"[index % 2], f"p{index}", f"s{intensity_offset}"])
    return rows


def test_window_ignores_held_out_and_external_sites(toy):
    internal_rows = write_ct_site("internal", 0, 0) + write_ct_site("internal", 900, 40)
    write_table(Path("internal/l.csv"), COLUMNS[:4], internal_rows)
    write_table(Path("external/l.csv"), COLUMNS[:4], write_ct_site("external", 900, 80))
    result = toy(
        data="table",
        data_root="internal",
        settings=SMALL_SIZE_SETTINGS,
        hold_out="site=s900",
        external={"clinic": "external"},
        shift=True,
    )
    assert json.loads((result.run_dir / "local.json").read_text())["traits"]["display"]["windows"]["CT"][1] < 400
    saturated_probabilities = [
        float(row["p_a"]) for name in ("s900", "clinic") for row in read_csv(result.run_dir / "sets" / f"{name}.csv")
    ]
    assert np.ptp(saturated_probabilities) < 1e-6
    assert "ct-dose-0.1" in result.sets
    assert "stain-0.1" not in result.sets
    assert "most-uncertain" in uqbench.report(result.run_dir).read_text()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hold-out", "sites=near"], "Unknown column 'sites'. Did you mean 'site'?"),
        (["--hold-out", "site=nowhere"], "Choose from: near"),
        (["--hold-out", "site=near"], "leaves no case to train on"),
        (["--hold-out", "site"], "needs 2 to 20 values"),
        (["--hold-out", "sex", "--hold-out", "sex=F"], "takes no other"),
        (["--external", "external"], "needs a name"),
        (["--external", "x=absent"], "does not exist"),
        (["--external", "x=other"], "has the class 'cyst'"),
        (["--external", "x=internal"], "x would be empty"),
        (["--external", "x=numbered"], "sets.shared_ids=different"),
        (["--external", "test=external"], "'test' of an evaluation set is taken"),
        (["--ood", "table", "--ood-root", "internal"], "not out of distribution"),
        (["--ood-root", "internal"], "--ood does not name it"),
        (["--set", "sets.shifts=noize"], "Did you mean 'noise'?"),
        (["--set", "sets.by=ward"], "Unknown column 'ward'"),
    ],
)
def test_rejects_invalid_sets_before_training(cli, flags, message):
    write_dataset("internal", ["near"], 20)
    write_dataset("other", ["near"], 4, 500, ("benign", "cyst"))
    write_dataset("external", ["near"], 4, 600)
    rows = write_dataset("numbered", ["near"], 4, 700)
    renumbered_rows = [[path, label, f"patient{index}"] for index, (path, label, *_) in enumerate(rows)]
    write_table(Path("numbered/labels.csv"), COLUMNS[:3], renumbered_rows)
    assert message in cli.error("run", *TABLE_FLAGS, *flags)
    assert count_cached_networks() == 0


def test_evaluate_matches_run_without_training(run_on_table, cli):
    write_dataset("internal", ["near"])
    write_dataset("external", ["far"], 10, 1000)
    expected = run_on_table("mc-dropout+guard", external={"clinic": "external"}, ood="phantom", shift=True, out="full")
    run_path = run_on_table("mc-dropout+guard").run_dir
    (run_path / "notes.txt").write_text("User notes")
    uqbench.cache_clear()
    uqbench.evaluate(run_path, shift=True)
    actual = cli.json("evaluate", run_path, "--external", "clinic=external", "--ood", "phantom")
    assert actual["sets"] == expected.sets
    assert actual["metrics"] == expected.metrics
    assert count_cached_networks() == 0
    assert run_directory.find_corrupt_file(run_path) is None
    assert (run_path / "notes.txt").read_text() == "User notes"
    assert read_csv(run_path / "sets" / "clinic.csv") == read_csv(expected.run_dir / "sets" / "clinic.csv")
    assert uqbench.leaderboard(on="clinic")[0]["rows"][0]["metrics"] == expected.sets["clinic"]["metrics"]

    write_dataset("other", ["far"], 9, 2000)
    assert "another set named clinic" in cli.error("evaluate", run_path, "--external", "clinic=other")
    assert "cannot change" in cli.error("evaluate", run_path, "--shift", "--set", "train.lr=1")


def test_evaluate_keeps_a_format_1_run_usable():
    shutil.copytree(ROOT / "tests" / "fixtures" / "format1-calibrated", "old")
    uqbench.add_plugin("old/small.py")
    np.save("case.npy", load_prepared_dataset("phantom").images[0, 0])
    run_directory = next(Path("old/runs").iterdir())
    expected = uqbench.predict(run_directory, ["case.npy"])
    result = uqbench.evaluate(run_directory, settings={"sets.shifts": "blur"})
    assert result.record["protocol"] == 1
    assert len(result.sets) == 5
    assert uqbench.predict(run_directory, ["case.npy"]) == expected
    assert [len(board["rows"]) for board in uqbench.leaderboard(out="old", on="shift")] == [1]


def check_set_leaderboards(cli):
    """Check that each set of `test_sweep_scores_and_ranks_every_set` has a leaderboard in every format."""
    (board,) = cli.json("leaderboard", "--on", "phantom")["leaderboards"]
    best_row = board["rows"][0]
    assert board["metric"] == "ood_auroc"
    assert (best_row["uq"], best_row["tied"], best_row["seeds"]) == ("mahalanobis", True, [0, 1])
    assert set(best_row["by_score"]) == {"entropy", "least_confidence", "mahalanobis"}
    for set_name in ("far", "noise-0.18", "shift", "mixture", "phantom"):
        assert all(row["tied"] is not None for row in uqbench.leaderboard(on=set_name)[0]["rows"])
        for format_name in ("markdown", "latex", "html"):
            assert set_name in cli("leaderboard", "--on", set_name, "--format", format_name).stdout
        csv_text = cli("leaderboard", "--on", set_name, "--format", "csv").stdout
        assert {row["set"] for row in csv.DictReader(io.StringIO(csv_text))} == {set_name}
    written_sets = {path.parent.name for path in Path().glob("leaderboards/*/sets/*/leaderboard.csv")}
    assert written_sets == {"far", "shift", "mixture", "phantom"}
    assert "Did you mean 'mixture'?" in cli.error("leaderboard", "--on", "mixtur")
    accuracy_gap = uqbench.leaderboard()[0]["rows"][0]["subgroups"]["sex"]["gaps"]["accuracy"]
    assert set(accuracy_gap) == {"highest", "lowest", "gap"}


def check_set_scores(run_directory):
    """Check the out-of-distribution, mean-shift and mixture scores of a run against its predictions."""
    sets = json.loads((run_directory / "record.json").read_text())["sets"]
    test_rows = read_csv(run_directory / "predictions.csv")
    ood_rows = read_csv(run_directory / "sets/phantom.csv")
    ood_labels = [0] * len(test_rows) + [1] * len(ood_rows)
    folds = [row["fold"] for row in test_rows + ood_rows]
    for score_name, metrics in sets["phantom"]["by_score"].items():
        uncertainties = [row[f"u_{score_name}"] for row in test_rows + ood_rows]
        expected = compute_within_fold_auroc(ood_labels, uncertainties, folds)
        assert metrics["ood_auroc"]["value"] == pytest.approx(expected)
    shift_eces = [scores["metrics"]["ece"]["value"] for scores in sets.values() if scores.get("shift")]
    assert len(shift_eces) == 18
    assert sets["shift"]["metrics"]["ece"]["value"] == pytest.approx(np.mean(shift_eces))
    assert sets["mixture"]["n_cases"] == 4 * len(test_rows)
    assert sets["mixture"]["metrics"]["accuracy"]["value"] <= 0.75


def test_sweep_scores_and_ranks_every_set(cli):
    write_dataset("internal", ["near", "far"])
    flags = [*TABLE_FLAGS, "--uq", "softmax,mahalanobis", "--folds", 2, "--seeds", 2]
    runs = cli.json("sweep", *flags, "--hold-out", "site=far", "--ood", "phantom", "--shift")["cells"]
    check_set_leaderboards(cli)
    check_set_scores(Path(runs[-1]["run_dir"]))


@pytest.fixture
def custom_shifts():
    """Register a deterministic shift, and a shift for MR images that does not seed its noise."""
    Path("custom.py").write_text("""
import torch, uqbench
@uqbench.hookimpl
def uqbench_shifts():
    yield uqbench.ShiftSpec("invert", "", lambda options, images, strength, rows: 1 - images)
    yield uqbench.ShiftSpec("unseeded", "", lambda options, x, strength, rows: torch.rand_like(x), modalities=["mr"])
""")
    uqbench.add_plugin("custom.py")


def test_plugin_check_rejects_an_unseeded_shift(custom_shifts):
    assert [check["status"] for check in uqbench.check_plugin("custom")] == ["passed", "failed"]


def test_bundled_shifts_pass_the_plugin_check():
    assert {check["status"] for check in uqbench.check_plugin("shifts")} == {"passed"}


def test_custom_shift_applies_only_to_its_modalities(custom_shifts, toy):
    sets = toy(shift=True).sets
    assert sets["invert-1"]["metrics"]["auroc"]["value"] < 0.2
    assert "unseeded-1" not in sets


def test_shift_distortion_increases_with_strength():
    import torch

    from uqbench.config.run_config import make_dataset_config

    textures = np.stack([make_texture(seed) for seed in range(9)])
    images = torch.from_numpy(textures.reshape(3, 3, *textures.shape[1:]) / 255).float()
    for shift in make_dataset_config("phantom").shifts:
        distortions = [
            (shift.make(images, strength, torch.arange(3)) - images).abs().mean() for strength in shift.spec.strengths
        ]
        assert 0 < distortions[0] < distortions[1] < distortions[2], shift.name


def test_benchmark_verdict_names_the_failing_site(cli):
    write_dataset("internal", ["near", "far"])
    flags = ["--quick", *TABLE_FLAGS, "--hold-out", "site=far"]
    assert "This will take about" in cli("benchmark", *flags, "--dry-run").stderr
    assert count_cached_networks() == 0
    summary = cli.json("benchmark", *flags)
    assert (summary["networks"], summary["failed"], len(summary["table"])) == (1, 0, 8)
    assert summary["table"][0][1:5] == ["test accuracy", "test ECE", "test U-AUC", "far accuracy"]
    advice = summary["verdict"]["What to use"][0]
    assert f"is toy with {summary['recommended']['uq']}, but it cannot be used at far" in advice
    assert f"uqbench adapt {Path.cwd() / 'runs'}" in summary["verdict"]["At each site"][1]
    assert any(sentence.startswith("On far the best accuracy is") for sentence in summary["verdict"]["Where all fail"])
    page = Path(summary["page"]).read_text()
    assert "Where all fail" in page
    assert "patient1" not in page
    assert str(Path.cwd()) not in page


@requires_real_data
def test_breast_us_class_counts_by_site():
    data = load_prepared_dataset("breast-us", SHARED_DATA_DIRECTORY / "breast-us-two-sites")
    sites = np.array([metadata["site"] for metadata in data.columns["meta"]])
    assert np.bincount(data.labels[sites == "busi"]).tolist() == [437, 210, 133]
    assert np.bincount(data.labels[sites == "breast-usg"]).tolist() == [154, 98, 4]


def test_breast_us_reads_both_published_layouts():
    names = ["BUSI/benign/benign (1).png", "BUSI/benign/benign (1)_mask.png", "B/case001.png", "B/case001_tumor.png"]
    for seed, name in enumerate(names):
        save_image(f"us/{name}", make_texture(seed))
    with pytest.raises(uqbench.UqbenchError, match="not its clinical-data workbook"):
        load_prepared_dataset("breast-us", "us")
    write_table(
        Path("us/BrEaST-clinical-data.csv"), ["Image_filename", "Classification"], [["case001.png", "malignant"]]
    )
    columns = load_prepared_dataset("breast-us", "us").columns
    assert columns["label"] == ["malignant", "benign"]
    assert columns["group"] == ["case001", None]


def test_breast_us_reads_bus_uclm_without_its_masks():
    names = ["ALWI_000.png", "ALWI_001.png", "CHCO_000.png", "CHVI_005.png"]
    paths = [f"BUS-UCLM/{directory}/{name}" for directory in ("images", "masks") for name in names]
    for seed, path in enumerate([*paths, "BUSI/normal/normal (1).png", "masks/busi/normal (1).png"]):
        save_image(f"us/{path}", make_texture(seed))
    with pytest.raises(uqbench.UqbenchError, match=r"not its INFO\.csv"):
        load_prepared_dataset("breast-us", "us")
    table_path = Path("us/BUS-UCLM/INFO.csv")
    lines = ["Image;Resolution;Label", "ALWI_000.png;856x606;Benign", "ALWI_001.png;856x606;Normal"]
    lines += ["CHCO_000.png;856x606;Malignant", "HESN_000.png;856x606;Normal"]
    table_path.write_text("\n".join(lines), encoding="utf-8-sig")
    with pytest.raises(uqbench.UqbenchError, match=r"INFO\.csv has no row for .*CHVI_005"):
        load_prepared_dataset("breast-us", "us")
    table_path.write_text("\n".join([*lines, "CHVI_005.png;856x606;Malignant"]), encoding="utf-8-sig")
    columns = load_prepared_dataset("breast-us", "us").columns
    assert columns["id"] == [*(f"bus-uclm/{name}" for name in names), "busi/normal (1).png"]
    assert columns["label"] == ["benign", "normal", "malignant", "malignant", "normal"]
    assert columns["group"] == ["ALWI", "ALWI", "CHCO", "CHCO", None]
    assert [metadata["site"] for metadata in columns["meta"]] == ["bus-uclm"] * 4 + ["busi"]
