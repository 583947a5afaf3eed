"""The published leaderboards and findings follow from the sweep files and the records."""

import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace
from support import ROOT

from uqbench.leaderboards import boards, ranking
from uqbench.pipeline import recording
from uqbench.results import record, statements
from uqbench.scoring import scorecard
from uqbench.scoring.bootstrap import Estimate
from uqbench.sweeps import grid

PUBLISHED = ROOT / "leaderboards"
FINDINGS = runpy.run_path(str(PUBLISHED / "findings.py"))
REBUILD_HINT = "Run python leaderboards/findings.py"


def make_run_config(plan):
    """Return the plan's configuration without the options that are newer than the published records."""
    config = recording.make_config_fields(plan)
    newer_options = plan.get_legacy_settings().keys() - config["changed"].keys()
    newer_options &= {"conformal.by_class", "risk-control.simultaneous", "split.copies"}
    settings = {key: value for key, value in config["settings"].items() if key not in newer_options}
    return SimpleNamespace(**config | {"settings": settings})


def test_records_match_the_sweep_files():
    grids = [sweep_grid for path in PUBLISHED.glob("sweeps/*.toml") for sweep_grid in grid.read_sweep_file(path)]
    configs = [(request.data, make_run_config(request.build_plan())) for request in grid.build_requests(grids)]
    records = map(record.read_record, PUBLISHED.glob("*/records/*.json"))
    expected = [(data, ranking.make_recipe_key(config), config.seed) for data, config in configs]
    actual = [(stored.data.name, ranking.make_recipe_key(stored), stored.seed) for stored in records]
    assert sorted(actual) == sorted(expected)


def round_floats(text):
    """Round the full-precision numbers in `text`, whose last digits may depend on the platform."""
    return re.sub(r"\d+\.\d{11,}", lambda match: f"{float(match[0]):.10g}", text)


def read_generated_pages(directory):
    """Return the text of each page that a rebuild writes in `directory`, by relative path."""
    patterns = ("index.html", "*/**/README.md", "*/**/leaderboard.*")
    paths = [path for pattern in patterns for path in directory.glob(pattern)]
    return {path.relative_to(directory).as_posix(): round_floats(path.read_text(encoding="utf-8")) for path in paths}


def test_published_pages_are_up_to_date():
    for records_directory in PUBLISHED.glob("*/records"):
        shutil.copytree(records_directory, records_directory.relative_to(ROOT))
    text = FINDINGS["render_page"](Path.cwd())
    assert text == (PUBLISHED / "README.md").read_text(encoding="utf-8"), REBUILD_HINT
    expected = read_generated_pages(Path("leaderboards"))
    actual = read_generated_pages(PUBLISHED)
    assert actual.keys() == expected.keys(), REBUILD_HINT
    assert [name for name in expected if actual[name] != expected[name]] == [], REBUILD_HINT
    assert all((PUBLISHED / target).exists() for target in re.findall(r"\]\(([^)#]+)", text))


@pytest.mark.parametrize("uq", ["conformal", "risk-control"])
def test_shift_board_reports_broken_guarantees(uq):
    """These records have no outcome for their summary of shifts, so it is derived from the single shifts."""
    records = [record.read_record(path) for path in PUBLISHED.glob(f"lidc-dec82d84/records/baresnet-{uq}-*.json")]
    (board,) = boards.build_set_leaderboards("lidc", records, "augrc", "shift")
    (sentence,) = statements.describe_board_violations(board)
    assert re.search(r"Under shift: broken for .*resolution-0\.125", sentence)


def test_difference_interval_combines_cases_and_seeds():
    base_record = record.read_record(next(PUBLISHED.glob("*/records/*.json")))
    shared_noise, entry_noise = np.random.default_rng(0).normal(0, [[0.1], [0.01]], (2, 20_000))

    def make_entry(values, deviations):
        replicates = {"nll": scorecard.encode_deviations(Estimate(0.0, deviations))}
        seeds = [{"seed": seed, "metrics": {"nll": {"value": value}}} for seed, value in enumerate(values)]
        return FINDINGS["Entry"]([replace(base_record, **seed, replicates=replicates, n_groups=1000) for seed in seeds])

    baseline = make_entry([0.5, 0.6, 0.7], shared_noise)
    text = make_entry([0.54, 0.65, 0.76], shared_noise + entry_noise).minus(baseline, "nll")
    # Behrens and Fisher's interval: a normal error from the cases, plus a t error with 2 degrees of freedom.
    rng = np.random.default_rng(1)
    errors = rng.normal(0, 0.01, 10**6) + rng.standard_t(2, 10**6) * 0.01 / 3**0.5
    half_width = np.quantile(errors, 0.975)
    assert text.startswith("**+0.050**")
    assert list(map(float, re.findall(r"[+-][\d.]+", text)[1:])) == pytest.approx(
        [0.05 - half_width, 0.05 + half_width], abs=1e-3
    )


def test_tied_rows_overlap_the_best_interval():
    """The test for ties has enough power on the published leaderboards."""
    shutil.copytree(PUBLISHED, "leaderboards")
    all_boards = boards.rebuild_leaderboards(Path.cwd(), with_sets=True)[0]
    for board in all_boards:
        for metric in board["rows"][0]["ranks"]:
            tied_rows = [row for row in board["rows"] if row["ranks"].get(metric, {}).get("tied")]
            best_estimates = [row["metrics"][metric] for row in tied_rows if row["ranks"][metric]["rank"] == 1]
            for estimate in (row["metrics"][metric] for row in tied_rows):
                assert estimate["low"] <= best_estimates[0]["high"], (board["name"], board["set"], metric)
                assert estimate["high"] >= best_estimates[0]["low"], (board["name"], board["set"], metric)
    (ood_board,) = [
        board for board in all_boards if (board["data"]["name"], board["set"]) == ("breast-us", "pneumoniamnist")
    ]
    ties = sorted((row["uq"], row["tied"]) for row in ood_board["rows"] if row["uq"] in ("mahalanobis", "mc-dropout"))
    assert ties == [("mahalanobis", True), ("mc-dropout", False), ("mc-dropout", False)]
