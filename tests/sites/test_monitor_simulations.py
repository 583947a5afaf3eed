"""A quick, seeded subset of benchmarks/monitor.py."""

import dataclasses
import functools
import runpy
from types import SimpleNamespace

import numpy as np
import pytest
from support import ROOT, SHARED_DATA_DIRECTORY, requires_real_data

from uqbench.results.output_values import ReadOptions
from uqbench.sites.drift import detect_drift
from uqbench.sites.loading import load_site, load_source

benchmark = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "monitor.py")))
Population = benchmark.Population


@pytest.mark.parametrize(
    ("reference", "site"),
    [
        (Population(80), Population(100, (1, 39))),
        (Population(60, (1, 39), 0.3), Population(100, (1, 1), 0.3)),
        (Population(150, (4, 4), 0.2), Population(100, (4, 4), 0.95)),
    ],
)
def test_repeated_looks_at_clustered_patients_keep_the_level_where_rows_do_not(reference, site):
    draw_trial = functools.partial(benchmark.draw_simulated, reference, site)
    looks = benchmark.list_looks(100)
    assert len(looks) == 20
    assert benchmark.measure_alarm_rate(draw_trial, looks, 45) <= 0.07
    if site.sizes != (1, 1):
        assert benchmark.measure_alarm_rate(draw_trial, looks, 30, benchmark.run_row_level_ks) > 0.15


def test_a_shift_is_detected_from_30_patients():
    draw_trial = functools.partial(benchmark.draw_simulated, Population(300, (4, 4)), Population(30, (1, 8), shift=1))
    assert benchmark.measure_alarm_rate(draw_trial, [30], 60) >= 0.95


def test_result_depends_on_neither_order_nor_labels():
    rng = np.random.default_rng(0)
    source, site = benchmark.draw_simulated(Population(50), Population(40, (1, 5), shift=1), rng, 3, 8)
    expected = detect_drift(source, site, 0.05)
    order = rng.permutation(len(site.ids))
    actual = detect_drift(source, dataclasses.replace(site.take(order), labels=None), 0.05)
    assert actual["p_value"] == pytest.approx(expected["p_value"])
    assert actual["measures"] == [pytest.approx(measure) for measure in expected["measures"]]


def test_a_drift_of_features_alone_is_attributed_to_them():
    source, site = benchmark.draw_simulated(Population(80), Population(30, (1, 9)), np.random.default_rng(0), 2, 16)
    prediction = site.prediction.replace(features=site.prediction.features + 0.2)
    result = detect_drift(source, dataclasses.replace(site, prediction=prediction), 0.05)
    assert [measure["kind"] for measure in result["measures"] if measure["drift"]] == ["features"]


@requires_real_data
def test_other_scanners_are_detected_from_30_patients():
    directory = SHARED_DATA_DIRECTORY / "mammography-outputs"
    source = load_source(directory / "A.csv", ReadOptions())
    # The power at D is close to 95%, and 60 trials have a standard error of 3%.
    for name, min_rate, trial_count in (("B", 1, 10), ("D", 0.9, 60)):
        site = load_site(source, directory / f"{name}.csv", ReadOptions())
        draw_trial = functools.partial(benchmark.draw_site, source, site)
        assert benchmark.measure_alarm_rate(draw_trial, [30], trial_count) >= min_rate
    assert benchmark.measure_alarm_rate(functools.partial(benchmark.draw_halves, source), [30], 60) <= 0.07
