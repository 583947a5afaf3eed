"""Bodies from timm, with weights from the model hub or a local file."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from uqbench.config.plugin_options import StageOptions, WeightOptions
from uqbench.nn.network import Stage
from uqbench.task.geometry import Task
from uqbench.util import process
from uqbench.util.errors import UqbenchError, unknown

_HUB_PREFIXES = ("hf-hub:", "hf_hub:")
_TOTAL_STRIDE = 32
"""The usual downsampling factor of a backbone, and so the smallest input size that is tried."""


class Body(nn.Module):
    """A backbone whose input is upsampled if it is smaller than the backbone accepts.

    backbone: the module that maps images to `[cases, features]`.
    task: the task that it is built for, which gives the size of the images and their number of axes.
    least: the minimum input width of `backbone`, in pixels.
    """

    def __init__(self, backbone: nn.Module, task: Task, least: int) -> None:
        super().__init__()
        self.backbone = backbone
        self.size = least if task.size < least else None
        self.converts_to_rgb = False
        self.interpolation = "trilinear" if task.volume else "bilinear"

    def forward(self, images: Tensor) -> Tensor:
        """Return the features `[cases, features]` of standardised `images`."""
        if self.converts_to_rgb:
            images = torch.cat([images] * 3, 1)
        if self.size:
            images = F.interpolate(images, self.size, mode=self.interpolation)
        features: Tensor = self.backbone(images)
        return features


@dataclass(frozen=True)
class _Prototype:
    """A randomly initialised body at a valid input size, and the `arguments` of `timm.create_model` that built it."""

    body: Body
    arguments: dict[str, Any]
    feature_count: int
    stages: list[Stage]


@contextlib.contextmanager
def load_weights(name: str, options: WeightOptions, option: str = "weights") -> Iterator[None]:
    """Wrap code that fetches and loads pretrained weights, and turn any exception into an error with a remedy.

    name: the model's name, for the error message.
    options: the model's options, which say whether the weights come from a local file.
    option: the name of the option that sets that file, for the error message.
    """
    try:
        yield
    except Exception as error:
        cause = _summarise_error(error)
        if options.weights:
            raise UqbenchError(f"{options.weights} does not hold weights for {name}: {cause}") from error
        if advice := _explain_denied_access(error):
            raise UqbenchError(f"Cannot get the pretrained weights of {name}: {advice}") from error
        raise UqbenchError(
            f"Cannot get the pretrained weights of {name}: {cause}\nCopy them from a machine with a network and "
            f"pass --set model.{option}=FILE, or train from scratch with --set model.pretrained=false."
        ) from error


def _explain_denied_access(error: BaseException | None) -> str | None:
    """Return the cause and remedy if the Hugging Face hub denied a request, which another error may wrap."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

    login_advice = "log in with `hf auth login`, or set HF_TOKEN"
    while error is not None:
        if isinstance(error, GatedRepoError):
            return f"its repository is gated. Request access on its page at huggingface.co, then {login_advice}."
        if isinstance(error, RepositoryNotFoundError):
            return f"its repository does not exist, or is private. Check the name, or {login_advice}."
        error = error.__cause__ or error.__context__
    return None


def _summarise_error(error: Exception) -> str:
    """Return the first line of the message of `error`, or its type if it has no message."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[0][:200]


def timm_config(name: str) -> dict[str, Any]:
    """Return timm's configuration of a model's pretrained weights and input, such as its `mean`.

    name: a timm architecture with an optional `.TAG`, or `hf-hub:REPOSITORY`. An unknown name raises an error.
    """
    timm = _import_timm()
    if name.startswith(_HUB_PREFIXES):
        return _fetch_hub_config(name.partition(":")[2])
    if name.startswith("local-dir:"):
        raise UqbenchError(
            f"A model's name is published, so it cannot contain a path. Write a function that returns "
            f"timm.create_model({name!r}, pretrained=True), and pass it as --model FILE.py:function."
        )
    architecture, _, tag = name.partition(".")
    if not timm.is_model(architecture):
        if similar_names := timm.list_models(f"{architecture[:4]}*"):
            raise unknown("timm model", architecture, similar_names)
        raise UqbenchError(f"Unknown timm model {architecture!r}. timm.list_models() lists the valid names.")
    if tag:
        tagged_names = timm.list_pretrained(f"{architecture}.*")
        if name not in tagged_names:
            raise unknown("set of timm weights", name, tagged_names)
    config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    return dict(config.to_dict())


@functools.cache
def _fetch_hub_config(repository: str) -> dict[str, Any]:
    timm = _import_timm()
    try:
        return dict(timm.models.PretrainedCfg().to_dict() | timm.models.load_model_config_from_hf(repository)[0])
    except Exception as error:
        cause = _explain_denied_access(error) or _summarise_error(error)
        raise UqbenchError(f"Cannot get a timm model from {repository} on the hub: {cause}") from error


def timm_body(
    name: str, options: WeightOptions, task: Task, *, option: str = "weights", **arguments: Any
) -> tuple[Body, int, list[Stage]]:
    """Return a timm network without its classifier, its number of features, and its stages after the stem.

    Images are upsampled to the smallest size at which the network runs and its features depend on every pixel.

    name: the timm model, as for `timm_config`.
    options: where the weights come from. `StageOptions` also drop and freeze stages.
    task: the task that it is built for.
    option: the name of the option that sets the file of weights, for error messages.
    arguments: passed to `timm.create_model`.
    """
    timm = _import_timm()
    prototype = _build_prototype(name, Task(task.channels, 2, task.size, format=task.format), tuple(arguments.items()))
    if task.blank:
        backbone = copy.deepcopy(prototype.body.backbone)
    elif options.pretrained or options.weights:
        with load_weights(name, options, option):
            path = options.weights or _download_hub_weights(name)
            overlay = {"file": str(path), "custom_load": False, "source": "", "hf_hub_id": ""} if path else None
            backbone = timm.create_model(name, pretrained=True, pretrained_cfg_overlay=overlay, **prototype.arguments)
    else:
        backbone = timm.create_model(name, **prototype.arguments)
    body = Body(backbone, task, 0).eval()
    body.size = prototype.body.size
    body.converts_to_rgb = prototype.arguments["in_chans"] != task.channels
    if isinstance(options, StageOptions):
        return body, *_apply_stage_options(name, body, prototype, options, task)
    return body, prototype.feature_count, list(prototype.stages)


def _apply_stage_options(
    name: str, body: Body, prototype: _Prototype, options: StageOptions, task: Task
) -> tuple[int, list[Stage]]:
    """Drop and freeze stages of `body` in place. Return its number of features and its remaining stages."""
    stage_count = len(prototype.stages)
    stages = prototype.stages[: max(0, stage_count - options.dropped_stages)]
    if (options.dropped_stages or options.fixed_stages) and options.fixed_stages >= len(stages):
        raise UqbenchError(
            f"{name} has {stage_count} stages; model.dropped_stages={options.dropped_stages} and "
            f"model.fixed_stages={options.fixed_stages} leave none to train. Lower one of them."
        )
    if not options.stem_pool:
        pool_paths = [path for path, layer in body.named_modules() if isinstance(layer, nn.MaxPool2d)]
        if not pool_paths:
            raise UqbenchError(f"{name} has no max pooling in its stem. Set model.stem_pool=true.")
        body.set_submodule(pool_paths[0], nn.Identity())
    if options.fixed_stages and (options.pretrained or options.weights):
        for parameter in _list_parameters_through(body, stages[options.fixed_stages - 1], task):
            parameter.requires_grad_(False)
    if not options.dropped_stages:
        return prototype.feature_count, stages
    _remove_layers_after(body, stages[-1], task)
    try:
        with torch.no_grad():
            return body(torch.zeros(task.geometry.get_batch_shape(1))).shape[1], stages
    except (RuntimeError, AttributeError, TypeError, ValueError) as error:
        raise UqbenchError(f"The stages of {name} cannot be dropped: {_summarise_error(error)}") from None


def _remove_layers_after(body: Body, stage: Stage, task: Task) -> None:
    """Replace each layer whose parameters are all used only after `stage` with the identity."""
    retained_ids = {id(parameter) for parameter in _list_parameters_through(body, stage, task)}
    for path, layer in list(body.named_modules()):
        parameter_ids = {id(parameter) for parameter in layer.parameters()}
        if parameter_ids and parameter_ids.isdisjoint(retained_ids) and path in dict(body.named_modules()):
            body.set_submodule(path, nn.Identity())


@torch.no_grad()
def _list_parameters_through(body: Body, stage: Stage, task: Task) -> list[nn.Parameter]:
    """Return the parameters of the layers that have run by the end of `stage`."""
    completed_layers: list[nn.Module] = []
    with contextlib.ExitStack() as hooks:
        for layer in body.modules():
            hooks.enter_context(layer.register_forward_hook(lambda layer, *_: completed_layers.append(layer)))
        body(torch.zeros(task.geometry.get_batch_shape(1)))
    stage_index = completed_layers.index(body.get_submodule(stage.path))
    return [parameter for layer in completed_layers[: stage_index + 1] for parameter in layer.parameters()]


def _download_hub_weights(name: str) -> str | None:
    """Return the path of the weights, with no request to the hub once they are cached.

    Return None if timm fetches the weights itself, as it does for an hf-hub: name or from a URL.
    """
    import huggingface_hub

    if name.startswith(_HUB_PREFIXES):
        return None
    repository = timm_config(name).get("hf_hub_id")
    if not repository:
        return None
    cached_path = huggingface_hub.try_to_load_from_cache(repository, "model.safetensors")
    if isinstance(cached_path, str):
        return cached_path
    return huggingface_hub.hf_hub_download(repository, "model.safetensors")


@functools.lru_cache(maxsize=2)
def _build_prototype(name: str, task: Task, user_arguments: tuple[tuple[str, Any], ...]) -> _Prototype:
    """Build the timm model `name` at the first input size that is valid for it.

    The result is cached, because each method of a sweep needs a model, and copying one is faster than building it.
    """
    timm = _import_timm()
    config = timm_config(name)
    has_fixed_size = config["fixed_input_size"]
    sizes = _list_candidate_sizes(task.size, config["input_size"][-1], has_fixed_size)
    arguments = {**dict(user_arguments), "num_classes": 0, "in_chans": task.channels}
    backbone = None
    failure_causes = []
    with torch.random.fork_rng([]):
        for size in sizes:
            try:
                if has_fixed_size:
                    arguments["img_size"] = size
                if has_fixed_size or backbone is None:
                    backbone = _randomise_zero_parameters(timm.create_model(name, **arguments))
                body = Body(backbone, task, 0)
                body.size = None if size == task.size else size
                feature_count, stages = _infer_features_and_stages(body, task)
                # Runs that were stored in format 1 used the first size that raises no error.
                if task.format == 1 or _uses_every_pixel(backbone, task.channels, size):
                    return _Prototype(body, arguments, feature_count, stages)
                failure_causes.append("its features do not depend on every pixel")
            except (RuntimeError, AssertionError, ValueError, IndexError, ZeroDivisionError) as error:
                failure_causes.append(_summarise_error(error))
            if has_fixed_size and backbone is not None and len(failure_causes) == 1:
                # Try a multiple of its patch size next.
                patch_aligned_size = _round_up(max(task.size, _TOTAL_STRIDE), _get_patch_size(backbone))
                if patch_aligned_size != sizes[0]:
                    sizes.insert(1, patch_aligned_size)
    if task.channels == 1:  # Fall back to converting greyscale images to RGB.
        return _build_prototype(name, replace(task, channels=3), user_arguments)
    raise UqbenchError(
        f"{name} accepts no image of {sizes[0]} to {max(sizes)} px with {task.channels} channels: {failure_causes[-1]}"
    )


def _list_candidate_sizes(image_size: int, native_size: int, has_fixed_size: bool) -> list[int]:
    """Return the input sizes to try, in order. `native_size` is the size that the model was pretrained at."""
    min_size = max(image_size, _TOTAL_STRIDE)
    if has_fixed_size:
        sizes = [_round_up(min_size, _TOTAL_STRIDE)]
    else:
        sizes = list(range(min_size, min_size + _TOTAL_STRIDE + 1))
    next_multiple = _round_up(sizes[0] + 1, _TOTAL_STRIDE)
    return [*sizes, *range(next_multiple, native_size + 1, _TOTAL_STRIDE), native_size]


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _get_patch_size(backbone: nn.Module) -> int:
    """Return the stride of the first convolution, which is the patch size of a vision transformer."""
    return next((layer.stride[0] for layer in backbone.modules() if isinstance(layer, nn.Conv2d)), _TOTAL_STRIDE)


def _randomise_zero_parameters(backbone: nn.Module) -> nn.Module:
    """Reinitialise the parameters that are all zero, which would block the gradient in `_uses_every_pixel`."""
    for parameter in backbone.parameters():
        if not parameter.any():
            nn.init.normal_(parameter, std=0.1)
    return backbone


@torch.enable_grad()
def _uses_every_pixel(backbone: nn.Module, channels: int, size: int) -> bool:
    """Return whether the features have a non-zero gradient in every row and column of an image.

    The pass runs in training mode, in which batch norm keeps the gradients within floating-point range.
    """
    images = torch.randn(3, channels, size, size).contiguous(memory_format=torch.channels_last).requires_grad_()
    features = backbone.train()(images)
    backbone.eval()
    (gradient,) = torch.autograd.grad(features, images, torch.randn_like(features))
    nonzero_mask = gradient.ne(0).any(1).any(0)
    return bool(nonzero_mask.any(0).all() and nonzero_mask.any(1).all())


@torch.no_grad()
def _infer_features_and_stages(body: Body, task: Task) -> tuple[int, list[Stage]]:
    """Run one pass, and return the number of features and the stages, each with its channel axis."""
    stage_infos = list(getattr(body.backbone, "feature_info", []))
    stage_infos = [info for info in stage_infos if info["reduction"] > 2] or stage_infos
    layers = dict(body.backbone.named_modules())
    is_channels_last = getattr(body.backbone, "output_fmt", None) == "NHWC"
    stages = {}

    def record_stage(info: dict[str, Any], module: nn.Module, inputs: object, output: object) -> None:
        if isinstance(output, Tensor):
            axes = (1, -1) if output.ndim == 4 and not is_channels_last else (-1, 1)[: output.ndim - 2]
            channel_axis = next((axis for axis in axes if output.shape[axis] == info["num_chs"]), axes[0])
            stages[info["module"]] = Stage(f"backbone.{info['module']}", output.shape[channel_axis], channel_axis)

    with contextlib.ExitStack() as hooks:
        for info in stage_infos:
            if info["module"] and info["module"] in layers:
                hook = functools.partial(record_stage, info)
                hooks.enter_context(layers[info["module"]].register_forward_hook(hook))
        features = body.eval()(torch.zeros(task.geometry.get_batch_shape(1)))
    return features.shape[1], list(stages.values())


def _import_timm() -> Any:
    with process.block_import("wandb"):  # timm would spend half a second importing it for its training script.
        import timm
    return timm
