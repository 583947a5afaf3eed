"""Each common checkpoint format gives the probabilities of the saved module, or an error that names the cause."""

import argparse
import collections
import copy
import itertools
import pickle
import random
import shutil
import zipfile
from pathlib import Path

import nibabel
import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
from torch import nn
from torch.nn.utils import prune

from uqbench import TrainedOptions, UqbenchError
from uqbench.config.run_config import make_run_config
from uqbench.nn import Task, adopt, read_weights

CLASSES = ("benign", "malignant")
CHECKPOINT_PATH = Path("best.pt")


class Classifier(nn.Module):
    """`auxiliary` is "none", "training" for a head that runs only then, or "always" for one that is also returned."""

    def __init__(self, auxiliary="none", output_count=2):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 6, 3, bias=False), nn.BatchNorm2d(6), nn.ReLU())
        self.first = nn.Linear(24, 24)
        self.second = nn.Linear(24, 24)
        self.fc = nn.Linear(24, output_count)
        self.auxiliary_head = None if auxiliary == "none" else nn.Linear(24, 5)
        self.returns_auxiliary = auxiliary == "always"

    def forward(self, images):
        features = nn.functional.adaptive_avg_pool2d(self.features(images), 2).flatten(1)
        logits = self.fc(self.second(self.first(features).tanh()))
        if self.auxiliary_head is not None and (self.training or self.returns_auxiliary):
            return logits, self.auxiliary_head(features)
        return logits


class Config(dict):
    pass


class TensorSubclass(torch.Tensor):
    pass


def make_images(channels=1, size=16):
    return torch.rand(4, channels, size, size) * torch.linspace(0.2, 1, 4).view(-1, 1, 1, 1)


def add_prefix(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def load_network(module, images, names=CLASSES, findings=False, **options):
    task = Task(images.shape[1], len(names) * (1 + findings), images.shape[-1], names=names, findings=findings)
    return adopt(module, TrainedOptions(**{"checkpoint": (CHECKPOINT_PATH,), "classes": names} | options), task).eval()


def assert_same_probabilities(saved_module, new_module, images=None, **options):
    """Load the checkpoint into `new_module`, compare it with `saved_module`, and return the warnings as one string."""
    images = make_images() if images is None else images
    output = saved_module.eval()(images)
    expected = (output[0] if isinstance(output, tuple) else output).softmax(1)
    network = load_network(new_module, images, **options)
    torch.testing.assert_close(network(images).softmax(1), expected, atol=1e-6, rtol=0)
    return " ".join(network.body.warnings)


WRITERS = {
    "zip": lambda content: torch.save(content, CHECKPOINT_PATH),
    "legacy": lambda content: torch.save(content, CHECKPOINT_PATH, _use_new_zipfile_serialization=False),
    "protocol 5": lambda content: torch.save(content, CHECKPOINT_PATH, pickle_protocol=5),
    "pickle": lambda content: CHECKPOINT_PATH.write_bytes(pickle.dumps(content)),
}
CONTAINERS = [
    lambda state: state,
    lambda state: {"state_dict": state, "history": collections.defaultdict(list, loss=[0.7]), "auc": np.float64(1)},
    lambda state: Config(net=Config(state), config=Config(root=Path("data"), names={"a"})),
    lambda state: [state, {"state": {0: {"exp_avg": torch.ones(3)}}}, np.arange(3)],
    lambda state: argparse.Namespace(weights=state, device=torch.device("cpu")),
    lambda state: state | {"criterion.weight": torch.ones(2), "n_averaged": torch.tensor(4), "epoch": 3},
]


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("seed", range(len(CONTAINERS)))
def test_loads_any_container_prefix_and_dtype(writer, seed):
    rng = random.Random(f"{writer}{seed}")
    dtype = rng.choice([torch.float16, torch.bfloat16, torch.float32, torch.float64])
    module = Classifier().to(dtype)
    prefix = "".join(rng.sample(["module.", "_orig_mod.", "model."], rng.randrange(4)))
    WRITERS[writer](CONTAINERS[seed](add_prefix(module.state_dict(), prefix)))
    assert_same_probabilities(module.float(), Classifier())


@pytest.mark.parametrize("writer", WRITERS)
def test_reads_views_subclasses_and_parameters(writer):
    values = torch.randn(4, 6)
    expected = {
        "view": values[1:, ::2].T,
        "parameter": nn.Parameter(values),
        "subclass": values[2].as_subclass(TensorSubclass),
        "empty": torch.ones(0, 2),
        "scalar": torch.tensor(True),
    }
    WRITERS[writer](expected)
    actual = read_weights(CHECKPOINT_PATH)
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[key], expected[key]) for key in expected)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
def test_loads_pickled_module_without_running_code(writer):
    class CopyOnLoad:
        def __reduce__(self):
            return shutil.copy, (str(CHECKPOINT_PATH), "copied")

    module = Classifier()
    module.hook = CopyOnLoad()
    WRITERS[writer](module)
    assert_same_probabilities(module, Classifier())
    assert not Path("copied").exists()


def test_loads_exported_program():
    module = Classifier().eval()
    torch.export.save(torch.export.export(module, (make_images(),)), "model.pt2")
    assert_same_probabilities(module, Classifier(), checkpoint=(Path("model.pt2"),))


def test_loads_torchscript_archive():
    """Torch no longer writes one. Its data.pkl holds nested objects, with each module's tensors as attributes."""

    def to_object(module):
        tensors = itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        children = {name: to_object(child) for name, child in module.named_children()}
        return argparse.Namespace(training=False, **{name: value.data for name, value in tensors}, **children)

    module = Classifier()
    torch.save(to_object(module), CHECKPOINT_PATH)
    with zipfile.ZipFile(CHECKPOINT_PATH, "a") as archive:
        archive.writestr("best/constants.pkl", pickle.dumps(()))
    assert_same_probabilities(module, Classifier())


@pytest.mark.parametrize("writer", WRITERS)
def test_rejects_truncated_file(writer):
    WRITERS[writer](Classifier().state_dict())
    CHECKPOINT_PATH.write_bytes(CHECKPOINT_PATH.read_bytes()[:-40])
    with pytest.raises(UqbenchError, match=r"best\.pt is not a readable file"):
        read_weights(CHECKPOINT_PATH)


def test_error_quotes_git_lfs_pointer():
    CHECKPOINT_PATH.write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(UqbenchError, match="git-lfs"):
        read_weights(CHECKPOINT_PATH)


@pytest.mark.parametrize(("saved", "built"), list(itertools.permutations(["none", "training", "always"], 2)))
def test_auxiliary_head_is_optional(saved, built):
    module = Classifier(saved)
    torch.save(module.state_dict(), CHECKPOINT_PATH)
    assert_same_probabilities(module, Classifier(built))


def test_requires_each_used_entry():
    state = Classifier("always").state_dict()
    used_keys = [key for key in state if not key.startswith("auxiliary_head") and "num_batches" not in key]
    for key in used_keys:
        torch.save({name: value for name, value in state.items() if name != key}, CHECKPOINT_PATH)
        with pytest.raises(UqbenchError, match=f"lacks {key}"):
            load_network(Classifier("always"), make_images())


def test_loads_tied_weights_saved_once():
    modules = [Classifier(), Classifier()]
    for module in modules:
        module.second.weight = module.first.weight
    safetensors.torch.save_model(modules[0], CHECKPOINT_PATH)
    assert_same_probabilities(*modules)


def test_uses_averaged_weights_only_on_request():
    module = Classifier()
    average = torch.optim.swa_utils.AveragedModel(Classifier())
    torch.save({"model_ema": average.state_dict(), "model": module.state_dict()}, CHECKPOINT_PATH)
    assert "model.prefix=model_ema" in assert_same_probabilities(module, Classifier())
    assert_same_probabilities(average, Classifier(), prefix="model_ema")


@pytest.mark.parametrize(
    ("prefix", "layer_name", "layer"),
    [
        ("", "features.3", nn.Conv2d(6, 6, 1)),
        ("", "features.attention", nn.Conv2d(6, 1, 1)),
        ("", "third", nn.Linear(24, 24)),
        ("", "norm", nn.BatchNorm1d(24)),
        ("backbone.", "adapter", nn.Conv2d(3, 1, 1)),
        ("backbone.", "head", nn.Linear(2, 2)),
    ],
)
def test_rejects_extra_layer_unless_ignored(prefix, layer_name, layer):
    module = Classifier()
    torch.save(
        add_prefix(module.state_dict(), prefix) | add_prefix(layer.state_dict(), f"{layer_name}."), CHECKPOINT_PATH
    )
    with pytest.raises(UqbenchError, match=f"also has {layer_name}"):
        load_network(Classifier(), make_images())
    assert_same_probabilities(module, Classifier(), ignore=(layer_name,))


def test_rejects_deeper_resnet():
    torch.save(torchvision.models.resnet34(num_classes=2).state_dict(), CHECKPOINT_PATH)
    with pytest.raises(UqbenchError, match=r"also has layer1\.2"):
        load_network(torchvision.models.resnet18(), make_images(3))


def test_loads_replaced_end_layers():
    module = Classifier()
    module.features[0] = nn.Conv2d(3, 6, 3)
    module.features = nn.DataParallel(module.features)
    module.fc = nn.Sequential(nn.Dropout(), module.fc)
    torch.save(module.state_dict(), CHECKPOINT_PATH)
    assert "fc.1" in assert_same_probabilities(module, Classifier(output_count=1000), make_images(3))


def test_loads_pruned_model_into_wrapper():
    module = Classifier()
    prune.l1_unstructured(module.first, "weight", 0.5)
    torch.save(module.state_dict(), CHECKPOINT_PATH)
    assert_same_probabilities(module, nn.Sequential(collections.OrderedDict(model=Classifier())))


def test_requires_sparse_buffer():
    module = Classifier()
    torch.save(module.state_dict(), CHECKPOINT_PATH)
    module.register_buffer("adjacency", torch.eye(2).to_sparse())
    with pytest.raises(UqbenchError, match="lacks adjacency"):
        load_network(module, make_images())


def test_rejects_nan_weights():
    torch.save(Classifier().state_dict() | {"fc.bias": torch.full([2], torch.nan)}, CHECKPOINT_PATH)
    with pytest.raises(UqbenchError, match=r"NaN in fc\.bias"):
        load_network(Classifier(), make_images())


def make_convolutional_head(output_count, activation):
    module = nn.Sequential(nn.Conv2d(1, output_count, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), activation)
    module[0].weight.data.abs_().mul_(0.3)  # Then its logits lie from 0 to 1, as probabilities do.
    module[0].bias.data.fill_(0.1)
    return module


@pytest.mark.parametrize("activation", [nn.Identity(), nn.Sigmoid()])
def test_convolutional_head_with_one_output(activation):
    module = make_convolutional_head(1, activation)
    images = make_images()
    torch.save(module.state_dict(), CHECKPOINT_PATH)
    network = load_network(make_convolutional_head(7, activation), images)
    restored = adopt(
        make_convolutional_head(1, activation), TrainedOptions(classes=CLASSES), Task(1, 2, 16, True, CLASSES)
    )
    restored.load_state_dict(network.state_dict())
    for actual in (network, restored.eval()):
        torch.testing.assert_close(actual(images).softmax(1)[:, 1], module[:3](images).sigmoid()[:, 0])


@pytest.mark.parametrize("head", ["linear", "convolution", "sigmoid"])
def test_drops_findings_absent_from_data(head):
    activation = nn.Sigmoid() if head == "sigmoid" else nn.Identity()
    module = (Classifier(output_count=4) if head == "linear" else make_convolutional_head(4, activation)).eval()
    images = make_images()
    expected = module(images) if head == "sigmoid" else module(images).sigmoid()
    torch.save(module.state_dict(), CHECKPOINT_PATH)
    network = load_network(module, images, ("edema", "mass"), findings=True, classes=("Mass", "", "", "Edema"))
    torch.testing.assert_close(network(images).view(-1, 2, 2).softmax(2)[..., 1], expected[:, [3, 0]])


def test_orientations_match_nibabel():
    module = nn.Sequential(nn.Conv3d(1, 2, 2), nn.Flatten(), nn.Linear(54, 2))
    cube = torch.rand(4, 4, 4)
    stored_orientation = nibabel.orientations.axcodes2ornt("SPL")
    for letters in itertools.product("RL", "AP", "SI"):
        for code in map("".join, itertools.permutations(letters)):
            transform = nibabel.orientations.ornt_transform(stored_orientation, nibabel.orientations.axcodes2ornt(code))
            reoriented = torch.tensor(nibabel.apply_orientation(cube.numpy(), transform).copy())
            task = Task(1, 2, 4, names=CLASSES, volume=True)
            network = adopt(copy.deepcopy(module), TrainedOptions(classes=CLASSES, axes=code), task)
            torch.testing.assert_close(network.eval()(cube[None, None]), module(reoriented[None, None]))


def test_axes_option_transposes_images():
    module = Classifier().eval()
    images = make_images()
    torch.save(module.state_dict(), CHECKPOINT_PATH)
    torch.testing.assert_close(load_network(Classifier(), images, axes="xy")(images), module(images.mT))


def test_rejects_volume_axes_for_images():
    torch.save(Classifier().state_dict(), CHECKPOINT_PATH)
    with pytest.raises(UqbenchError, match="expected yx or xy"):
        load_network(Classifier(), make_images(), axes="RAS")


def test_loads_save_pretrained_keys():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = transformers.ViTConfig(image_size=16, patch_size=8, **sizes)
    module = transformers.ViTForImageClassification(config).eval()
    module.save_pretrained("vit")
    images = make_images(3)
    checkpoint = (Path("vit/model.safetensors"),)
    network = load_network(transformers.ViTForImageClassification(config), images, checkpoint=checkpoint)
    torch.testing.assert_close(network(images), module(images).logits)


def test_rejects_nan_only_if_outputs_are_nan():
    class Thresholded(Classifier):
        def __init__(self):
            super().__init__()
            self.register_buffer("offsets", torch.tensor([0.3, torch.nan]))

        def forward(self, images):
            return super().forward(images) + self.offsets.nan_to_num()

    module = Thresholded()
    torch.save(module.state_dict(), CHECKPOINT_PATH)
    assert assert_same_probabilities(module, Thresholded()) == ""
    module.first.weight.data[0, 0] = torch.nan
    torch.save(module.state_dict(), CHECKPOINT_PATH)
    with pytest.raises(UqbenchError, match="has NaN in first"):
        load_network(Thresholded(), make_images())


def test_converts_legacy_timm_keys():
    def create_swin():
        return timm.models.SwinTransformer(
            16, 2, num_classes=2, embed_dim=8, depths=(1, 1), num_heads=(1, 1), window_size=4
        )

    module = create_swin()
    legacy_keys = {
        key: key.replace("1.downsample", "0.downsample").replace("head.fc", "head") for key in module.state_dict()
    }
    torch.save({legacy_keys[key]: value for key, value in module.state_dict().items()}, CHECKPOINT_PATH)
    assert_same_probabilities(module, create_swin(), make_images(3))


def test_timm_training_arguments_become_settings():
    arguments = argparse.Namespace(gp="avgmax", img_size=48, mean=[0.4], std=None, model_kwargs={})
    torch.save({"state_dict": Classifier().state_dict(), "args": arguments}, CHECKPOINT_PATH)
    plan = make_run_config(
        "timm:resnet18", "softmax", "phantom", {"model.checkpoint": CHECKPOINT_PATH, "model.classes": CLASSES}
    )
    assert (plan.model.options.pooling, plan.train.size, plan.model.options.mean) == ("avgmax", 48, (0.4,))


@pytest.mark.parametrize(
    ("crop_pct", "settings", "expected"),
    [
        (0.8, {}, ("crop", 60)),
        (None, {}, ("crop", 50)),
        (0.8, {"train.size": 48}, ("crop", 60)),
        (0.8, {"train.size": 32}, ("crop", 0)),
        (0.8, {"data.fit": "stretch"}, ("stretch", 0)),
    ],
)
def test_timm_checkpoint_sets_centre_crop(crop_pct, settings, expected):
    arguments = argparse.Namespace(gp=None, img_size=48, crop_pct=crop_pct)
    torch.save({"state_dict": Classifier().state_dict(), "args": arguments}, CHECKPOINT_PATH)
    settings = settings | {"model.checkpoint": CHECKPOINT_PATH, "model.classes": CLASSES}
    options = make_run_config("timm:resnet18", "softmax", "folder", settings).data.options
    assert (options.fit, options.shorter) == expected
