"""Shareable outputs contain no patient identifier and no local path."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, load_prepared_dataset, make_texture, read_csv, save_image

import uqbench
from uqbench.data import write_table

pytestmark = pytest.mark.slow


class MarkerGenerator:
    """Generates unique strings and numbers, and searches files for them."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.markers = []

    def make_word(self):
        self.markers.append("zq" + "".join(self.rng.choice(list("bcdfghjkmnpqrstvwxz"), 8)))
        return self.markers[-1]

    def make_number(self):
        self.markers.append(str(self.rng.integers(10**8, 10**9)))
        return self.markers[-1]

    def find_markers(self, *directories):
        """Return the markers that occur in the relative path or the content of each file below `directories`."""
        # A number matches only if it is not part of a longer number.
        pattern = "|".join(rf"(?<![\d.]){marker}(?!\d)" if marker.isdigit() else marker for marker in self.markers)
        paths = [path for directory in directories for path in Path(directory).rglob("*")]
        assert len(paths) > 3
        matches_by_path = {}
        for path in paths:
            content = str(path.relative_to(directories[0].parent)).encode()
            if path.is_file():
                content += path.read_bytes()
            if matches := re.findall(pattern.encode(), content, re.IGNORECASE):
                matches_by_path[path] = matches
        return matches_by_path


def write_marked_table(generator):
    """Write a dataset whose names and values are markers. Return its table's path, settings and extra columns.

    Each patient has 1 to 30 images. The extra columns hold a ward, a value that predicts the label, and a number.
    """
    root = Path(generator.make_word()).resolve()
    patient_prefix = generator.make_word()
    role_columns = [generator.make_word() for _ in range(4)]
    extra_columns = [generator.make_word() for _ in range(3)]
    wards = [generator.make_word() for _ in range(3)]
    shortcut_values = [generator.make_word() for _ in range(2)]
    rows = []
    for index in range(60):
        patient = patient_prefix + generator.make_word()
        name = generator.make_word()
        mrn = generator.make_number()
        label = index % 2
        image_count = 30 if index < 3 else int(generator.rng.integers(1, 4))
        for _ in range(image_count):
            path = f"{patient}/{generator.make_word()}.png"
            save_image(root / path, make_texture(len(rows), 32) // (1 + label))
            role_cells = [path, "ab"[label], patient, "test" if index < 30 else "train"]
            extra_cells = [wards[index % 3], shortcut_values[label], generator.make_number()]
            rows.append([*role_cells, *extra_cells, name, mrn, "FM"[index // 2 % 2], 30 + index, name])
    table_path = root / f"{generator.make_word()}.csv"
    write_table(table_path, [*role_columns, *extra_columns, "name", "mrn", "Sex", "Patient Age", "site"], rows)
    roles = ("path", "label", "patient", "split")
    settings = {f"data.{role}_column": column for role, column in zip(roles, role_columns, strict=True)}
    settings |= {"data.patient_pattern": f"({patient_prefix}[a-z]+)/", "data.size": 28}
    return table_path, settings, extra_columns


@pytest.mark.parametrize(
    ("seed", "split_flags"),
    [pytest.param(0, []), (1, ["--folds=2"])],
    ids=["official", "folds"],
)
def test_shareable_outputs_contain_no_markers(seed, split_flags):
    generator = MarkerGenerator(seed)
    table_path, settings, extra_columns = write_marked_table(generator)
    ward_column, shortcut_column, _ = extra_columns
    output_directory = Path(generator.make_word()).resolve()
    command = [sys.executable, "-m", "uqbench"]
    common_flags = ["--out", output_directory, "--wandb", "--plugin", ROOT / "tests" / "toy_plugin.py"]
    run_flags = ["--model=toy", "--data=table", "--data-root", table_path, *split_flags]
    run_flags += [f"--set={key}={value}" for key, value in settings.items()]
    subprocess.run([*command, "run", *run_flags, *common_flags], check=True)
    run = next((output_directory / "runs").glob("table-*"))
    external_run = uqbench.score(run / "predictions.csv", name="tool", out=output_directory).run_dir
    subprocess.run([*command, "leaderboard", *common_flags], check=True)

    assert "most-uncertain" in uqbench.report(run).read_text()
    page = uqbench.report(run, images=False)
    external_page = uqbench.report(external_run)
    assert not generator.find_markers(
        output_directory / "leaderboards", output_directory / "wandb", page.parent, external_page.parent
    )
    assert not {path.stem for path in page.parent.iterdir()} & {"most-uncertain", "confidently-wrong", "feature-space"}
    assert all(fragment in page.read_text() for fragment in ("Sex: F (", "Patient Age: over ", "Shortcut: a column"))
    private_columns = {f"meta_{column}" for column in (*extra_columns, "name", "mrn")}
    assert not private_columns & set(read_csv(run / "predictions.csv")[0])

    assert f"{ward_column}: zq" in uqbench.report(run, images=False, by=[ward_column.upper()]).read_text()
    with pytest.raises(uqbench.UqbenchError, match="No value of name has"):
        uqbench.report(run, images=False, by=["name"])
    issues = uqbench.audit("table", data_root=table_path, settings=settings)["findings"]
    assert any(shortcut_column in issue["message"] for issue in issues)


def test_git_ignores_runs_despite_existing_gitignore(toy):
    Path("runs").mkdir()
    Path("runs/.gitignore").write_text("*.ckpt\n")
    for index in range(40):
        save_image(f"{'ab'[index % 2]}/{index}.png", make_texture(index))
    settings = {"data.size": 28}
    uqbench.report(toy(data="folder", data_root=".", folds=2, settings=settings).run_dir)
    uqbench.audit("folder", data_root=".", settings=settings)
    subprocess.run(["git", "init", "-q"], check=True)
    untracked_files = subprocess.check_output(["git", "ls-files", "--others", "--exclude-standard", "runs"], text=True)
    assert untracked_files.split() == ["runs/.gitignore", "runs/.uqbench"]
    assert Path("runs/.gitignore").read_text() == "*.ckpt\n"
    assert load_prepared_dataset("folder", ".", settings).traits.classes == ["a", "b"]


def write_image_directories(directories):
    """Write one image to each of `directories`, below `images`."""
    for index, directory in enumerate(directories):
        save_image(f"images/{directory}/{index}.png", make_texture(index, 28))


def test_patient_directories_do_not_become_classes():
    write_image_directories(f"{8863 + index}/{label}" for index in range(12) for label in ("0", "1"))
    summary = load_prepared_dataset("folder", "images").summarise()
    assert list(summary["classes"]) == ["0", "1"]
    assert summary["n_groups"] == 12


@pytest.mark.parametrize(
    "directories",
    [
        [f"{name}/{label}" for name in ("Abel", "Baker", "Cole") for label in ("benign", "malignant")],
        [f"P{index}/{label}" for index in range(2) for label in ("benign", "malignant")],
        [f"LIDC-{index:04}" for index in range(20)],
    ],
)
def test_ambiguous_directories_require_explicit_layout(directories):
    write_image_directories(directories)
    with pytest.raises(uqbench.UqbenchError, match=r"may be patients or classes.*data\.layout=class"):
        load_prepared_dataset("folder", "images")
    dataset = load_prepared_dataset("folder", "images", {"data.layout": "class", "data.patient_column": "none"})
    assert list(dataset.traits.classes) == sorted({directory.split("/")[0] for directory in directories})
    if "/" in directories[0]:
        dataset = load_prepared_dataset("folder", "images", {"data.layout": "patient/class"})
        assert dataset.traits.classes == ["benign", "malignant"]


def test_rejects_nested_copy_of_patient_directories():
    write_image_directories(
        f"{prefix}{8863 + index}/{label}" for prefix in ("", "copy/") for index in range(12) for label in "01"
    )
    for layout, message in (("auto", "may be patients or classes"), ("patient/class", "Keep one copy")):
        with pytest.raises(uqbench.UqbenchError, match=message):
            load_prepared_dataset("folder", "images", {"data.layout": layout})
