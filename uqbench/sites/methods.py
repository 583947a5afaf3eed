"""Resolves the `uq` of `adapt` into the methods to fit at a site, and checks that they suit its cases."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from uqbench.config.defaults import ADAPTATION_CANDIDATES, BASELINE_METHOD
from uqbench.config.defaults import UNLABELLED_ADAPTATION_METHODS as UNLABELLED_METHODS
from uqbench.config.run_config import ConfiguredComponent, RunConfig, Settings
from uqbench.nn.method import REVISING_PARTS, SITE_PARTS, TRAINING_PARTS, Method
from uqbench.pipeline.composition import Composition
from uqbench.pipeline.site_fit import configure_methods, make_methods_plan
from uqbench.results.text import join_names
from uqbench.sites.cases import PredictedCases, SourceModel
from uqbench.util.errors import UqbenchError

AUTO = "auto"
NO_CHANGE = "none"

type Choices = Sequence[ConfiguredComponent[Any]]


@dataclass(frozen=True)
class SiteMethods:
    """The methods of one `adapt` command.

    plan: a configuration whose methods are all those below, with their options.
    requested: those that `uq` names.
    inherited: the parent's decision rule, rescorer and guarantee, unless `uq` replaces them.
    candidates: the calibrators among which "auto" chooses; empty without it.
    base_uncertainty: the parent's headline score, before any rescorer.
    uses_labels: whether the methods are fitted on the site's labels, and not on the parent's validation cases.
    """

    plan: RunConfig
    requested: Choices
    inherited: Choices
    candidates: Choices
    base_uncertainty: str
    uses_labels: bool
    notes: Sequence[str]

    @property
    def choices(self) -> Choices:
        """The methods that are always fitted, in order."""
        return [*self.requested, *self.inherited]

    @property
    def settings(self) -> dict[str, Any]:
        """Every option of `plan`, in a form that `make_run_config` accepts."""
        return collect_settings(self.plan)

    def list_methods(self, part: str) -> list[Method]:
        """Return the instances of the `choices` that override `part`."""
        return Composition(self.choices).list_overriding_methods(part)


def collect_settings(plan: RunConfig) -> dict[str, Any]:
    """Return the value of every option of `plan`, including the private ones."""
    public_settings = plan.get_legacy_settings() | plan.get_public_settings()
    return public_settings | plan.get_private_settings() | plan.get_path_settings()


def get_rule_role(method: Method) -> str | None:
    """Return the part with which `method` decides, refers or guarantees; None if it only changes probabilities."""
    if method.has("calibrator") and method.final:
        return "guarantee"
    return next((part for part in ("fit_decision_rule", "rescorer") if method.has(part)), None)


def resolve_methods(uq: str, settings: Settings, source: SourceModel, site: PredictedCases) -> SiteMethods:
    """Return the methods that `uq` requests for `site`. Raise `UqbenchError` if they cannot be fitted there."""
    names = [name.strip() for name in uq.split("+")]
    requested_names = [name for name in names if name not in (AUTO, NO_CHANGE, BASELINE_METHOD)]
    requested = Composition(configure_methods(requested_names, {})).methods
    for name, method in requested.items():
        _check_method(name, method, source, site)
    has_labels = bool(source.traits.target.compute_labelled_mask(site.labels).any())
    parent = Composition(source.run.plan.methods) if source.run else Composition((), source.uncertainty)
    if parent.uses_site:
        raise UqbenchError(
            f"{source.path} has uq={parent.name!r}, which already uses a site's cases. Adapt the same run without "
            "that method, and name the method in --uq."
        )
    uses_labels = _check_label_use(requested, AUTO in names, has_labels, site.name)
    replaced_roles = set(map(get_rule_role, requested.values()))
    inherited = {
        name: method
        for name, method in parent.methods.items()
        if get_rule_role(method) and get_rule_role(method) not in replaced_roles
    }
    notes = []
    for name, method in list(inherited.items()):
        if get_rule_role(method) == "guarantee" and not uses_labels:
            del inherited[name]
            notes.append(f"The parent's {name} was removed: a guarantee needs the labels of the site's own patients.")
    candidate_names = []
    if AUTO in names:
        has_features = site.prediction.features is not None
        all_candidates = configure_methods(ADAPTATION_CANDIDATES, {})
        candidate_names = [choice.name for choice in all_candidates if has_features or not choice.make().reads_features]

    parent_settings = collect_settings(source.run.plan) if source.run else {}
    inherited_settings = {key: value for key, value in parent_settings.items() if key.rpartition(".")[0] in inherited}
    all_names = [*candidate_names, *requested, *inherited]
    for key in settings:
        if key.rpartition(".")[0] not in ("uq", *all_names):
            raise UqbenchError(f"{key} is not an option of {'+'.join(all_names) or NO_CHANGE}.")
    plan = make_methods_plan(all_names, {**inherited_settings, **settings})
    for choice in plan.methods:
        if source.traits.target.name not in choice.spec.targets:
            raise UqbenchError(f"{choice.name} does not support {source.traits.target.name}, which {source.path} has.")

    def select_choices(selected_names: Sequence[str]) -> Choices:
        return [choice for choice in plan.methods if choice.name in selected_names]

    return SiteMethods(
        plan=plan,
        requested=select_choices(list(requested)),
        inherited=select_choices(list(inherited)),
        candidates=select_choices(candidate_names),
        base_uncertainty=parent.base_uncertainty,
        uses_labels=uses_labels,
        notes=notes,
    )


def _check_method(name: str, method: Method, source: SourceModel, site: PredictedCases) -> None:
    """Raise `UqbenchError` unless `method` can be fitted on what `source` and `site` have."""
    if any(map(method.has, ("sampler", "wrap", *TRAINING_PARTS))):
        raise UqbenchError(f"{name} trains or samples the network, so it cannot be added by adapt. Use `uqbench run`.")
    if not any(map(method.has, (*REVISING_PARTS, *SITE_PARTS))):
        raise UqbenchError(f"{name} fits nothing, so it cannot adapt a model.")
    needs_images = method.has("fit_site_network") and not (source.run and site.load_images)
    if needs_images or (method.reads_features and site.prediction.features is None):
        raise UqbenchError(f"{name} needs a run's network and the images of {site.name}, and not only their outputs.")


def _check_label_use(requested: dict[str, Method], is_auto: bool, has_labels: bool, site_name: str) -> bool:
    """Return whether the `requested` methods are fitted on the site's labels. Raise if they need labels in vain."""
    site_calibrators = [name for name, method in requested.items() if method.has("fit_site_calibrator")]
    guarantees = [name for name, method in requested.items() if get_rule_role(method) == "guarantee"]
    calibrators = [name for name, method in requested.items() if method.has("calibrator") and not method.final]
    if is_auto and calibrators:
        raise UqbenchError(f"{AUTO} chooses a calibrator, so it cannot be combined with {calibrators[0]}.")
    local_names = [AUTO] if is_auto else []
    local_names += guarantees
    if site_calibrators:
        if local_names:
            raise UqbenchError(
                f"{local_names[0]} needs the site's labels, and {site_calibrators[0]} uses none. Run them separately."
            )
        return False
    changes_network = any(method.has("fit_site_network") for method in requested.values())
    local_names += calibrators + [name for name, method in requested.items() if method.has("fit_decision_rule")]
    if changes_network and not local_names:
        return False
    if not has_labels:
        raise UqbenchError(
            f"{site_name} has no labels, which {local_names[0] if local_names else NO_CHANGE} needs. Label some "
            f"patients. The methods that need none ({join_names(UNLABELLED_METHODS)}) help at some sites and harm at "
            "others, so they run only if --uq names them."
        )
    return True
