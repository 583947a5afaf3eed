"""Measures `adapt` at held-out sites, over random draws of the labelled patients.

    python benchmarks/adaptation.py RUN... [--sites breast-usg:20,50 bus-uclm:10,20] [--draws 50]

Each RUN has the sites as external sets. A draw is fitted as `adapt --labels` fits it, and scored on the site's other
patients. The site `test`, the run's own test cases, shows the cost where nothing has shifted.
"""

import argparse
import logging
from collections.abc import Iterator

import numpy as np

from uqbench.results.output_values import ReadOptions
from uqbench.results.pooling import FoldResults
from uqbench.scoring import scorecard
from uqbench.scoring.rows import Rows
from uqbench.sites import validation
from uqbench.sites.fitting import SiteFitter
from uqbench.sites.loading import load_site, load_source
from uqbench.sites.methods import resolve_methods

METRICS = ("accuracy", "ece", "nll")


def iter_draws(
    runs: list[str], site_name: str, uq: str, patient_count: int, draw_count: int, **settings: object
) -> Iterator[Rows]:
    """Yield the adapted predictions of the other patients, for each draw in each of `runs`."""
    for seed, run in enumerate(runs):
        source = load_source(run, ReadOptions())
        site = load_site(source, site_name, ReadOptions())
        methods = resolve_methods(uq, {f"uq.{name}": value for name, value in settings.items()}, source, site)
        fitter = SiteFitter(source, site, methods, seed, "cpu")
        for draw_index in range(draw_count):
            fit_indices, test_indices = validation.draw_patients(fitter, patient_count, draw_index)
            fold = validation.make_fold(fitter, fitter.fit(fit_indices), test_indices)
            rows = FoldResults([fold]).pool_predictions("test").rows
            assert isinstance(rows, Rows)
            yield rows


def compute_mean_metrics(draws: Iterator[Rows], names: tuple[str, ...]) -> list[float]:
    estimates = [scorecard.estimate_metrics(rows, names, 0)[0] for rows in draws]
    return [float(np.mean([draw[name].value for draw in estimates])) for name in names]


def compute_retained_error(rows: Rows) -> float:
    """Return the error rate among the cases that are not referred, with patients weighted equally; or NaN."""
    weights = ~np.asarray(rows.referred) / np.bincount(rows.groups)[rows.groups]
    return float(np.average(~rows.right, weights=weights)) if weights.any() else np.nan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+")
    parser.add_argument("--sites", nargs="+", default=["breast-usg:20,50,100", "bus-uclm:10,20", "test:10,20,50"])
    parser.add_argument("--methods", nargs="+", default=["none", "auto"])
    parser.add_argument("--draws", type=int, default=30, help="the number of draws in each run")
    parser.add_argument("--error", type=float, default=0.25, help="the bound of risk-control")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    for text in arguments.sites:
        site_name, _, counts = text.partition(":")
        for patient_count in map(int, counts.split(",")):
            print(f"{site_name}, {patient_count} labelled patients")
            draw_arguments = (patient_count, arguments.draws)
            for uq in arguments.methods:
                values = compute_mean_metrics(iter_draws(arguments.runs, site_name, uq, *draw_arguments), METRICS)
                print(f"  {uq}:", *(f"{name} {value:.3f}" for name, value in zip(METRICS, values, strict=True)))
            draws = iter_draws(arguments.runs, site_name, "conformal", *draw_arguments)
            coverage, set_size = compute_mean_metrics(draws, ("coverage", "set_size"))
            print(f"  conformal: coverage {coverage:.3f}, set size {set_size:.2f}")
            draws = iter_draws(arguments.runs, site_name, "risk-control", *draw_arguments, error=arguments.error)
            errors = np.array(list(map(compute_retained_error, draws)))
            print(
                f"  risk-control: keeps cases in {np.isfinite(errors).mean():.0%} of draws, and their error is above "
                f"{arguments.error:g} in {(errors > arguments.error).mean():.0%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
