"""With --all-pairs, check every model with every method; otherwise check pairs that cover each at least once."""

import itertools
import shutil

import pytest

import uqbench
from uqbench.testing import check_pair
from uqbench.training.image_renderer import ImageRenderer

pytestmark = pytest.mark.slow

MODELS = [
    declaration["name"]
    for declaration in uqbench.catalogue("models")["models"]
    if ":" not in declaration["name"] and declaration["name"] not in ("toy", "linear")
]
MODELS += ["timm:vit_tiny_patch16_224", "timm:convnext_atto", "torchvision:mobilenet_v3_small"]
SMALL_MODELS = ["baresnet", "bnn-cnn", "ecg-cnn", "timm:convnext_atto"]
METHODS = [declaration["name"] for declaration in uqbench.catalogue("methods")["methods"]]
SHAPES = [(1, 2), (3, 5), (3, 2), (1, 5)]
"""Pairs of a channel count and a class count."""
UNSUPPORTED_PAIRS = {("att-densenet", "se-attention")}
NORMALISED_MODEL_BY_METHOD = {"adabn": "baresnet", "tent": "timm:convnext_atto"}
"""These methods need normalisation layers, which not every model has."""
MAX_BATCH_SIZE = 16


def pytest_generate_tests(metafunc):
    if metafunc.function is not test_pair_conforms:
        return
    if metafunc.config.getoption("all_pairs"):
        combinations = list(itertools.product(MODELS, METHODS, SHAPES[:2]))
    else:
        models = itertools.chain(MODELS, itertools.cycle(SMALL_MODELS))
        methods = [uq for uq in METHODS if uq not in NORMALISED_MODEL_BY_METHOD]
        combinations = list(zip(models, methods, itertools.cycle(SHAPES), strict=False))
        assert len(combinations) >= len(MODELS)
        combinations += [(model, uq, SHAPES[0]) for uq, model in NORMALISED_MODEL_BY_METHOD.items()]
    parameters = [(model, uq, *shape) for model, uq, shape in combinations if (model, uq) not in UNSUPPORTED_PAIRS]
    metafunc.parametrize(("model", "uq", "channels", "classes"), parameters)


@pytest.fixture(autouse=True)
def _limit_batch_size(monkeypatch):
    """The checks have so few images that a prediction batch above `MAX_BATCH_SIZE` is mostly padding."""
    compute_batch_size = ImageRenderer.compute_batch_size
    monkeypatch.setattr(
        ImageRenderer,
        "compute_batch_size",
        lambda self, copy_count: min(compute_batch_size(self, copy_count), MAX_BATCH_SIZE),
    )


@pytest.fixture(scope="module")
def network_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("networks")
    yield directory
    shutil.rmtree(directory)


def test_pair_conforms(model, uq, channels, classes, network_cache, request):
    # Exporting the DenseNet for int8 takes minutes, and `test_composition_conforms` covers that export.
    is_truncated = model == "petct-net" and not request.config.getoption("all_pairs")
    settings = {"model.dropped_stages": 3, "train.quantise": False} if is_truncated else {}
    try:
        check_pair(model, uq, channels=channels, classes=classes, settings=settings, networks=network_cache)
    except AssertionError as error:
        if NORMALISED_MODEL_BY_METHOD.get(uq, model) == model or f"{uq} needs a model with" not in str(error):
            raise
        pytest.skip(f"{model} lacks the normalisation layers that {uq} needs")


@pytest.mark.parametrize(("channels", "classes"), SHAPES[:2])
@pytest.mark.parametrize("uq", METHODS)
def test_method_conforms(uq, channels, classes):
    check_pair("toy", uq, channels=channels, classes=classes)


@pytest.mark.parametrize(
    ("model", "uq", "settings"),
    [
        ("toy", "se-attention+dropweak+ensemble+tta+temperature+conformal", {}),
        ("toy", "evidential+ensemble", {}),
        ("linear", "dropweak+guard", {}),
        ("timm:test_vit", "hmc+tta", {"model.frozen": True, "train.size": 32}),
        ("torchvision:squeezenet1_0", "softmax", {}),
        ("toy", "hmc+tta", {"hmc.hidden": 0}),
        ("toy", "se-attention+laplace", {"train.quantise": True, "laplace.hessian": "kron"}),
        ("toy", "mc-dropout", {"mc-dropout.where": "body", "train.quantise": True}),
        ("petct-net", "softmax", {"model.dropped_stages": 3}),
        ("baresnet", "laplace", {}),
        ("toy", "dropweak", {"dropweak.where": "body", "train.quantise": True, "uq.passes": 3}),
        ("timm:test_vit", "dropweak", {"dropweak.where": "body", "uq.passes": 3}),
        ("baresnet", "mc-dropout", {"mc-dropout.where": "body", "uq.passes": 3}),
        ("timm:test_vit", "se-attention+mc-dropout", {"mc-dropout.where": "body", "uq.passes": 3}),
    ],
)
def test_composition_conforms(model, uq, settings):
    check_pair(model, uq, classes=3, settings=settings)


def test_quantised_mobilenet_conforms(request):
    if not request.config.getoption("all_pairs"):
        pytest.skip("it needs --all-pairs; test_composition_conforms quantises the toy model and a DenseNet")
    check_pair("mobilenetv3", "se-attention", classes=3, settings={"train.quantise": True})


@pytest.mark.parametrize("uq", METHODS)
def test_method_conforms_on_multilabel_volumes(uq, network_cache):
    check_pair(
        "ecg-cnn", uq, classes=3, volume=True, findings=True, settings={"train.volumes": "3d"}, networks=network_cache
    )


@pytest.mark.parametrize(
    ("model", "volume_form"),
    list(zip([name for name in MODELS if name not in ("alexnet", "petct-net")], itertools.cycle(["slices", "planes"]))),
)
def test_2d_model_conforms_on_multilabel_volumes(model, volume_form):
    check_pair(model, "softmax", volume=True, findings=True, settings={"train.volumes": volume_form, "train.epochs": 1})
