"""The multiply-accumulates (MACs) of one training round after the warm-up."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from fedrbn_ray._data.users import User
from fedrbn_ray._methods.base import Method, Passes
from fedrbn_ray._models.network import Network
from fedrbn_ray._settings.values import limit


class RoundCost(NamedTuple):
    macs: int  # Real images, and the passes that are needed.
    paper_macs: int  # Every batch counted as full, and the paper's passes.
    by_user: tuple[int, ...]  # `macs` of each user in a typical round.
    padded_images: int  # What `paper_macs` is charged for.


def forward_macs(f: Network, image_size: int) -> int:
    """F: the MACs of one image's convolutions and matrix products."""
    image = torch.zeros(1, 3, image_size, image_size, dtype=f.dtype, device=f.device)
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        f.plain("clean")(image)  # A fast path may multiply less, or unseen by the counter.
    return int(counter.get_total_flops()) // 2


def passes(method: Method, user: User, calibrate: bool) -> Passes:
    return method.at_passes() if user.at else method.st_passes(calibrate)


def round_cost(method: Method, users: Sequence[User], forward: int) -> RoundCost:
    """Where a round draws only some of the users, this is the expected cost."""
    batch = method.settings.batch_size
    calibrate = any(user.at for user in users)
    needed, paper, padded = [], [], []
    for user in users:
        per_image = passes(method, user, calibrate)
        padded.append(math.ceil(len(user.train) / batch) * batch)
        needed.append(per_image.macs(forward) * len(user.train))
        paper.append(per_image.paper_macs(forward) * padded[-1])
    total = len(users)
    drawn = limit(method.settings.users_per_round, total)
    typical = tuple(needed[place * total // drawn] for place in range(drawn))
    macs, paper_macs, images = (sum(each) * drawn // total for each in (needed, paper, padded))
    return RoundCost(macs, paper_macs, typical, images)
