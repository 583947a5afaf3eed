"""The cases that a network is trained on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from uqbench.config.run_config import RunConfig
from uqbench.data.sets import infer_modality
from uqbench.data.split import Split, select_soft_label_rows
from uqbench.data.store import PreparedDataset
from uqbench.nn.images import Images, Labelled
from uqbench.targets.base import Target
from uqbench.task.geometry import Augmentation
from uqbench.training.image_renderer import ImageRenderer
from uqbench.training.randomisation import RANDOMISATION_BY_MODALITY, Randomisation
from uqbench.util import files
from uqbench.util.errors import UqbenchError


@dataclass(frozen=True)
class SoftLabelledImages:
    """Images, and their `targets`: probabilities `[cases, classes]`."""

    images: Images
    targets: Tensor


@dataclass(frozen=True)
class TrainingData:
    """One fold's data for a trainer.

    train, stop: the training cases and the stopping cases.
    augmentation: the random warps that the dataset allows.
    soft: cases with soft labels, which replace `train` in the training steps.
    key: a digest of the cases and their pixels.
    volume: whether the images are volumes.
    randomisation: the random changes of scanner properties, if `train.randomise` enables them.
    """

    train: Labelled
    stop: Labelled
    target: Target
    augmentation: Augmentation
    soft: SoftLabelledImages | None = None
    key: str = ""
    volume: bool = False
    randomisation: Randomisation | None = None


def select_randomisation_modality(plan: RunConfig, data: PreparedDataset) -> str | None:
    """Return the key of `RANDOMISATION_BY_MODALITY` that `plan` trains with on `data`; or None for no randomisation."""
    if plan.train.randomise == "none" or not plan.train.augment or not data.geometry.has_pixels:
        return None
    if plan.train.randomise != "auto":
        return plan.train.randomise
    # Hounsfield units and uptake values are calibrated, and they are the only volumes whose window all files share.
    windows = data.traits.display.windows or {}
    is_calibrated = "CT" in windows or (data.traits.volume and windows) or data.traits.acquisition.modality == "PT"
    return infer_modality(plan, data) or ("ct" if is_calibrated else "other")


def build_training_data(
    plan: RunConfig,
    data: PreparedDataset,
    split: Split,
    fold_index: int,
    train_rows: np.ndarray,
    renderer: ImageRenderer,
) -> TrainingData:
    """Return the data of fold `fold_index` on the device of `renderer`. `train_rows` are its training cases."""
    device = renderer.hardware.device
    stop_rows = split.folds[fold_index].stop
    fitted_rows = train_rows
    soft_cases = None
    if plan.train.soft_labels != "none":
        if np.isnan(data.votes).all():
            raise UqbenchError(
                f"train.soft_labels={plan.train.soft_labels} needs readers' votes, and {plan.data.name} has none. "
                "Set train.soft_labels=none."
            )
        fitted_rows = np.concatenate([train_rows, select_soft_label_rows(data, split, fold_index, train_rows)])
        labels = data.labels[fitted_rows]
        targets = data.votes[fitted_rows]
        hard_label_mask = np.isnan(targets[:, 0]) if plan.train.soft_labels == "all" else labels >= 0
        targets[hard_label_mask] = np.eye(targets.shape[1])[labels[hard_label_mask]]
        soft_cases = SoftLabelledImages(renderer.get_images(fitted_rows), torch.from_numpy(targets).to(device))

    def select_cases(rows: np.ndarray) -> Labelled:
        return Labelled(renderer.get_images(rows), torch.from_numpy(data.labels[rows]).to(device), split.unit_ids[rows])

    case_lists = [fitted_rows.tolist(), stop_rows.tolist(), split.unit_ids[fitted_rows].tolist()]
    modality = select_randomisation_modality(plan, data)
    return TrainingData(
        train=select_cases(train_rows),
        stop=select_cases(stop_rows),
        target=data.traits.target,
        augmentation=data.traits.augmentation,
        soft=soft_cases,
        key=files.digest(data.fingerprint, data.input_digest, case_lists, *filter(None, [modality])),
        volume=data.traits.volume,
        randomisation=RANDOMISATION_BY_MODALITY[modality] if modality else None,
    )
