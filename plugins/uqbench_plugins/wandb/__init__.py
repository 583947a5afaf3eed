"""Logs runs to Weights & Biases."""

from dataclasses import dataclass

from uqbench import ListenerSpec, hookimpl, option


@dataclass(frozen=True)
class WandbOptions:
    project: str | None = option(None, "The project; none uses WANDB_PROJECT, or else uqbench.", affects="nothing")
    entity: str | None = option(None, "The team or user; none uses the account's default.", affects="nothing")


@hookimpl
def uqbench_listeners() -> list[ListenerSpec]:
    summary = "Logs settings, curves, scores and the leaderboard to W&B; offline if there is no API key."
    return [ListenerSpec("wandb", summary, f"{__name__}.listener:WandbListener", WandbOptions)]
