import gc
import hashlib
import json
import os

import numpy as np
import pytest
import torch
import toy_plugin
from click.testing import CliRunner

import uqbench
from uqbench.api import predict
from uqbench.cli import main
from uqbench.config import registry
from uqbench.data.audit import similarity
from uqbench.io import http
from uqbench.reporting.plotting import CaptionedFigure
from uqbench.scoring import bootstrap

MAX_REPLICATE_COUNT = 500
"""It exceeds `bootstrap.QUICK_REPLICATE_COUNT`, so records store as many replicates as they do outside tests."""


def pytest_addoption(parser):
    parser.addoption("--all-pairs", action="store_true", help="Check every model with every method.")
    parser.addoption("--interruption-step", type=int, default=7, help="Interrupt every Nth file-system call.")
    parser.addoption("--device", default="cpu", help="The device on which the toy runs train.")


def pytest_configure(config):
    config.addinivalue_line("markers", "all_resamples: do not limit the number of bootstrap resamples")


def pytest_collection_modifyitems(items):
    """Run the interruption tests last, because their audit hook stays installed."""
    items.sort(key=lambda item: item.path.name == "test_interruptions.py")


def pytest_collection_finish():
    """Imports leave millions of lasting objects, which the collector would scan again and again."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_unconfigure():
    """Let the last garbage collection free Triton's bindings, which it would otherwise report as leaks."""
    gc.unfreeze()


@pytest.fixture(autouse=True, scope="session")
def _registry():
    registry.get_registry().load_plugin(registry.Plugin("toy", "toy", "0"), lambda: toy_plugin)


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    monkeypatch.setenv("UQBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "200")
    monkeypatch.setenv("NETRC", str(tmp_path / "no-netrc"))
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(http, "INITIAL_BACKOFF_SECONDS", 0.001)
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


@pytest.fixture
def toy(request):
    """A quick run of the toy model on toy data."""

    def run(uq="softmax", model="toy", data="blobs", settings=None, **arguments):
        return uqbench.run(
            model, uq, data, settings=settings, **{"folds": 1, "device": request.config.getoption("device")} | arguments
        )

    return run


class Cli:
    def __call__(self, *arguments):
        return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)

    def json(self, *arguments):
        result = self(*arguments, "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    def error(self, *arguments):
        result = self(*arguments)
        assert result.exit_code != 0, result.output
        return result.stderr


@pytest.fixture
def cli():
    return Cli()


@pytest.fixture(autouse=True)
def _no_plugin_is_left_behind():
    before = list(registry.get_registry().plugins)
    yield
    for plugin in registry.get_registry().plugins:
        if not any(plugin is earlier for earlier in before):
            registry.get_registry().remove_plugin(plugin)


@pytest.fixture(autouse=True)
def _predict_in_run_precision(monkeypatch):
    """Let tests compare `predict` with predictions.csv also on a CPU with bf16. On any other, this does nothing."""
    if torch.cpu._is_avx512_bf16_supported():
        predict_with_folds = predict._predict_with_folds
        monkeypatch.setattr(predict, "_predict_with_folds", lambda *inputs: predict_with_folds(*inputs[:-1], "auto"))


def limit_replicate_count(monkeypatch, max_count):
    """Make the bootstrap draw at most `max_count` resamples."""
    estimate_statistics = bootstrap.estimate_statistics

    def estimate_with_limit(rows, statistics, replicate_count=bootstrap.REPLICATE_COUNT, **options):
        return estimate_statistics(rows, statistics, min(replicate_count, max_count), **options)

    monkeypatch.setattr(bootstrap, "estimate_statistics", estimate_with_limit)


@pytest.fixture(autouse=True)
def _limit_resamples(request, monkeypatch):
    """Limit the bootstrap to `MAX_REPLICATE_COUNT`, except in tests/scoring and in tests marked `all_resamples`."""
    if request.path.parent.name != "scoring" and not request.node.get_closest_marker("all_resamples"):
        limit_replicate_count(monkeypatch, MAX_REPLICATE_COUNT)


@pytest.fixture
def few_resamples(monkeypatch):
    """Make scoring quick, for tests of many runs that read no interval."""
    limit_replicate_count(monkeypatch, 2)


@pytest.fixture(autouse=True)
def _skip_figure_layout(request, monkeypatch):
    """Outside tests/reporting, save figures without solving their layout, which takes longer than rendering them."""
    if request.path.parent.name == "reporting":
        return
    save = CaptionedFigure.save

    def save_without_layout(self, *arguments, **options):
        self.figure.set_layout_engine(None)
        return save(self, *arguments, **options)

    monkeypatch.setattr(CaptionedFigure, "save", save_without_layout)


@pytest.fixture(autouse=True, scope="session")
def _memoise_similarity_search():
    """Run the search for near duplicates once for equal arguments, since every test starts with an empty cache."""
    find_similar_pairs = similarity.find_similar_pairs
    results = {}

    def find_memoised_pairs(images, window, rows, *, thorough=False):
        digest = hashlib.sha256(np.ascontiguousarray(images)).digest()
        key = (digest, images.shape, images.dtype, tuple(window), rows.tobytes(), thorough)
        if key not in results:
            results[key] = find_similar_pairs(images, window, rows, thorough=thorough)
        return tuple(array.copy() for array in results[key])

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(similarity, "find_similar_pairs", find_memoised_pairs)
        yield


@pytest.fixture(autouse=True, scope="session")
def _initialise_autograd():
    """Run the first backward pass now, so that forked workers can train whichever tests ran before.

    If a library has registered a fake device by then, torch starts device threads, and forbids autograd after a fork.
    """
    torch.ones((), requires_grad=True).backward()
