"""A propagation that lies cannot lead far from what an ST user has measured for themselves."""

from torch import Tensor

from fedrbn_ray.models.arrays import Tensors

_RADIUS = 0.2  # In standard deviations for a mean, and as a logarithm for a deviation.
_EPSILON = 1e-5  # BN's own, for a channel that never varies.


def clipped_median(sources: Tensors, targets: Tensors, layer: str) -> Tensors:
    """Returns the layer's BN_a for each target: the sources' median, but no farther than a radius
    from the target's own BN_c, once that is moved by the sources' median shift from BN_c to BN_a.

    Both arguments have a row for each user. A statistic that is not finite is left out.
    """

    def read(users: Tensors, kind: str) -> tuple[Tensor, Tensor]:
        variance = users[f"{layer}.{kind}_var"] + _EPSILON
        return users[f"{layer}.{kind}_mean"], variance.log() / 2

    (adv_mean, adv_log), (mean, log) = read(sources, "adv"), read(sources, "clean")
    own_mean, own_log = read(targets, "clean")
    means = own_mean + own_log.exp() * _median((adv_mean - mean) / log.exp())
    logs = own_log + _median(adv_log - log)
    reach = _RADIUS * own_log.exp()
    means = _median(adv_mean).clamp(means - reach, means + reach)
    logs = _median(adv_log).clamp(logs - _RADIUS, logs + _RADIUS)
    variances = ((2 * logs).exp() - _EPSILON).clamp(min=0)
    return {f"{layer}.adv_mean": means, f"{layer}.adv_var": variances}


def _median(rows: Tensor) -> Tensor:
    return rows.where(rows.isfinite(), float("nan")).nanquantile(0.5, dim=0).nan_to_num()
