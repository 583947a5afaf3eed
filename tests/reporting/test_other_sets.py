"""Reports, plots and comparisons on external and shifted sets, against scikit-learn on each fold's predictions."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn import metrics
from support import make_texture, save_image

import uqbench
from uqbench import plots
from uqbench.cli import output
from uqbench.reporting import plotting

pytestmark = pytest.mark.slow

SITE = "St Mary's <b>"
CASE_COUNT = 40
FOLD_COUNT = 2


@pytest.fixture(scope="module")
def run_on_sites(tmp_path_factory):
    """Return a function that runs the toy model with `SITE` held out. The classes overlap, and are brighter there."""
    directory = tmp_path_factory.mktemp("sites")
    rng = np.random.default_rng(0)
    rows = []
    for index in range(120):
        is_held_out = index < CASE_COUNT
        class_index = int(index // 2 % 5 < 2)
        brightness = 30 + 50 * class_index + rng.normal(0, 20) - 30 * is_held_out
        pixels = (make_texture(index, 28) // 4 + 50 + brightness).clip(0, 255).astype(np.uint8)
        save_image(directory / f"{index}.png", pixels)
        rows.append(
            {"path": f"{index}.png", "patient": f"P{index // 2}", "site": SITE if is_held_out else "home"}
            | {"label": ("benign", "malignant")[class_index], "Mass": class_index, "Edema": index // 2 % 2}
        )
    pd.DataFrame(rows).drop(columns=["Mass", "Edema"]).to_csv(directory / "classes.csv", index=False)
    pd.DataFrame(rows).drop(columns="label").to_csv(directory / "findings.csv", index=False)

    def run(uq, model="toy", table_name="classes.csv", settings=None, **arguments):
        with pytest.MonkeyPatch.context() as monkeypatch:
            monkeypatch.setenv("UQBENCH_CACHE", str(directory / "cache"))
            return uqbench.run(
                model,
                uq,
                "table",
                data_root=directory / table_name,
                settings={"data.size": 28, **(settings or {})},
                **{"hold_out": f"site={SITE}", "folds": FOLD_COUNT, "device": "cpu", "workers": 1} | arguments,
                out=directory / "out",
            )

    return run


@pytest.fixture(scope="module")
def results(run_on_sites):
    return [run_on_sites(uq, settings={"sets.shifts": "noise"}) for uq in ("mc-dropout", "temperature")]


@pytest.fixture(scope="module")
def findings_result(run_on_sites):
    return run_on_sites("softmax", "ecg-cnn", "findings.csv", {"train.epochs": 1, "sets.shifts": "noise"})


@pytest.fixture(autouse=True)
def _skip_figure_files(monkeypatch):
    """Draw the figures of reports, but do not render them to files, which takes most of a report's time."""
    monkeypatch.setattr(
        plotting.CaptionedFigure,
        "save",
        lambda figure, *arguments: {"name": figure.name, "caption": figure.caption, "data_url": "", "width_inches": 1},
    )


def list_fold_predictions(result, set_name=SITE):
    """Return each fold's labels and probabilities of malignant."""
    folds = result.predictions(set_name).groupby("fold")
    return [(frame["label"] == "malignant", frame["p_malignant"]) for _, frame in folds]


def draw(plot, result, set_name=SITE):
    return plot(result, Figure().add_subplot(), on=set_name)


def test_class_scores_are_means_over_folds(results):
    scores = results[0].sets[SITE]
    folds = list_fold_predictions(results[0])
    expected_confusion = np.mean([metrics.confusion_matrix(labels, risks > 0.5) for labels, risks in folds], 0)
    np.testing.assert_allclose(scores["confusion"], expected_confusion)
    rates = np.nanmean(
        [
            metrics.precision_recall_fscore_support(labels, risks > 0.5, average=None, zero_division=np.nan)
            for labels, risks in folds
        ],
        0,
    )
    for index, name in enumerate(("benign", "malignant")):
        actual = [scores["by_class"][name][key] for key in ("precision", "sensitivity", "f1", "n_cases")]
        assert actual == pytest.approx(rates[:, index])
        assert scores["by_class"][name]["specificity"] == pytest.approx(rates[1, 1 - index])
    assert scores["by_class"]["malignant"]["sensitivity"] == pytest.approx(scores["metrics"]["sensitivity"]["value"])
    assert scores["constant_accuracy"] == 0.6


def test_plots_agree_with_the_record_and_count_each_case_once(results):
    result = results[0]
    scores = result.sets[SITE]
    folds = list_fold_predictions(result)
    false_rates, true_rates = draw(plots.roc, result).lines[-1].get_data()
    assert metrics.auc(false_rates, true_rates) == pytest.approx(scores["metrics"]["auroc"]["value"])
    precisions = draw(plots.precision_recall, result).lines[-1].get_ydata()
    assert np.mean(precisions) == pytest.approx(np.mean([metrics.average_precision_score(*fold) for fold in folds]))
    risks = draw(plots.risk_coverage, result).lines[0].get_ydata()
    assert risks[-1] == pytest.approx(1 - scores["metrics"]["accuracy"]["value"])
    counts = [float(text.get_text()) for text in draw(plots.confusion, result).texts]
    assert counts == np.ravel(scores["confusion"]).tolist()
    legend = " ".join(text.get_text() for text in draw(plots.right_and_wrong, result).get_legend().texts)
    assert sum(map(float, re.findall(r"\(([\d.]+)\)", legend))) == CASE_COUNT
    points = draw(plots.aleatoric_epistemic, result).collections
    assert sum(len(collection.get_offsets()) for collection in points) == CASE_COUNT


@pytest.mark.parametrize("set_name", [SITE, "noise-0.08", "shift"])
def test_compare_agrees_with_the_records(results, set_name):
    (pair,) = uqbench.compare(results, metric="nll", on=set_name)["pairs"]
    first, second = (result.sets[set_name]["metrics"]["nll"]["value"] for result in results)
    assert pair["difference"]["value"] == pytest.approx(first - second)


def test_compare_resamples_patients_and_not_predictions(results):
    losses = []
    for result in results:
        frame = result.predictions(SITE)
        frame["loss"] = -np.log(frame["p_malignant"].where(frame["label"] == "malignant", frame["p_benign"]))
        losses.append(frame.groupby("group")["loss"].mean())
    expected = (losses[0] - losses[1]).sem() * 2 * 2.093  # The t quantile for 20 patients.
    difference = uqbench.compare(results, metric="nll", on=SITE)["pairs"][0]["difference"]
    assert difference["high"] - difference["low"] == pytest.approx(expected, rel=0.1)


def test_mixture_is_compared_from_the_records(results, cli):
    directories = [result.run_dir for result in results]
    comparison = cli.json("compare", *directories, "--on", "mixture")
    first, second = (result.sets["mixture"]["metrics"]["augrc"]["value"] for result in results)
    assert comparison["pairs"][0]["difference"]["value"] == pytest.approx(first - second)
    assert "Choose from: accuracy" in cli.error("compare", *directories, "--on", "mixture", "--metric", "f1")
    assert "no labelled cases of its own" in cli.error("report", directories[0], "--on", "mixture")


def test_unknown_set_lists_the_valid_names(results, cli):
    directories = [result.run_dir for result in results]
    for arguments in (["report", directories[0]], ["report", results[0].leaderboard], ["compare", *directories]):
        assert f"Choose from: test, {SITE}, noise-0.03" in cli.error(*arguments, "--on", "mixtur")
    with pytest.raises(uqbench.UqbenchError, match="Choose from: test"):
        draw(plots.roc, results[0], "mixtur")
    with pytest.raises(uqbench.UqbenchError, match="not a held-out set"):
        draw(plots.feature_space, results[0], "noise-0.08")


def test_site_report_shows_the_site_and_no_absolute_path(results):
    result = results[0]
    page_path = uqbench.report(result, on=SITE)
    page = page_path.read_text()
    assert not (result.run_dir / "report").exists()
    assert f"is correct on {result.sets[SITE]['metrics']['accuracy']['value']:.1%} of {CASE_COUNT} cases" in page
    assert re.search(rf"This rule refers [\d.]+ of {CASE_COUNT} cases", page)
    listed_ids = re.findall(r"<td>(\d+\.png)</td>", page)
    predictions = result.predictions(SITE)
    assert sorted(listed_ids) == sorted(set(predictions["id"][predictions["refer"] == 1]))
    assert 'id="most-uncertain"' in page
    assert f"uqbench adapt runs/{result.run_dir.name} " in page
    assert "Accuracy by fold" not in page
    assert SITE not in page
    assert str(result.run_dir) not in page


def test_report_computes_class_scores_that_the_record_lacks(results):
    run_directory = Path(shutil.copytree(results[1].run_dir, "runs/old"))
    record = json.loads((run_directory / "record.json").read_text())
    for key in ("by_class", "confusion", "constant_accuracy"):
        del record["sets"][SITE][key]
    (run_directory / "record.json").write_text(json.dumps(record))
    page = uqbench.report(run_directory, images=False).read_text()
    sensitivity = results[1].sets[SITE]["by_class"]["malignant"]["sensitivity"]
    assert f"<td>malignant</td><td>16</td><td>{sensitivity:.3f}</td>" in page.partition("By class at St Mary")[2]
    assert "a constant guess has 0.600" in page


def test_terminal_summary_has_the_table_and_a_quoted_command(results, capsys):
    output.print_run_result(results[0].to_json())
    text = capsys.readouterr().out
    command = re.search(r"To adapt it to the site: (.+)", text)[1]
    assert shlex.split(command) == ["uqbench", "adapt", str(results[0].run_dir), SITE]
    assert re.search(rf"test +internal +80 .+\n{SITE} +external +40 .+ 0\.600 .+\nshift +shifted", text)


def test_comparison_on_a_site_ranks_by_that_site(results):
    page_path = uqbench.report(results, on=SITE, columns="nll")
    latex = page_path.with_name("table.tex").read_text()
    for result in results:
        assert f"{result.sets[SITE]['metrics']['nll']['value']:.3f}" in latex
    assert re.search(r"Constant guess & 0\.600 &  &  & 0\.600", latex)
    assert "(external, 40 cases)" in latex
    assert re.findall(r'<figure id="(.+?)"', page_path.read_text()) == ["reliability", "risk-coverage"]


def test_findings_are_scored_and_plotted_at_a_site(findings_result):
    scores = findings_result.sets[SITE]
    folds = [frame for _, frame in findings_result.predictions(SITE).groupby("fold")]
    curves = {line.get_label(): line.get_data() for line in draw(plots.roc, findings_result).lines}
    for name in ("Mass", "Edema"):
        expected = np.mean([metrics.recall_score(frame[f"label_{name}"], frame[f"call_{name}"]) for frame in folds])
        assert scores["by_class"][name]["sensitivity"] == pytest.approx(expected)
        assert metrics.auc(*curves[name]) == pytest.approx(scores["by_finding"][name]["auroc"]["value"])
    assert scores["constant_accuracy"] == pytest.approx((0.6 + 0.5) / 2)
    assert np.sum(scores["confusion"]) == 2 * CASE_COUNT


@pytest.mark.parametrize(("set_name", "mass_count"), [(SITE, 16), ("noise-0.08", 32)])
def test_findings_report_counts_each_case_once(findings_result, set_name, mass_count):
    page = uqbench.report(findings_result, on=set_name, images=False).read_text()
    assert f"<td>Mass</td><td>{mass_count}</td>" in page
    assert f"mean AUROC is {findings_result.sets[set_name]['metrics']['auroc']['value']:.3f}" in page
