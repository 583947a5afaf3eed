import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from in_browser import open_page, requires_chromium
from sklearn.calibration import calibration_curve

import uqbench
from uqbench.reporting import comparison_plots
from uqbench.scoring.rows import Rows

pytestmark = pytest.mark.slow

PHONE_WIDTH = 390
FIRST_METRIC_COLUMN = 4


@pytest.fixture
def runs(toy):
    """Return two seeds of two methods with shifts, and one run that hardly trains."""
    arguments = {"shift": True, "settings": {"sets.shifts": "noise", "train.lr": 0.02}}
    trained_runs = [toy(uq, seed=seed, **arguments) for uq in ("softmax", "temperature") for seed in range(2)]
    return [*trained_runs, toy(settings={"train.lr": 1e-9})]


def read_latex(page_path):
    return page_path.with_name("table.tex").read_text()


def list_entry_lines(latex):
    return [line for line in latex.splitlines() if line.startswith("toy")]


@requires_chromium
def test_compares_a_board_or_its_runs(runs, cli):
    output = cli("report", runs[0].leaderboard, "--columns", "accuracy,nll").stdout
    page_path = Path(output.replace("\n", ""))
    latex = read_latex(page_path)
    assert latex == read_latex(uqbench.report(runs, columns=["accuracy", "nll"]))
    assert "protocol 3" in latex
    assert "ECE &" not in latex

    for column, metric in enumerate(("accuracy", "nll"), FIRST_METRIC_COLUMN):
        rows = uqbench.leaderboard(metric=metric)[0]["rows"]
        cells = [line.split(" & ")[column] for line in list_entry_lines(latex)]
        bold_values = sorted(match[1] for cell in cells if (match := re.match(r"\\textbf\{(.+?)\}", cell)))
        assert bold_values == sorted(f"{row['metrics'][metric]['value']:.3f}" for row in rows if row["tied"])

    with open_page(page_path, PHONE_WIDTH) as page:
        loaded_ids = page.eval_on_selector_all("figure", "all => all.map(f => f.firstChild.naturalWidth && f.id)")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE_WIDTH
    assert loaded_ids == ["reliability", "risk-coverage", "shift-accuracy", "shift-ece"]
    pdf = page_path.with_name("reliability.pdf").read_bytes()
    assert b"/MediaBox [ 0 0 244.8 " in pdf
    assert b"/Type3" not in pdf

    shutil.rmtree("runs")
    assert "need run directories" in uqbench.report(runs[0].leaderboard).read_text()


def test_significantly_worse_entry_is_not_bold(toy):
    results = [toy(folds=2, settings=settings) for settings in ({}, {"train.lr": 1e-9})]
    page_path = uqbench.report(results, columns="nll")
    lines = list_entry_lines(read_latex(page_path))
    assert [("1e-09" in line, "textbf" in line) for line in lines] == [(False, True), (True, False)]
    assert "Significantly worse than the best: 1 of the other 1." in page_path.read_text()


def test_rejects_other_splits_and_unknown_columns(toy, cli):
    run_directory = toy().run_dir
    assert "another split" in cli.error("report", run_directory, toy(folds=2).run_dir)
    assert "auroc" in cli.error("report", run_directory, toy("temperature").run_dir, "--columns", "aurok")


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
def test_latex_table_compiles(toy):
    board_directory = toy(settings={"train.batch_size": 16}).leaderboard
    latex = read_latex(uqbench.report(board_directory, columns="kappa,calibration_intercept"))
    Path("document.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs,graphicx}}\begin{{document}}{latex}\end{{document}}"
    )
    assert subprocess.run(["pdflatex", "-halt-on-error", "document.tex"], capture_output=True).returncode == 0


def test_reliability_curve_matches_scikit_learn():
    rng = np.random.default_rng(0)
    probabilities = rng.dirichlet([1, 1], 500)
    labels = rng.integers(2, size=500)
    confidence = probabilities.max(1)
    rows = Rows(probabilities=probabilities, labels=labels, uncertainty=-confidence, groups=np.arange(500))
    expected = calibration_curve(probabilities.argmax(1) == labels, confidence, n_bins=10, strategy="quantile")
    np.testing.assert_allclose(comparison_plots.compute_reliability_curve(rows), expected[::-1])
