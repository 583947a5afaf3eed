"""Run the code in the tutorial, the examples and the starter plugin, and check the reference pages."""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.spatial import distance
from support import ROOT, build_engine_and_fold, make_texture, save_image

import uqbench

pytestmark = pytest.mark.slow

DOCS_DIRECTORY = ROOT / "docs"


def read_python_block(page_name):
    """Return the first Python code block of a page in docs/."""
    return re.search(r"```python\n(.*?)```", (DOCS_DIRECTORY / page_name).read_text(), re.DOTALL)[1]


def list_anchors(page):
    headings = re.findall(r"^#+ (.+)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_tutorial_runs(cli):
    Path("halves.py").write_text(read_python_block("tutorial.md"))
    commands = re.findall(r"```sh\n(.*?)\n```", (DOCS_DIRECTORY / "tutorial.md").read_text())
    results = [cli(*shlex.split(command)[1:]) for command in commands]
    assert [result.exit_code for result in results] == [0, 0]
    assert "ecg-cnn halves" in results[1].stdout


def test_reference_pages_are_up_to_date():
    for page, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["render_pages"]().items():
        assert page.read_text() == text, "Run python docs/generate.py"


def test_relative_links_resolve():
    for page in [*ROOT.glob("*.md"), ROOT / "leaderboards/README.md", *ROOT.glob("docs/**/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            if anchor:
                assert anchor in list_anchors(target), (page, anchor)


def test_example_model_conforms(cli):
    Path("one.py").write_text(read_python_block("plugins.md"))
    assert cli("plugin", "check", "one-layer", "--plugin", "one.py").exit_code == 0


def test_notebook_example_runs():
    namespace = {}
    exec(read_python_block("notebooks.md"), namespace)
    assert namespace["result"].record["n_groups"] == 100
    assert namespace["result"].metrics["auroc"]["value"] > 0.9


@torch.no_grad()
def test_mahalanobis_example_matches_scipy():
    uqbench.add_plugin(ROOT / "examples" / "mahalanobis.py")
    assert [check["status"] for check in uqbench.check_plugin("mahalanobis")] == ["passed"]
    engine, fold = build_engine_and_fold("mahalanobis")
    features = fold.features(fold.train.images).double().numpy()
    labels = fold.train.labels.numpy()
    centres = np.array([features[labels == label].mean(0) for label in (0, 1)])
    covariance = np.cov((features - centres[labels]).T)
    precision = np.linalg.inv(0.9 * covariance + 0.1 * np.eye(16) * covariance.trace() / 16)
    expected = distance.cdist(fold.features(fold.stop.images), centres, "mahalanobis", VI=precision).min(1)
    assert engine.composition.fit_sampler(fold)(fold.stop.images).scores["distance"] == pytest.approx(expected)


def write_tissue_array(slide_index):
    """Write a slide of 8 x 12 cores, of which the odd columns are dark, and a table that labels 11 of its columns."""
    cores = [
        [make_texture(100 * slide_index + 12 * row + column, 32) // (1 + column % 2) for column in range(12)]
        for row in range(8)
    ]
    save_image(f"slides/s{slide_index}.png", np.block(cores))
    lines = [
        f"{row + 1},{column + 1},p{slide_index}-{row}-{column // 3},{('pale', 'dark')[column % 2]}"
        for row in range(8)
        for column in range(11)
    ]
    Path(f"slides/s{slide_index}.csv").write_text("\n".join(["row,column,patient,label", *lines]))


def test_tissue_array_example_trains(toy):
    for slide_index in range(2):
        write_tissue_array(slide_index)
    uqbench.add_plugin(ROOT / "examples" / "tissue_array.py")
    assert uqbench.check_plugin("tissue-array", data_root="slides")[0]["status"] == "passed"
    result = toy(data="tissue-array", data_root="slides", folds=2, settings={"data.size": 32}, epochs=8)
    assert result.record["n_cases"] == 176
    assert result.metrics["auroc"]["value"] > 0.85


def test_starter_plugin_passes_tests_and_lint(cli):
    assert "pip install -e" in cli("plugin", "new", "my-idea").stdout
    directory = Path("uqbench-my-idea").resolve()
    entry_points = tomllib.loads((directory / "pyproject.toml").read_text())["project"]["entry-points"]["uqbench"]
    dist_info_directory = directory / "uqbench_my_idea-0.1.0.dist-info"
    dist_info_directory.mkdir()
    (dist_info_directory / "METADATA").write_text("Metadata-Version: 2.1\nName: uqbench-my-idea\nVersion: 0.1.0\n")
    entry_point_lines = [f"{name} = {module}\n" for name, module in entry_points.items()]
    (dist_info_directory / "entry_points.txt").write_text("".join(["[uqbench]\n", *entry_point_lines]))
    assert "3 passed" in subprocess.check_output([sys.executable, "-m", "pytest", "-q"], cwd=directory, text=True)
    lint_command = [sys.executable, "-m", "ruff", "check", "--isolated", "--select", "E9,F", "."]
    subprocess.run(lint_command, cwd=directory, check=True)


def test_new_plugin_rejects_existing_directory(cli):
    uqbench.new_plugin("my-idea")
    assert "exists already" in cli.error("plugin", "new", "my-idea")


def test_new_plugin_rejects_registered_name(cli):
    assert "is taken" in cli.error("plugin", "new", "lidc")


def test_new_plugin_writes_only_requested_component():
    directory = uqbench.new_plugin("small", only="method")
    assert {path.name for path in directory.glob("uqbench_*/*")} == {"__init__.py", "method.py"}


@pytest.mark.parametrize(
    ("page_name", "column_name", "column_values"),
    [
        pytest.param("walkthrough-data.md", "site", ["north"] * 70 + ["south"] * 20, id="data"),
        pytest.param("walkthrough-checkpoint.md", "split", ["val"] * 44 + ["test"] * 46, id="checkpoint"),
    ],
)
def test_walkthrough_runs(cli, page_name, column_name, column_values):
    import torchvision

    lines = [f"path,label,patient,{column_name}"]
    for index, column_value in enumerate(column_values):
        save_image(f"scans/images/{index:04}.png", make_texture(index) // (1 + index % 2))
        label = ("benign", "malignant")[index % 2]
        lines.append(f"images/{index:04}.png,{label},P{index // 2},{column_value}")
    Path("scans/cases.csv").write_text("\n".join(lines))
    torch.save(torchvision.models.resnet18(num_classes=2).state_dict(), "best.pt")

    for language, code in re.findall(r"```(sh|python)\n(.*?)```", (DOCS_DIRECTORY / page_name).read_text(), re.DOTALL):
        if language == "python":
            namespace = {}
            exec(code, namespace)
        else:
            for command in code.splitlines():
                result = cli(*shlex.split(command)[1:])
                assert result.exit_code == 0, result.output
    assert "Grad-CAM" in namespace["page"].read_text()
    assert len(uqbench.leaderboard()[0]["rows"]) == 5


def test_architecture_names_existing_paths():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`([a-z_/]+(?:/|\.py))`", text)
    assert len(paths) > 30
    assert [path for path in paths if not ((ROOT / path).exists() or (ROOT / "uqbench" / path).exists())] == []


def test_api_reference_describes_every_parameter():
    reference = runpy.run_path(str(ROOT / "docs/generate.py"))
    assert reference["list_undescribed_parameters"]() == []
