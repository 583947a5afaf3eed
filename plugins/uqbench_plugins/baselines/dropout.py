"""Monte Carlo dropout (Gal and Ghahramani 2016), with batch norm frozen."""

from uqbench import UqbenchError
from uqbench.nn import Dropout, Fold, Method, Network, Sampler, sample_passes
from uqbench_plugins.baselines import DropoutOptions


class MonteCarloDropout(Method):
    """Sample predictions with the network's dropout layers enabled."""

    options: DropoutOptions
    exportable = True

    def has(self, part: str) -> bool:
        # With where="head" training is unchanged, so the network is shared with the other methods.
        return super().has(part) and (part != "adapt" or self.options.where == "body")

    def adapt(self, network: Network) -> None:
        if not network.stages:
            raise UqbenchError(
                "mc-dropout.where=body needs a model that declares its stages. Set mc-dropout.where=head."
            )
        for stage in network.stages:
            network.insert_after(stage, Dropout(self.options.body_rate, stage.axis))

    def check(self, network: Network) -> None:
        if not any(isinstance(layer, Dropout) and layer.rate > 0 for layer in network.modules()):
            raise UqbenchError(
                "mc-dropout needs a model with dropout: set a rate above 0, for example with model.dropout. "
                "For a trained model, use the rate of the dropout that preceded its last layer in training."
            )

    def sampler(self, fold: Fold) -> Sampler:
        return sample_passes(fold, Dropout, self.options.passes)
