from dataclasses import dataclass, field
from pathlib import Path

import pytest

import uqbench
from uqbench.config import options, registry
from uqbench.config.run_config import get_changed_settings, make_run_config
from uqbench.nn import Method
from uqbench.training.trainer import count_epochs


def make_test_plan(settings, data="lidc"):
    return make_run_config("baresnet", "softmax", data, settings)


def test_user_steps_override_recipe_epochs_and_bounds():
    plan = make_test_plan({"train.steps": 5000})
    assert count_epochs(plan.train, 1280) == 250
    assert get_changed_settings(plan) == {"train.steps": 5000}


def test_default_steps_are_bounded():
    assert count_epochs(make_test_plan({}, "phantom").train, 64) == 60


def test_user_epochs_override_user_steps():
    plan = make_test_plan({"train.steps": 5000, "train.epochs": 3})
    assert count_epochs(plan.train, 1280) == 3
    assert get_changed_settings(plan) == {"train.epochs": 3}


def test_setting_overrides_conflicting_default():
    assert make_test_plan({"data.crop": 32}).data.options.field_mm is None


def test_rejects_averaging_with_early_stopping():
    with pytest.raises(uqbench.UqbenchError, match="both choose the final weights"):
        make_test_plan({"train.average": 0.5, "train.patience": 3})


@dataclass(frozen=True)
class SequenceOptions:
    widths: tuple[int, ...] = uqbench.option((8, 4), "", least=1)
    span: tuple[float, float] | None = None
    names: list[str] = field(default_factory=list)


def register_method(options_class):
    """Register the method "custom" with `options_class`, and return its plugin."""
    plugin = registry.Plugin("custom", "custom", "0")
    registry.get_registry().plugins.append(plugin)
    registry.get_registry().register_spec("methods", uqbench.MethodSpec("custom", "", Method, options_class), plugin)
    return plugin


def test_parses_sequence_options():
    actual = options.parse_options(SequenceOptions, "x", {"widths": "3, 5", "span": [1, 2], "names": "a"})
    assert actual == SequenceOptions((3, 5), (1.0, 2.0), ["a"])


@pytest.mark.parametrize(
    ("raw_values", "message"),
    [({"widths": "0,1"}, "at least 1"), ({"span": "1"}, "2 comma-separated values"), ({"widths": "a"}, "an integer")],
)
def test_rejects_invalid_sequence_options(raw_values, message):
    with pytest.raises(uqbench.UqbenchError, match=message):
        options.parse_options(SequenceOptions, "x", raw_values)


def test_lists_defaults_of_sequence_options(cli):
    register_method(SequenceOptions)
    descriptions = cli.json("list", "methods", "custom")["methods"][0]["options"]
    assert [description["default"] for description in descriptions] == [[8, 4], None, []]


@pytest.mark.parametrize(("widths", "run_count"), [("3,5", 1), ([[3, 5], [2]], 2)])
def test_sweeps_over_sequence_option(widths, run_count):
    register_method(SequenceOptions)
    runs = uqbench.sweep(model="toy", uq="custom", data="blobs", settings={"uq.widths": widths}, dry_run=True)["cells"]
    assert len(runs) == run_count
    assert runs[0]["settings"] == {"custom.widths": [3, 5]}


@dataclass
class RequiredOptions:
    depth: int


@dataclass
class ComplexOptions:
    depth: complex = 1j


def test_option_without_default_is_required():
    assert options.describe_options(RequiredOptions)[0]["default"] is None
    with pytest.raises(uqbench.UqbenchError, match=r"x\.depth has no default"):
        options.parse_options(RequiredOptions, "x", {})


@pytest.mark.parametrize(
    ("options_class", "message"), [(dict, "@dataclass"), (SequenceOptions(), "@dataclass"), (ComplexOptions, "'depth'")]
)
def test_invalid_options_class_fails_only_its_plugin(cli, options_class, message):
    assert message in register_method(options_class).errors[0]
    assert "softmax" in cli("list").stdout


@pytest.mark.parametrize(
    "line", ["model = [18]", "uq = [['a']]", "data_root = {lidc = 1}", "grid = [1]", "seeds = true"]
)
def test_rejects_wrong_type_in_sweep_file(cli, line):
    Path("s.toml").write_text(line)
    assert f"s.toml: {line.split()[0]} cannot be" in cli.error("sweep", "s.toml")


def test_rejects_an_overflowing_integer():
    with pytest.raises(uqbench.UqbenchError, match=r"train\.epochs"):
        make_run_config("toy", "softmax", "blobs", {"train.epochs": "9" * 400})
