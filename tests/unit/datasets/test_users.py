import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_settings

from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.utils.errors import InputError

DOMAINS = [
    Domain(name, range(s, s + 200), range(s + 200, s + 260))
    for name, s in zip("abc", (0, 260, 520), strict=True)
]


def users_of(**values):
    return make_users(DOMAINS, make_settings(**values))


def rows(users, split):
    return np.concatenate([getattr(user, split) for user in users]).tolist()


@pytest.mark.parametrize("sizes", ["equal", "dirichlet"])
@given(
    count=st.integers(1, 20),
    val_ratio=st.floats(0.1, 0.8),
    seed=st.integers(0, 2**70),
    concentration=st.sampled_from([1e-6, 0.1, 1, 1e6]),
)
def test_every_image_goes_to_one_user_of_its_domain(sizes, count, val_ratio, seed, concentration):
    shares = {"share_sizes": sizes, "size_concentration": concentration} if sizes != "equal" else {}
    users = users_of(users_per_domain=count, val_ratio=val_ratio, seed=seed, **shares)
    assert all(len(user.train) >= 2 and len(user.val) >= 1 for user in users)
    assert [user.id for user in users] == list(range(3 * count))
    for domain in DOMAINS:
        own = [user for user in users if user.domain == domain.name]
        assert sorted(rows(own, "train") + rows(own, "val")) == list(domain.pool)
        assert sorted(rows(own, "test")) == list(domain.test)
        assert abs(len(rows(own, "val")) - 200 * val_ratio) <= 0.5 + 1e-9
        assert np.ptp([len(user.test) for user in own]) <= 1
        assert sizes == "dirichlet" or np.ptp([len(user.train) for user in own]) <= 1


@pytest.mark.parametrize("concentration", [0.5, 5])
def test_dirichlet_shares_have_the_distributions_variance(concentration):
    values = {"share_sizes": "dirichlet", "size_concentration": concentration}
    sizes = [len(user.train) for seed in range(100) for user in users_of(seed=seed, **values)]
    variance = 0.2 * 0.8 / (5 * concentration + 1)
    assert np.var((np.array(sizes) - 2) / 160) == pytest.approx(variance, rel=0.15)


def test_the_pool_is_the_first_images_under_every_seed():
    for seed in (0, 1):
        users = users_of(pool_images=100, seed=seed)[5:10]
        assert sorted(rows(users, "train") + rows(users, "val")) == list(range(260, 360))


def test_seeds_change_the_shares_but_not_the_test_images():
    first, second = (users_of(seed=seed, max_test=20) for seed in (0, 1))
    assert rows(first, "train") != rows(second, "train")
    assert sorted(rows(first, "test")) == sorted(rows(second, "test"))
    assert len(rows(first, "test")) == 60


@pytest.mark.parametrize(
    ("ratio", "count", "expected"),
    [(0, 5, 0), (0.01, 5, 1), (0.2, 5, 1), (0.5, 5, 3), (0.58, 25, 15), (1, 5, 5)],
)
def test_the_at_share_rounds_to_the_nearest_user(ratio, count, expected):
    assert sum(user.at for user in users_of(at_ratio=ratio, users_per_domain=count)) == 3 * expected


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [("2", "ab"), ("c, a", "ac"), ("all", "abc"), ("up-to-2", "ab"), ("up-to-9", "abc")],
)
def test_at_domains(wanted, expected):
    assert {user.domain for user in users_of(at_domains=wanted) if user.at} == set(expected)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"users_per_domain": 31, "max_val": 30}, "30 is the limit: a has 30 validation images"),
        ({"users_per_domain": 61, "eval_every": 0}, "60 is the limit: a has 60 test images"),
        ({"max_train": 9}, "4 is the limit: a has 9 training images"),
        ({"at_domains": "d"}, "unknown domain 'd'"),
        ({"at_domains": 4}, "the data has 3 domains"),
        ({"users_per_round": 16}, "there are 15 users"),
    ],
)
def test_impossible_users_are_refused(values, message):
    with pytest.raises(InputError, match=message):
        users_of(**values)


@pytest.mark.parametrize(
    ("values", "remedy", "mended"),
    [
        ({"max_train": 9}, "to 4, or raise max_train", {"max_train": 10}),
        ({"max_test": 4}, "to 4, or raise max_test", {"users_per_domain": 4}),
        ({"max_val": 4}, "raise max_val, or set eval_every to 0", {"eval_every": 0}),
        ({"val_ratio": 0.999}, "needs 2; lower val_ratio", {"val_ratio": 0.9}),
        ({"pool_images": 1, "eval_every": 0}, "needs 2; raise pool_images", {"pool_images": 12}),
        ({"users_per_domain": 61}, "or give a more test images", {"users_per_domain": 60}),
    ],
)
def test_too_few_images_name_a_remedy_that_works(values, remedy, mended):
    with pytest.raises(InputError, match=f"{remedy}$"):
        users_of(**values)
    assert users_of(**values | mended)
