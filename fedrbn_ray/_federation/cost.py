"""The multiply-accumulates (MACs) of one training round after the warm-up."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fedrbn_ray._data.users import User
from fedrbn_ray._methods.base import Passes
from fedrbn_ray._models.network import Network
from fedrbn_ray._settings.schema import Settings
from fedrbn_ray._settings.values import limit


class RoundCost(NamedTuple):
    macs: int  # Real images, and the passes that are needed.
    paper_macs: int  # Every batch counted as full, and the paper's passes.
    by_user: tuple[int, ...]  # `macs` of each user in a typical round.
    padded_images: int  # What `paper_macs` is charged for.
    image_costs: tuple[int, int]  # `macs` of one image, for an ST user and an AT user.


def forward_macs(f: Network, image_size: int) -> int:
    """F: the MACs of one image's convolutions and matrix products."""
    image = torch.zeros(1, 3, image_size, image_size, dtype=f.dtype, device=f.device)
    # Attention's fused kernels, which it takes when no gradient is asked for, go uncounted.
    image.requires_grad_()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        f.plain("clean")(image)  # A fast path may multiply less, or unseen by the counter.
    return int(counter.get_total_flops()) // 2


def round_cost(
    settings: Settings, users: Sequence[User], passes: Sequence[Passes], forward: int
) -> RoundCost:
    """`passes` are an ST user's and an AT user's. Where a round draws only some of the users,
    this is the expected cost."""
    batch, epochs = settings.batch_size, settings.local_epochs
    needed, paper, padded = [], [], []
    for user in users:
        per_image = passes[user.at]
        padded.append(math.ceil(len(user.train) / batch) * batch * epochs)
        needed.append(per_image.macs(forward) * len(user.train) * epochs)
        paper.append(per_image.paper_macs(forward) * padded[-1])
    total = len(users)
    drawn = limit(settings.users_per_round, total)
    typical = tuple(needed[place * total // drawn] for place in range(drawn))
    macs, paper_macs, images = (sum(each) * drawn // total for each in (needed, paper, padded))
    st, at = (each.macs(forward) for each in passes)
    return RoundCost(macs, paper_macs, typical, images, (st, at))
