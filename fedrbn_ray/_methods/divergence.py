"""The divergence that TRADES, MART and CalFAT share."""

from torch import Tensor
from torch.nn.functional import kl_div


def kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p ‖ q) of each image."""
    terms = kl_div(
        q_logits.log_softmax(1), p_logits.log_softmax(1), reduction="none", log_target=True
    )
    return terms.sum(1)
