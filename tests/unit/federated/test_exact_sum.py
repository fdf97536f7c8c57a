import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fedrbn_ray.federated.exact_sum import DeviceSum, PartialSum, weighted_mean
from fedrbn_ray.utils.errors import DivergedError


def mean_in_groups(broadcast, values, weights, groups):
    sums = []
    for group in groups:
        total = PartialSum({"w": broadcast})
        for user in group:
            total.add({"w": torch.tensor(values[user])}, weights[user])
        sums.append(total.arrays())
    return weighted_mean({"w": broadcast}, sums)["w"]


@given(
    order=st.integers(1, 30).flatmap(lambda users: st.permutations(range(users))),
    actors=st.integers(1, 8),
    scale=st.sampled_from([1e-3, 1, 1e4, 1e12]),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_the_mean_is_right_and_ignores_order_and_grouping(order, actors, scale, dtype):
    rng = np.random.default_rng(order)
    broadcast, *values = (scale * rng.normal(size=(len(order) + 1, 50))).astype(dtype)
    weights = rng.dirichlet(np.ones(len(order)))
    alone = mean_in_groups(broadcast, values, weights, [sorted(order)])
    grouped = mean_in_groups(broadcast, values, weights, np.array_split(order, actors))
    assert alone.dtype == dtype
    assert alone.tobytes() == grouped.tobytes()
    limit = 1e-10 * max(scale, 1) if dtype == np.float32 else 2e-15 * scale
    np.testing.assert_allclose(alone, weights @ np.array(values, float), np.finfo(dtype).eps, limit)


def test_the_largest_admitted_values_do_not_overflow():
    values = [np.array([2.0**21 - 1, 1 - 2.0**21])] * 7
    mean = mean_in_groups(np.ones(2), values, [1 / 7] * 7, [range(7)])
    np.testing.assert_allclose(mean, values[0], rtol=1e-14)


def test_long_tensors_with_small_and_large_parts_and_thousands_of_users():
    values = np.random.default_rng(0).normal(size=(3, 300_000)).astype(np.float32)
    values[1, 200_000] = 1e6
    mean = mean_in_groups(values[0], values, [0.5, 0.25, 0.25], [[2, 0], [1]])
    np.testing.assert_allclose(mean, [0.5, 0.25, 0.25] @ values.astype(float), 2**-23, 1e-10)
    many = mean_in_groups(np.ones(2), [np.array([1, -0.5])] * 8192, [2**-13] * 8192, [range(8192)])
    assert many.tolist() == [1, -0.5]


@pytest.mark.parametrize("value", [np.nan, np.inf, -(2.0**21)])
def test_a_value_that_cannot_be_summed_is_an_error(value):
    with pytest.raises(DivergedError, match="w is not finite"):
        mean_in_groups(np.ones(2), [np.array([0, value])], [1], [[0]])


@pytest.mark.parametrize("dtypes", ["fff", "ddd", "fde"])
def test_a_gpus_way_to_sum_has_the_bits_of_the_cpus(dtypes):
    rng, shapes = np.random.default_rng(0), {"conv": (4, 3, 2, 2), "bias": (5,), "empty": (0, 2)}

    def draw():
        kinds = zip(shapes.items(), dtypes, strict=True)
        return {name: (30 * rng.normal(size=shape)).astype(kind) for (name, shape), kind in kinds}

    broadcast = draw()
    sums = PartialSum(broadcast), DeviceSum(broadcast, torch.device("cpu"))
    for weight in rng.dirichlet(np.ones(5)):
        tensors = {name: torch.tensor(array) for name, array in draw().items()}
        tensors["conv"] = tensors["conv"].contiguous(memory_format=torch.channels_last)
        for total in sums:
            total.add(tensors, weight)
    np.testing.assert_equal(*(total.arrays() for total in sums))


@pytest.mark.parametrize("value", [np.nan, np.inf, -(2.0**21)])
def test_a_gpus_sum_remembers_such_a_value_until_it_is_read(value):
    total = DeviceSum({"v": np.ones(1), "w": np.ones(2)}, torch.device("cpu"))
    for last in (value, 1):
        total.add({"v": torch.ones(1), "w": torch.tensor([0.0, last])}, 0.5)
    with pytest.raises(DivergedError, match="w is not finite"):
        total.arrays()
