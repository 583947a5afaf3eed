"""Run whole.py's workload in torch-uncertainty: whole_peer.py MODEL EPOCHS MODE METHODS FOLD...

It prints each method's test NLL as JSON.
The methods share one trained network, as a careful user would arrange. The mode "tuned" uses mixed precision,
channels-last, a fused optimiser, cuDNN's autotuner, and device-resident images that are augmented in batches.
Laplace and SWAG do not support channels-last weights.
"""

import copy
import json
import logging
import sys
import warnings
from collections.abc import Callable

import numpy as np
import timm
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch_uncertainty import TUTrainer
from torch_uncertainty.methods import SWAG, deep_ensembles, mc_dropout
from torch_uncertainty.post_processing import ConformalClsTHR, TemperatureScaler
from torch_uncertainty.routines import ClassificationRoutine
from torchvision.transforms import v2

warnings.simplefilter("ignore")
logging.disable(logging.WARNING)
model_name = sys.argv[1]
epoch_count = int(sys.argv[2])
tuned = sys.argv[3] == "tuned"
methods = sys.argv[4].split(",")
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
learning_rate = 1e-3 if model_name == "baresnet" else 5e-4
augment = v2.Compose([v2.RandomHorizontalFlip(), v2.RandomVerticalFlip(), v2.RandomAffine(180, (0.04, 0.04))])
fold_tensors: dict[str, Tensor] = {}
torch.backends.cudnn.benchmark = tuned
torch.manual_seed(0)


def load_fold(path: str) -> None:
    """Fill `fold_tensors` from the .npz file at `path`, with standardised images."""
    arrays = dict(np.load(path))
    mean = arrays["train_x"].mean()
    deviation = arrays["train_x"].std()
    for name, values in arrays.items():
        fold_tensors[name] = torch.from_numpy((values - mean) / deviation if name.endswith("x") else values).to(device)


def make_loader(split_name: str, *, augmented: bool = False) -> DataLoader:
    images = fold_tensors[f"{split_name}_x"]
    labels = fold_tensors[f"{split_name}_y"]

    def collate(indices: list[int]) -> tuple[Tensor, Tensor]:
        batch = torch.tensor(indices).to(device, non_blocking=True)
        if augmented and not tuned:
            return torch.stack([augment(image) for image in images[batch]]), labels[batch]
        return augment(images[batch]) if augmented else images[batch], labels[batch]

    return DataLoader(range(len(images)), 64, shuffle=split_name == "train", collate_fn=collate)


class PeerNetwork(nn.Module):
    """ResNet-18. For `baresnet` it has the LIDC recipe's stages and dense layers, and a linear classifier."""

    def __init__(self) -> None:
        super().__init__()
        self.body = timm.create_model("resnet18.tv_in1k", pretrained=True, in_chans=1, num_classes=0)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(512, 2))
        if model_name == "baresnet":
            self.body.layer4 = nn.Identity()
            nn.ModuleList([self.body.conv1, self.body.bn1, self.body.layer1]).requires_grad_(False)
            dense = [nn.Dropout(0.2), nn.Linear(256, 256), nn.ReLU(), nn.Dropout(0.2), nn.Linear(256, 64), nn.ReLU()]
            self.head = nn.Sequential(*dense, nn.Linear(64, 2))
        self.to(device, memory_format=torch.channels_last if tuned else torch.contiguous_format)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=tuned):
            features = self.body(x)
        return self.head(features.float())


def make_trainer(max_epochs: int = 1) -> TUTrainer:
    quiet_options = {"enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return TUTrainer(max_epochs=max_epochs, devices=1, logger=False, enable_checkpointing=False, **quiet_options)


def train_network() -> nn.Module:
    model = PeerNetwork()
    train_loader = make_loader("train", augmented=True)
    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, fused=tuned)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, epoch_count * len(train_loader))
    recipe = {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}
    routine = ClassificationRoutine(model, 2, nn.CrossEntropyLoss(), optim_recipe=recipe)
    make_trainer(epoch_count).fit(routine, train_loader, make_loader("stop"))
    return model.to(device).eval()


def compute_routine_nll(model: nn.Module, *, ensemble: bool = False) -> float:
    routine = ClassificationRoutine(model, 2, is_ensemble=ensemble)
    return make_trainer().test(routine, make_loader("test"), verbose=False)[0]["test/cls/NLL"]


@torch.no_grad()
def compute_nll(predict: Callable[[Tensor], Tensor]) -> float:
    probabilities = torch.cat([predict(images) for images, _ in make_loader("test")])
    return nn.functional.nll_loss(probabilities.log(), fold_tensors["test_y"]).item()


def evaluate_method(method: str, model: nn.Module) -> float:
    """Fit `method` on the trained `model`, and return its test NLL."""
    if method == "mc-dropout":
        return compute_routine_nll(mc_dropout(model, 25, on_batch=not tuned), ensemble=True)
    if method == "ensemble":
        return compute_routine_nll(
            deep_ensembles([model, train_network(), train_network()], reset_model_parameters=False), ensemble=True
        )
    if method == "tta":
        return compute_nll(
            lambda x: torch.stack([model(augment(x) if view else x).softmax(1) for view in range(8)]).mean(0)
        )
    if method == "temperature":
        scaler = TemperatureScaler(model, device=device)
        scaler.fit(make_loader("calibration"), progress=False)
        return compute_routine_nll(scaler)
    if method == "conformal":
        conformal = ConformalClsTHR(0.1, model, enable_ts=False, device=device)
        conformal.fit(make_loader("calibration"))
        assert all(conformal.conformal(images).any() for images, _ in make_loader("test"))
    if method == "laplace":
        from laplace import Laplace

        posterior = Laplace(model.to(memory_format=torch.contiguous_format), "classification")
        posterior.fit(make_loader("train"))
        posterior.optimize_prior_precision("glm", "marglik")
        return compute_nll(posterior)
    if method == "swag":
        # torch-uncertainty's routine updates every sample's batch norm after each epoch. One final update suffices.
        swag = SWAG(model.to(memory_format=torch.contiguous_format), cycle_start=0, cycle_length=1, num_estimators=0)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=tuned)
        for epoch in (1, 2, 3):
            for images, labels in make_loader("train", augmented=True):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model.train()(images), labels).backward()
                optimizer.step()
            swag.num_estimators = 5 if epoch == 3 else 0
            swag.update_wrapper(epoch)
        swag.bn_update(
            [batch for batch, _ in zip(make_loader("train", augmented=True), range(4), strict=False)], device
        )
        return compute_nll(
            lambda x: torch.stack([sample.to(device).eval()(x).softmax(1) for sample in swag.samples]).mean(0)
        )
    return compute_routine_nll(model)


nll_by_fold = []
for fold_path in sys.argv[5:]:
    load_fold(fold_path)
    shared_model = train_network()
    nll_by_fold.append([evaluate_method(method, copy.deepcopy(shared_model)) for method in methods])
print(json.dumps(dict(zip(methods, np.mean(nll_by_fold, axis=0).tolist(), strict=True))))
