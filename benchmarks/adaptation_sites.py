"""Simulated sites for `adaptation_priors.py`: synthetic logits, and real features under corruptions and class mixes.

No external site of a bundled dataset is read, so that they remain untouched for evaluation.
"""

import csv
import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold

IMAGE_SIZE = 64
MAX_IMAGE_COUNT = 1500
CORRUPTIONS = {
    "clean": lambda images, rng: images,
    "gamma": lambda images, rng: images**1.8,
    "blur": lambda images, rng: ndimage.gaussian_filter(images, (0, 0.8, 0.8, 0)),
    "zoom-noise": lambda images, rng: (
        ndimage.zoom(images[:, 6:-6, 6:-6], (1, *[IMAGE_SIZE / (IMAGE_SIZE - 12)] * 2, 1), order=1)
        + rng.normal(0, 0.02, (*images.shape[:3], 1))
    ),
}


@dataclass(frozen=True)
class Site:
    """A population of cases, from which labelled patients are drawn.

    category: "unshifted" if the probabilities are calibrated, and otherwise the type of shift.
    class_weights: multiply each class's frequency.
    is_clustered: whether a simulated patient has 3 to 39 similar images of up to three lesions.
    """

    name: str
    category: str
    probabilities: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    features: np.ndarray
    class_weights: np.ndarray
    is_clustered: bool = False

    def draw(self, patient_count: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the indices and groups of the labelled cases, and a weight for each case, which is 0 for those."""
        weights = self.class_weights[self.labels]
        patients = np.unique(self.groups, return_inverse=True)[1]
        patient_weights = np.bincount(patients, weights) / np.bincount(patients)
        chances = patient_weights / patient_weights.sum()
        if self.is_clustered:
            members = [self._draw_cluster(weights / weights.sum(), rng) for _ in range(patient_count)]
        else:
            drawn = rng.choice(len(chances), patient_count, replace=False, p=chances)
            members = [np.flatnonzero(patients == patient) for patient in drawn]
        indices = np.concatenate(members)
        test_weights = np.where(np.isin(patients, patients[indices]), 0, patient_weights[patients])
        # The removal of the labelled cases must not change the class frequencies of the others.
        test_weights *= (np.bincount(self.labels, patient_weights[patients]) / np.bincount(self.labels, test_weights))[
            self.labels
        ]
        return indices, np.repeat(np.arange(patient_count), list(map(len, members))), test_weights / test_weights.sum()

    def _draw_cluster(self, chances: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        similar_indices = []
        for anchor in rng.choice(len(chances), rng.integers(1, 4), p=chances):
            candidates = rng.choice(np.flatnonzero(self.labels == self.labels[anchor]), 20)
            distances = ((self.features[candidates] - self.features[anchor]) ** 2).sum(1)
            similar_indices += [anchor, anchor, candidates[distances.argmin()]]
        return rng.choice(similar_indices, int(np.exp(rng.uniform(np.log(3), np.log(40)))))


def draw_labels(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.asarray((probabilities.cumsum(1) < rng.random((len(probabilities), 1))).sum(1))


def iter_synthetic_sites() -> Iterator[Site]:
    """Yield sites whose true logits are linear in 64 features, and whose model has a known error."""
    rng = np.random.default_rng(0)
    case_count = 6000
    for name, offsets, spread in (("2", [0, 0], 1.2), ("2-rare", [0, -3.5], 1.0), ("3", [0, -0.7, -1.5], 1.2)):
        class_count = len(offsets)
        latent = rng.normal(size=(case_count, 8))
        features = latent @ rng.normal(size=(8, 64)) + 2 * rng.normal(size=(case_count, 64))
        logits = spread * latent[:, :class_count] + offsets
        labels = draw_labels(softmax(logits, axis=1), rng)
        bias = np.eye(class_count)[1]
        for category, error_name, model_logits in (
            ("unshifted", "none", logits),
            ("synthetic", "mild", 1.5 * logits + 0.5 * bias),
            ("synthetic", "overconfident", 3 * logits),
            ("synthetic", "biased", logits + 2 * bias),
            ("synthetic", "confidently-wrong", 2 * (logits + 1.5 * bias + 1.5 * latent[:, -class_count:])),
        ):
            probabilities = softmax(model_logits, axis=1)
            groups = np.arange(case_count)
            site = Site(f"{name} {error_name}", category, probabilities, labels, groups, features, np.ones(class_count))
            yield site
            if name == "3":
                yield replace(site, name=f"{site.name} clustered", is_clustered=True)


def _read_datasets(data_directory: Path) -> Iterator[tuple[str, zipfile.ZipFile, list[tuple[str, str, str]]]]:
    """Yield each dataset's name, archive, and the path, label and patient of each image."""

    def read_rows(archive: zipfile.ZipFile, name: str) -> list[dict[str, str]]:
        return list(csv.DictReader(io.TextIOWrapper(archive.open(name))))

    with zipfile.ZipFile(data_directory / "breast-us-two-sites/breast-us-128px.zip") as archive:
        rows = [row for row in read_rows(archive, "labels.csv") if row["site"] == "busi"]
        yield "busi", archive, [(row["path"], row["label"], row["path"]) for row in rows]
    with zipfile.ZipFile(data_directory / "papila/papila-128px.zip") as archive:
        rows = read_rows(archive, "cases.csv")
        yield "papila", archive, [(row["path"], row["label"], row["patient_id"]) for row in rows]
    with zipfile.ZipFile(data_directory / "kermany-cxr/chest-xray-pneumonia-96px.zip") as archive:
        paths = [path for path in archive.namelist() if "/test/" in path]
        cases = [(path, re.sub(r".*(NORMAL|bacteria|virus).*", r"\1", path), path.split("_")[1]) for path in paths]
        yield "pneumonia", archive, cases
    with zipfile.ZipFile(data_directory / "nih-cxr14/nih-cxr14-64px.zip") as archive:
        rows = read_rows(archive, "Data_Entry_2017.csv")[:MAX_IMAGE_COUNT]
        cases = [
            (f"images/{row['Image Index']}", str("Effusion" in row["Finding Labels"]), row["Patient ID"])
            for row in rows
        ]
        yield "effusion", archive, cases


def extract_features(data_directory: Path, cache_directory: Path) -> None:
    """Save the features of a pretrained ResNet-18 for each dataset and corruption, unless they are cached."""
    cache_directory.mkdir(parents=True, exist_ok=True)
    network = None
    for name, archive, cases in _read_datasets(data_directory):
        if (cache_directory / f"{name}.npz").exists():
            continue
        import timm
        import torch

        network = network or timm.create_model("resnet18.tv_in1k", pretrained=True, num_classes=0).eval()
        paths, labels, groups = zip(*cases, strict=True)
        images = np.stack([Image.open(archive.open(path)).convert("RGB").resize((IMAGE_SIZE,) * 2) for path in paths])
        arrays = {"labels": np.unique(labels, return_inverse=True)[1], "groups": np.unique(groups, True, True)[2]}
        for corruption, corrupt in CORRUPTIONS.items():
            pixels = corrupt(images.astype(np.float32) / 255, np.random.default_rng(0)).astype(np.float32)
            inputs = (torch.from_numpy(pixels).permute(0, 3, 1, 2) - 0.45) / 0.225
            with torch.no_grad():
                arrays[corruption] = torch.cat([network(batch) for batch in inputs.split(64)]).numpy()
        np.savez(cache_directory / f"{name}.npz", **arrays)


def iter_real_sites(cache_directory: Path) -> Iterator[Site]:
    """Yield sites on which a logistic head, trained on a third of the clean images, predicts the other patients."""
    rng = np.random.default_rng(0)
    for path in sorted(cache_directory.glob("*.npz")):
        arrays = dict(np.load(path))
        test, train = next(GroupKFold(3).split(arrays["clean"], groups=arrays["groups"]))
        mean = arrays["clean"][train].mean(0)
        deviation = arrays["clean"][train].std(0) + 0.1
        head = LogisticRegression(alpha=30, max_iter=300)
        head.fit((arrays["clean"][train] - mean) / deviation, arrays["labels"][train])
        equal_weights = np.ones(len(head.classes_))
        for index, corruption in enumerate(CORRUPTIONS):
            features = arrays[corruption][test]
            probabilities = head.predict_proba((features - mean) / deviation).astype(float)
            probabilities /= probabilities.sum(1, keepdims=True)
            labels = arrays["labels"][test]
            groups = arrays["groups"][test]
            site = Site(f"{path.stem} {corruption}", "real", probabilities, labels, groups, features, equal_weights)
            yield site
            class_weights = np.roll([0.25, 1, 2][-len(equal_weights) :] if index % 2 else [1, 0.3, 0.1], index)
            yield replace(
                site,
                name=f"{site.name} mix",
                class_weights=class_weights[: len(equal_weights)],
                is_clustered=path.stem == "busi",
            )
            if corruption == "clean":
                yield replace(
                    site, name=f"{path.stem} exact", category="unshifted", labels=draw_labels(probabilities, rng)
                )
