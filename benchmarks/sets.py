"""Time twelve methods on the test set and every shift: against one method, and against the peer libraries.

The peers are torch-uncertainty and pytorch-ood. No timing includes training or fitting.
uqbench also bootstraps every metric and writes every case's prediction; the peers do not.
"""

import os
import tempfile

import numpy as np
import torch
from common import PlainNetwork, print_comparison, time_call
from lightning import LightningDataModule
from pytorch_ood import detector
from pytorch_ood.metrics import OODMetrics
from torch import Tensor
from torch.utils.data import DataLoader, TensorDataset
from torch_uncertainty import TUTrainer
from torch_uncertainty.post_processing import ConformalClsTHR, TemperatureScaler
from torch_uncertainty.routines import ClassificationRoutine

import uqbench
from uqbench.nn import Images
from uqbench.sweeps import runner
from uqbench.util import process

DETECTORS = ("energy", "max-logit", "mahalanobis", "knn", "vim")
METHODS = ["softmax", "temperature", "conformal", *DETECTORS, *(f"temperature+{name}" for name in DETECTORS[1:])]
SETTINGS = {"train.size": 64, "train.epochs": 1, "split.folds": 1, "data.patients": 1500}
QUIET_TRAINER_OPTIONS = {
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "logger": False,
    "enable_checkpointing": False,
}


class EvaluationDataModule(LightningDataModule):
    def __init__(self, loader: DataLoader) -> None:
        super().__init__()
        self.loader = loader

    def test_dataloader(self) -> DataLoader:
        return self.loader

    def postprocess_dataloader(self) -> None:
        """Return no loader, since the conformal predictor is already fitted."""


def time_uqbench(methods: list[str], output_directory: str) -> float:
    """Return the seconds that a sweep of `methods` with shifts takes, once they are fitted."""
    uqbench.cache_clear("features", "predictions")
    grid = {"model": "resnet18", "uq": methods, "settings": SETTINGS}
    uqbench.sweep(**grid, out=f"{output_directory}/fitted")
    uqbench.cache_clear("features")
    return time_call(lambda: uqbench.sweep(**grid, shift=True, out=output_directory))[0]


class PeerEvaluator:
    """The peers' fitted versions of `METHODS`, on uqbench's network and evaluation sets."""

    def __init__(self, output_directory: str) -> None:
        grid = {"model": "resnet18", "uq": "softmax", "settings": SETTINGS, "shift": True, "out": output_directory}
        (job,) = runner.build_jobs([grid])
        engine = job.make_engine()
        fold_indices = job.split.folds[0]
        self.model = PlainNetwork(engine.make_fold(0, job.output_directory / "peer").network, tuned=True)

        def make_loader(images: Images, rows: np.ndarray) -> DataLoader:
            return DataLoader(TensorDataset(images.map(torch.clone), torch.from_numpy(job.data.labels[rows])), 64)

        train_rows = fold_indices.train[:2000]
        train_loader = make_loader(engine.get_images(train_rows), train_rows)
        calibration_loader = make_loader(engine.get_images(fold_indices.validation), fold_indices.validation)
        self.test_loaders = [
            make_loader(engine.get_set_images(shifted_set, 0), fold_indices.test) for shifted_set in job.extra_sets
        ]
        self.test_loaders.append(make_loader(engine.get_images(fold_indices.test), fold_indices.test))

        self.temperature_scaler = TemperatureScaler(self.model)
        self.temperature_scaler.fit(calibration_loader, progress=False)
        self.conformal = ConformalClsTHR(0.1, self.model, enable_ts=False)
        self.conformal.fit(calibration_loader)
        self.conformal.fit = lambda _: None
        last_layer = self.model.head[-1]
        self.detectors = {
            "energy": detector.EnergyBased(self.model),
            "max-logit": detector.MaxLogit(self.model),
            "mahalanobis": detector.Mahalanobis(self.model.extract_features).fit(train_loader),
            "knn": detector.KNN(self.model.extract_features, k=10).fit(train_loader),
            "vim": detector.ViM(self.model.extract_features, 256, last_layer.weight, last_layer.bias).fit(train_loader),
        }

    @torch.no_grad()
    def evaluate_separately(self) -> None:
        """Evaluate every method, with one forward pass per method and set."""
        for method in METHODS:
            if self._get_detector(method):
                for loader in self.test_loaders:
                    self._score_failure_detection(method, self._extract_features(loader), loader)
            else:
                self._run_routine(method)

    @torch.no_grad()
    def evaluate_with_shared_features(self) -> None:
        """Evaluate every method's failure detection, with one forward pass per set."""
        features_by_set = [self._extract_features(loader) for loader in self.test_loaders]
        for method in METHODS:
            for features, loader in zip(features_by_set, self.test_loaders, strict=True):
                self._score_failure_detection(method, features, loader)

    def _get_detector(self, method: str) -> object | None:
        return self.detectors.get(method.rpartition("+")[2])

    def _extract_features(self, loader: DataLoader) -> Tensor:
        return torch.cat([self.model.extract_features(images) for images, _ in loader])

    def _run_routine(self, method: str) -> None:
        network = self.temperature_scaler if "temperature" in method else self.model
        routine = ClassificationRoutine(network, 2, post_processing=self.conformal if method == "conformal" else None)
        for loader in self.test_loaders:
            trainer = TUTrainer(devices=1, **QUIET_TRAINER_OPTIONS)
            trainer.test(routine, datamodule=EvaluationDataModule(loader), verbose=False)

    def _score_failure_detection(self, method: str, features: Tensor, loader: DataLoader) -> None:
        logits = self.model.head(features)
        method_detector = self._get_detector(method)
        if method_detector is None:
            scores = -logits.softmax(1).amax(1)
        elif isinstance(method_detector, detector.EnergyBased | detector.MaxLogit):
            scores = method_detector.predict_logits(logits)
        else:
            scores = method_detector.predict_features(features)
        labels = loader.dataset.tensors[1]
        metrics = OODMetrics()
        metrics.update(scores, -(logits.argmax(1) != labels).long())
        metrics.compute()


def main() -> None:
    process.configure_process()
    workload = "Twelve methods under shift"
    with tempfile.TemporaryDirectory() as directory:
        os.environ["UQBENCH_CACHE"] = f"{directory}/cache"
        one_method_seconds = time_uqbench(METHODS[:1], f"{directory}/one")
        seconds = time_uqbench(METHODS, f"{directory}/twelve")
        print_comparison(workload, "our own softmax alone", seconds, one_method_seconds)
        peers = PeerEvaluator(directory)
        for peer_name, evaluate in {
            "the peers, tuned, one pass for each method": peers.evaluate_separately,
            "pytorch-ood on features shared by hand": peers.evaluate_with_shared_features,
        }.items():
            print_comparison(workload, peer_name, seconds, time_call(evaluate)[0])


if __name__ == "__main__":
    main()
