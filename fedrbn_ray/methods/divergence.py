"""The divergence that TRADES, MART and CalFAT share."""

from torch import Tensor
from torch.nn.functional import kl_div


def kl(p_logits: Tensor, q_logits: Tensor) -> Tensor:
    """KL(p ‖ q) of each image."""
    p, q = p_logits.log_softmax(1), q_logits.log_softmax(1)
    return kl_div(q, p, reduction="none", log_target=True).sum(1)
