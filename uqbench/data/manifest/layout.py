"""Reads classes, splits, sites and patients from the directories of a manifest's cases."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path

from uqbench.data.contract import Side, side_named
from uqbench.data.labels import score_class_polarity, unify_labels
from uqbench.data.manifest.model import Manifest
from uqbench.data.patients import is_like_an_id
from uqbench.io.archives import File
from uqbench.util.errors import UqbenchError

MIN_PATIENT_DIRECTORIES = 10


def apply_layout(manifest: Manifest, layout: str, root: Path) -> None:
    """Set the label, split and inner directories of each case of `manifest`. `layout` is `data.layout`."""
    files = [case.file for case in manifest.cases]
    paths, splits = _separate_splits(files)
    layout = _detect_layout(paths, root) if layout == "auto" else layout
    class_depth = layout.count("/")
    for file, path in zip(files, paths, strict=True):
        if len(path) <= class_depth:
            raise UqbenchError(f"{file} is not in a class directory. Move it into one, or out of {root}.")
    if class_depth:
        outer_ids = {path[0] for path in paths if is_like_an_id(path[0])}
        if nested_ids := outer_ids & {path[1] for path in paths}:
            raise UqbenchError(f"{min(nested_ids)} occurs at two depths in {root}. Keep one copy of the data.")
    labels = unify_labels(path[class_depth] for path in paths)
    for case, path, split in zip(manifest.cases, paths, splits, strict=True):
        case.label = labels[path[class_depth]]
        case.split = split
        case.inner_directories = path[class_depth + 1 :]
        if layout == "patient/class":
            case.patient = path[0]
        elif layout == "site/class":
            case.meta = {"site": path[0]}
    manifest.has_patients = layout == "patient/class"
    manifest.decisions.append(f"The directories are read as {layout}.")
    if any(splits) and "test" not in splits:
        manifest.notes.append("There is no test directory, so the training images are cross-validated.")

    test_classes = {case.label or "" for case in manifest.cases if case.split == "test"}
    other_classes = {case.label or "" for case in manifest.cases if case.split != "test"}
    if test_classes - other_classes and other_classes - test_classes:
        raise UqbenchError(
            f"In {root}, only the test directory has the class {min(test_classes - other_classes)}, and only the "
            f"others have {min(other_classes - test_classes)}. Give a class one name throughout."
        )


def find_class_depth(files: Sequence[File]) -> int:
    """Return the depth of the outermost directories of `files` that differ and do not name splits."""
    paths = {tuple(file.folders) for file in files}
    for depth in range(min(map(len, paths))):
        names = {path[depth] for path in paths}
        if len(names) > 1 and not all(map(side_named, names)):
            return depth
    return min(map(len, paths)) - 1


def _separate_splits(files: Sequence[File]) -> tuple[list[list[str]], list[Side | None]]:
    """Return each file's directories, without those that name a split or contain every file, and each file's split."""
    full_paths = [file.folders for file in files]
    split_by_name = {name: side_named(name) for name in {name for path in full_paths for name in path}}
    paths = _strip_common_directories(full_paths)
    splits = [next(filter(None, map(split_by_name.get, reversed(path))), None) for path in paths]
    if any(splits) and None in splits:
        raise UqbenchError(
            f"{files[splits.index(None)]} is outside the train, val and test directories, unlike other images."
        )
    common_names = full_paths[0][: len(full_paths[0]) - len(paths[0])]
    if not any(splits) and "test" in map(split_by_name.get, common_names):
        splits = ["test"] * len(files)
    return _strip_common_directories([[name for name in path if not split_by_name[name]] for path in paths]), splits


def _strip_common_directories(paths: list[list[str]]) -> list[list[str]]:
    depth = 0
    while all(len(path) > depth + 1 for path in paths) and len({path[depth] for path in paths}) == 1:
        depth += 1
    return [path[depth:] for path in paths]


def _detect_layout(paths: Sequence[Sequence[str]], root: Path) -> str:
    """Infer `data.layout` from the directory `paths`. Class names are published, so ambiguity is an error."""
    children: dict[str, set[str]] = {name: set() for name in sorted({path[0] for path in paths if path})}
    for path in filter(None, paths):
        children[path[0]].update(name.casefold() for name in path[1:2])
    parent_counts = collections.Counter(name for names in children.values() for name in names)
    recurring = {name for name, count in parent_counts.items() if count > 1}
    uniform_count = sum(bool(names) and names <= recurring for names in children.values())
    has_diagnoses_inside = any(score_class_polarity(name) and not is_like_an_id(name) for name in recurring)
    only_inner_are_diagnoses = has_diagnoses_inside and not any(map(score_class_polarity, children))
    contain_classes = (
        uniform_count > len(children) / 2
        and len(recurring) > 1
        and (len(recurring) < len(children) or only_inner_are_diagnoses)
    )
    id_count = sum(is_like_an_id(name) and not re.match(r"\d+[ _.-]+[^\W\d_]{4}", name) for name in children)
    if contain_classes and id_count == uniform_count == len(children) >= MIN_PATIENT_DIRECTORIES:
        return "patient/class"
    if contain_classes or id_count > len(children) / 2:
        advice = "data.layout=patient/class, or site/class" if recurring else "a table of labels, with --data table"
        raise UqbenchError(
            f"The directories in {root}, such as {', '.join(list(children)[:3])}, may be patients or classes. If they "
            f"are patients or sites, give {advice}. If they are classes, whose names are published, give "
            "data.layout=class."
        )
    return "class"
