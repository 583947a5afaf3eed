import subprocess
import sys

import pytest

import uqbench
from uqbench.config.run_config import make_run_config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "barsnet"], "Did you mean 'baresnet'?"),
        (["--uq", "se-attention+dropwek"], "Did you mean 'dropweak'?"),
        (["--data", "LIDC"], "Did you mean 'lidc'"),
        (["--set", "model.dept=50"], "Did you mean 'model.depth'"),
        (["--set", "passes=50"], "Did you mean 'dropweak.passes'?"),
        (["--set", "model.depth=19"], "model.depth must be one of 18, 34, 50, 101, not '19'."),
        (["--set", "uq.rate=0.7"], "dropweak.rate must be at least 0 and below 0.5"),
        (["--set", "train.lr=nan"], "a finite number"),
        (["--set", "model.weights=absent.pth"], "an existing file"),
        (["--set", "model.depth"], "section.option=value"),
        (["--epochs", "0"], "train.epochs must be at least 1"),
        (["--epoch", "3"], "--epochs"),
        (["--recipe", "papr"], "Did you mean 'paper'?"),
        (["--uq", "tta+tta"], "given twice"),
        (["--data-root", "."], "takes no --data-root"),
    ],
)
def test_rejects_invalid_arguments_before_writing_files(cli, tmp_path, arguments, message):
    assert message in cli.error("run", *arguments)
    assert not list(tmp_path.iterdir())


def test_settings_override_recipe():
    plan = make_run_config("baresnet", "dropweak", "lidc", {"train.batch-size": "8", "uq.passes": "50"}, recipe="paper")
    assert (plan.train.epochs, plan.split.folds) == (750, 9)
    assert (plan.train.batch_size, plan.methods[0].options.passes) == (8, 50)


def test_every_bundled_recipe_is_valid():
    for model in uqbench.catalogue("models")["models"]:
        for recipe, settings in model["recipes"].items():
            if recipe == "check":
                continue
            if recipe.startswith("on "):
                plan = make_run_config(model["name"], "softmax", recipe.removeprefix("on "))
            else:
                plan = make_run_config(model["name"], "softmax", "phantom", recipe=recipe)
            assert settings.items() <= (plan.get_legacy_settings() | plan.get_public_settings()).items()


def test_list_prints_datasets_models_and_methods(cli):
    stdout = cli("list").stdout
    assert all(name in stdout for name in ("baresnet", "dropweak", "lidc", "phantom"))


def test_list_prints_options(cli):
    assert "model.depth" in cli("list", "models", "baresnet").stdout
    assert "train.patience" in cli("list", "settings").stdout


def test_list_matches_wildcards(cli):
    assert [method["name"] for method in cli.json("list", "methods", "mc*")["methods"]] == ["mc-dropout"]


def test_list_suggests_kind_for_misspelt_name(cli):
    assert "Did you mean 'methods'" in cli.error("list", "method")


@pytest.mark.parametrize("arguments", [["list"], ["list", "metrics"], ["run", "--help"], ["cache", "info"]])
def test_listing_and_help_avoid_slow_imports(arguments):
    script = f"import sys; from uqbench.cli import main; main({arguments}, standalone_mode=False); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"torch", "numpy", "wandb", "pydicom"} & set(modules)
