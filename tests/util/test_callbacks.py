from typing import TYPE_CHECKING

from uqbench.util.callbacks import call_with_supported_kwargs

if TYPE_CHECKING:
    from torch import Tensor


def test_accepts_type_checking_only_annotations():
    def loss(logits: Tensor, progress: float) -> Tensor:
        return logits * progress

    assert call_with_supported_kwargs(loss, 4, progress=0.5, network=None) == 2
