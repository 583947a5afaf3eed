"""Default values of the commands. This is the only module of the core that names a dataset, model or method."""

DEVICES = ("auto", "cpu", "cuda", "mps")

# The quick start.
DEFAULT_MODEL = "baresnet"
DEFAULT_METHOD = "dropweak"
DEFAULT_DATA = "phantom"

BASELINE_METHOD = "softmax"
"""The method that others are compared with."""
ENSEMBLE_METHOD = "ensemble"
"""The method that is added to a run with several checkpoints."""

# The datasets that read an external set whose layout differs from that of the run's data.
DIRECTORY_READER = "folder"
TABLE_READER = "table"

# Conformance checks pair the method under test with CHECK_MODEL, and the model under test with CHECK_METHOD.
CHECK_MODEL = "ecg-cnn"
CHECK_METHOD = "softmax"

# `uqbench adapt` chooses among these calibrators, the simplest first. It names the others in its messages.
ADAPTATION_CANDIDATES = ("vector-scaling", "refit-head")
UNLABELLED_ADAPTATION_METHODS = ("align", "label-shift", "adabn", "tent")
GUARANTEE_METHODS = ("conformal", "risk-control")

# `uqbench doctor` runs one method of each type.
DOCTOR_METHODS = ("softmax", "dropweak", "mc-dropout+tta", "evidential", "swag", "laplace", "hmc", "temperature+guard")
DOCTOR_SETTINGS = {"swag.epochs": 2, "swag.samples": 3, "hmc.warmup": 30, "hmc.max_draws": 30, "hmc.draws": 30}

# `uqbench benchmark` runs these methods. They share one network; only the ensembles train additional members.
BENCHMARK_MODEL = "resnet18"
QUICK_BENCHMARK_METHODS = (
    "softmax",
    "temperature",
    "mc-dropout",
    "energy",
    "mahalanobis",
    "temperature+guard",
    "ensemble",
)
QUICK_BENCHMARK_SETTINGS = {"ensemble.members": 2}
BENCHMARK_METHODS = (
    *QUICK_BENCHMARK_METHODS,
    "laplace",
    "max-logit",
    "knn",
    "vim",
    "ensemble+temperature+guard",
    "conformal",
    "risk-control",
)
BENCHMARK_SETTINGS = {"ensemble.members": 3}
