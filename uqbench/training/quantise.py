"""Quantisation-aware training of a network's body, through torchao (Jacob et al. 2018). The head stays float."""

import contextlib
import copy
import dataclasses
import itertools
import logging
import platform
import timeit
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor, nn

from uqbench.config.core_options import TrainOptions
from uqbench.nn.convolution import use_small_map_convolutions
from uqbench.nn.method import Method, Transform
from uqbench.nn.network import Network
from uqbench.nn.stochastic import Stochastic
from uqbench.training.data import TrainingData
from uqbench.training.device import DeviceConfig
from uqbench.training.tensors import load_tensors, save_tensors
from uqbench.training.trainer import Trainer
from uqbench.util.errors import UqbenchError

WEIGHTS_FILE = "int8.safetensors"
_CALIBRATION_BATCH_COUNT = 6
_LEARNING_RATE_DIVISOR = 30


class ExportedBody(nn.Module):
    """A body as a graph of torch's operators, which has no training mode."""

    def __init__(self, graph: torch.fx.GraphModule) -> None:
        super().__init__()
        self.graph = graph

    def move_to_device(self, device: torch.device) -> Self:
        """Move the weights to `device`, and update the `device` argument of each node that creates a tensor."""
        for node in self.graph.graph.nodes:
            if "device" in node.kwargs:
                node.update_kwarg("device", device)
        self.graph.recompile()
        return self.to(device)

    def train(self, mode: bool = True) -> Self:
        for module in self.modules():
            module.training = False
        return self

    def forward(self, images: Tensor) -> Tensor:
        # The graph was exported for batches of at least two images.
        features: Tensor = self.graph(images if len(images) > 1 else torch.cat([images, images]))
        return features[: len(images)]


class _StudentNetwork(Network):
    """Distils the float `teacher` into the body of `simulated_network`.

    The head is frozen, and batch norm and dropout stay in evaluation mode.
    """

    def __init__(self, simulated_network: Network, teacher: Network) -> None:
        frozen_head = copy.deepcopy(simulated_network.head).requires_grad_(False)
        super().__init__(simulated_network.task, simulated_network.body, frozen_head)
        self.mean = simulated_network.mean
        self.deviation = simulated_network.deviation
        self.compute_teacher_features = torch.no_grad()(teacher.features)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def logits_and_penalty(self, images: Tensor) -> tuple[Tensor, Tensor]:
        features = self.features(images)
        teacher_features = self.compute_teacher_features(images)
        logits = self.head(features)
        teacher_logits = self.head(teacher_features)
        divergence = nn.functional.kl_div(logits.log_softmax(1), teacher_logits.softmax(1), reduction="batchmean")
        # The features are matched too, since some methods fit a new head on them.
        feature_error = (features - teacher_features).square().mean()
        return logits, divergence + feature_error / teacher_features.square().mean().clamp(min=1e-12)


class _ZeroLabelLoss(Method):
    """Leaves distillation as the only loss, because training on the labels again would move the decision threshold."""

    def loss(self, logits: Tensor, labels: Tensor, progress: float) -> Tensor:
        return 0 * logits[:, 0]


@contextlib.contextmanager
def _import_pt2e() -> Iterator[Any]:
    """Yield torchao's PT2E package, and suppress warnings and log messages up to WARNING until exit."""
    previous_level = logging.root.manager.disable
    logging.disable(max(previous_level, logging.WARNING))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            import torchao.quantization.pt2e.lowering
            import torchao.quantization.pt2e.quantize_pt2e
            import torchao.quantization.pt2e.quantizer.x86_inductor_quantizer

            yield torchao.quantization.pt2e
    finally:
        logging.disable(previous_level)


def copy_with_body(network: Network, body: nn.Module) -> Network:
    """Return a network in evaluation mode with `body`, and copies of the head and standardisation of `network`."""
    new_network = Network(network.task, body, copy.deepcopy(network.head), dense=network.dense)
    new_network.mean = network.mean.clone()
    new_network.deviation = network.deviation.clone()
    return new_network.eval()


def _create_quantizer(pt2e: Any) -> Any:
    """Return a quantizer for the weights and inputs of convolutions and linear layers.

    Quantising more operators costs accuracy, and saves no time.
    """
    x86 = pt2e.quantizer.x86_inductor_quantizer
    default_config = x86.get_default_x86_inductor_quantization_config(is_qat=True)

    def use_unfused_simulation(spec: Any, observer: type) -> Any:
        # The default fused simulation uses other scales than conversion does, which would undo the fine-tuning.
        return dataclasses.replace(spec, observer_or_fake_quant_ctr=pt2e.FakeQuantize.with_args(observer=observer))

    activation_spec = use_unfused_simulation(default_config.input_activation, pt2e.MovingAverageMinMaxObserver)
    weight_spec = use_unfused_simulation(default_config.weight, pt2e.MovingAveragePerChannelMinMaxObserver)
    config = dataclasses.replace(
        default_config, input_activation=activation_spec, output_activation=activation_spec, weight=weight_spec
    )
    quantizer = x86.X86InductorQuantizer()
    return quantizer.set_module_type_qconfig(nn.Conv2d, config).set_module_type_qconfig(nn.Linear, config)


def _build_simulated_network(network: Network) -> Network:
    """Return a copy of `network` with batch norm folded into the weights, and int8 simulated in floating point."""
    body = copy.deepcopy(network.body).cpu().eval()
    example_batch = torch.zeros(network.task.geometry.get_batch_shape(2))
    use_small_map_convolutions(body, False)
    with _import_pt2e() as pt2e:
        quantizer = _create_quantizer(pt2e)
        try:
            _initialise_autograd()
            program = torch.export.export(body, (example_batch,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
            graph = pt2e.quantize_pt2e.prepare_pt2e(program.module(), quantizer)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise UqbenchError(f"This model cannot be quantised ({cause}). Set train.quantise=false.") from error
    for node in graph.graph.find_nodes(op="call_function", target=torch.ops.aten.batch_norm.default):
        # This batch norm follows no convolution. With its old target, conversion would spend seconds trying to fold it.
        node.target = torch.batch_norm
    return copy_with_body(network, ExportedBody(graph).move_to_device(network.mean.device))


def _convert_to_int8(simulated_network: Network) -> ExportedBody:
    """Return the int8 body of `simulated_network`, on the CPU. The conversion invalidates `simulated_network`."""
    with _import_pt2e() as pt2e:
        assert isinstance(simulated_network.body, ExportedBody)
        graph = simulated_network.body.move_to_device(torch.device("cpu")).graph
        return ExportedBody(pt2e.quantize_pt2e.convert_pt2e(graph))


def should_quantise(network: Network) -> bool:
    """Return whether the body of `network` is to be quantised. One with stochastic layers stays in floating point."""
    return not any(isinstance(layer, Stochastic) for layer in network.body.modules())


def check_exportable(network: Network) -> None:
    """Raise UqbenchError if the body of `network` is to be quantised, and cannot be exported."""
    if should_quantise(network):
        _build_simulated_network(network)


def train_int8_body(
    network: Network,
    data: TrainingData,
    transforms: Sequence[Transform],
    options: TrainOptions,
    seed: int,
    name: str,
    weights_path: Path,
    *,
    measure_inference: bool,
) -> dict[str, float]:
    """Fine-tune a copy of the body of `network` under simulated int8, save it to `weights_path`, and return its costs.

    name: of the network, for messages.
    measure_inference: also return the size and the CPU latency of the float body and of the int8 body.
    """
    simulated_network = _build_simulated_network(network)
    with _import_pt2e() as pt2e, torch.no_grad():
        simulated_network.apply(pt2e.disable_fake_quant)
        case_order = torch.randperm(len(data.train), generator=torch.Generator().manual_seed(seed))
        for indices in itertools.islice(case_order.split(options.batch_size), _CALIBRATION_BATCH_COUNT):
            simulated_network(data.train.images.batch(indices))
        # The quantisation ranges are calibrated on training cases only, and then fixed.
        simulated_network.apply(pt2e.enable_fake_quant).apply(pt2e.disable_observer)
    fine_tuning_options = options.derive_for_fine_tuning(
        epochs=options.quantise_epochs, lr=options.lr / _LEARNING_RATE_DIVISOR, schedule="cosine", patience=0
    )
    student = _StudentNetwork(simulated_network, network)
    hardware = DeviceConfig(network.mean.device)
    trainer = Trainer(student, data, fine_tuning_options, hardware, seed, [_ZeroLabelLoss(None)], transforms)
    trainer.run(f"{name} (int8)", lambda metrics: None)
    save_tensors(simulated_network.body.state_dict(), weights_path)
    costs = {"train_seconds": sum(metrics["seconds"] for metrics in trainer.state.history)}
    if measure_inference:
        batch = data.train.images.batch(case_order[: options.batch_size])
        costs |= _measure_inference_costs(network, simulated_network, batch)
    return costs


def _measure_inference_costs(network: Network, simulated_network: Network, batch: Tensor) -> dict[str, float]:
    """Return the bytes and the CPU milliseconds per image of both bodies. This invalidates `simulated_network`."""
    batch = batch.cpu().contiguous(memory_format=torch.channels_last)
    float_body = copy.deepcopy(network.body).cpu()
    int8_graph = _convert_to_int8(simulated_network).graph
    used_keys = {node.target for node in int8_graph.graph.nodes if node.op == "get_attr" and node.users}
    return {
        "float_bytes": sum(tensor.nbytes for tensor in float_body.state_dict().values()),
        "int8_bytes": sum(tensor.nbytes for key, tensor in int8_graph.state_dict().items() if key in used_keys),
        "float_ms": _measure_milliseconds_per_image(float_body, batch),
        "int8_ms": _measure_milliseconds_per_image(_lower_to_int8_kernels(int8_graph, batch), batch),
    }


def load_int8_network(network: Network, path: Path) -> Network:
    """Return the int8 form of `network` that `train_int8_body` saved to `path`.

    It emulates int8 arithmetic in floating point, so it runs on any device.
    """
    simulated_network = _build_simulated_network(network)
    try:
        simulated_network.body.load_state_dict(load_tensors(path))
    except RuntimeError as error:
        raise UqbenchError(f"{path} does not fit the model: {str(error).splitlines()[0]}") from error
    return copy_with_body(network, _convert_to_int8(simulated_network).move_to_device(network.mean.device))


@torch.no_grad()
def _lower_to_int8_kernels(int8_graph: torch.fx.GraphModule, batch: Tensor) -> nn.Module:
    """Return `int8_graph` on x86's int8 kernels, as it would be deployed; or unchanged on another CPU."""
    with _import_pt2e() as pt2e:
        is_x86 = platform.machine().lower() in ("x86_64", "amd64")
        return pt2e.lowering.lower_pt2e_quantized_to_x86(int8_graph, (batch,)) if is_x86 else int8_graph


@torch.no_grad()
def _measure_milliseconds_per_image(body: nn.Module, batch: Tensor) -> float:
    return 1000 * min(timeit.repeat(lambda: body(batch), number=1, repeat=3)) / len(batch)


def _initialise_autograd() -> None:
    """Run the process's first backward pass, if it has no GPU and so may fork workers.

    torch.export registers a fake GPU. A first backward pass after that starts device threads, and torch then forbids
    autograd in every forked process.
    """
    if not torch.cuda.is_available():
        with torch.enable_grad():
            torch.ones((), requires_grad=True).backward()
