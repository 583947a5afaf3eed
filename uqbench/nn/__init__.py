"""The public API for model, method and transform plugins."""

from uqbench.nn.array_functions import ArrayFunctions, get_array_functions
from uqbench.nn.backbones import Body, load_weights, timm_body, timm_config
from uqbench.nn.checkpoint_formats import read_training_arguments
from uqbench.nn.checkpoints import read_weights
from uqbench.nn.frozen import freeze
from uqbench.nn.heads import held_out_loss, linear_hessian, softmax_curvature
from uqbench.nn.images import Images, Labelled, draw_warps, resample
from uqbench.nn.method import Calibrator, Fold, Method, Sampler, Step, Transform, label_shares
from uqbench.nn.module_adapter import adopt, timm_settings
from uqbench.nn.network import Network, Stage, default_head, mask_dense_layers
from uqbench.nn.passes import sample_passes
from uqbench.nn.stochastic import Dropout, MaskedLinear, MaskedWeights, Stochastic, keep_masks
from uqbench.task.base_prediction import OperatingPoint, Promise
from uqbench.task.geometry import Task
from uqbench.task.prediction import Prediction

__all__ = [
    "ArrayFunctions", "Body", "Calibrator", "Dropout", "Fold", "Images", "Labelled", "MaskedLinear", "MaskedWeights",
    "Method", "Network", "OperatingPoint", "Prediction", "Promise", "Sampler", "Stage", "Step", "Stochastic", "Task",
    "Transform", "adopt", "default_head", "draw_warps", "freeze", "get_array_functions", "held_out_loss", "keep_masks",
    "label_shares", "linear_hessian", "load_weights", "mask_dense_layers", "read_training_arguments", "read_weights",
    "resample", "sample_passes", "softmax_curvature", "timm_body", "timm_config", "timm_settings",
]  # fmt: skip
