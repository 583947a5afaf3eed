"""Decides from a run's configuration whether its predictor can be exported."""

from collections.abc import Mapping

from uqbench.config import registry, specs
from uqbench.config.run_config import RunConfig
from uqbench.nn.method import REVISING_PARTS, Method
from uqbench.results.text import join_names
from uqbench.util.errors import UqbenchError

_PREDICTION_PARTS = ("sampler", "wrap", *REVISING_PARTS)


def _declares_export(method_class: type[Method]) -> bool:
    """Return whether `method_class` itself sets `exportable`, or leaves prediction to the network alone."""
    if "exportable" in vars(method_class):
        return bool(vars(method_class)["exportable"])
    return all(getattr(method_class, part) is getattr(Method, part) for part in _PREDICTION_PARTS)


def list_exportable_methods() -> list[str]:
    """Return the names of the installed methods that can be exported, with at least some of their options."""
    entries = registry.get_registry().entries["methods"]
    factories = {name: specs.resolve_factory(entry.spec.factory) for name, entry in entries.items()}
    return sorted(
        name for name, factory in factories.items() if isinstance(factory, type) and _declares_export(factory)
    )


def check_methods(methods: Mapping[str, Method]) -> None:
    """Raise `UqbenchError`, with the names of the methods that can be exported, unless all of `methods` can."""
    for name, method in methods.items():
        declaration = vars(type(method)).get("exportable")
        if isinstance(declaration, property) and not method.exportable:
            raise UqbenchError(
                f"{name} cannot be exported with this run's options. {declaration.__doc__ or ''}".strip()
            )
    if refused_names := [name for name, method in methods.items() if not _declares_export(type(method))]:
        raise UqbenchError(
            f"{join_names(refused_names)} cannot be exported. These methods can: "
            f"{', '.join(list_exportable_methods())}."
        )


def check_preprocessing(plan: RunConfig) -> None:
    """Raise `UqbenchError` if the network or the transforms of `plan` have no ONNX form."""
    if names := [transform.name for kind in ("images", "volumes") for transform in plan.get_transforms(kind)]:
        raise UqbenchError(
            f"The transform {join_names(names)} cannot be exported. Only transforms of training batches can."
        )
    if plan.train.quantise:
        raise UqbenchError("An int8 network cannot be exported. Run again with train.quantise=false.")
