import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import make_settings

from fedrbn_ray.datasets.dataset import Domain
from fedrbn_ray.datasets.label_skew import owners
from fedrbn_ray.datasets.users import make_users
from fedrbn_ray.utils.errors import InputError

LABELS = np.arange(1200) % 10
DOMAINS = [Domain("a", range(1000), range(1000, 1200))]


def users_of(**values):
    return make_users(DOMAINS, make_settings(**values), LABELS)


def counts(users):
    return np.array([np.bincount(LABELS[user.train], minlength=10) for user in users])


def check_only_training_images_change_hands(skewed, even):
    assert sorted(np.concatenate([u.train for u in skewed])) == sorted(
        np.concatenate([u.train for u in even])
    )
    for ours, theirs in zip(skewed, even, strict=True):
        assert len(ours.train) >= 2
        assert (ours.val.tolist(), ours.test.tolist()) == (
            theirs.val.tolist(),
            theirs.test.tolist(),
        )


@given(st.integers(1, 150), st.floats(1e-4, 1e3), st.integers(0, 99))
def test_dirichlet_deals_every_image_once(users, concentration, seed):
    common = {"users_per_domain": users, "seed": seed}
    skewed = users_of(label_skew="dirichlet", label_concentration=concentration, **common)
    check_only_training_images_change_hands(skewed, users_of(**common))


@pytest.mark.parametrize("concentration", [0.1, 1, 10])
def test_a_classs_shares_have_the_dirichlet_variance(concentration):
    values = {"label_skew": "dirichlet", "label_concentration": concentration}
    tables = [counts(users_of(seed=seed, **values)) for seed in range(40)]
    variance = np.var([table / table.sum(0) for table in tables])
    assert variance == pytest.approx(0.2 * 0.8 / (5 * concentration + 1), rel=0.12)


@given(st.integers(5, 30), st.integers(2, 10), st.integers(0, 99))
def test_every_user_has_just_so_many_classes_and_every_class_as_many_users(users, classes, seed):
    common = {"users_per_domain": users, "seed": seed}
    skewed = users_of(label_skew="classes", classes_per_user=classes, **common)
    check_only_training_images_change_hands(skewed, users_of(**common))
    holds = counts(skewed) > 0
    assert set(holds.sum(1)) == {classes} and np.ptp(holds.sum(0)) <= 1


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"classes_per_user": 1}, "must be 2 to 10"),
        ({"classes_per_user": 11}, "must be 2 to 10"),
        ({"classes_per_user": 1, "users_per_domain": 20, "max_train": 40}, "needs 2"),
        ({"share_sizes": "dirichlet"}, "leave share_sizes equal"),
    ],
)
def test_a_skew_that_cannot_be_had_is_refused(values, message):
    with pytest.raises(InputError, match=message):
        users_of(label_skew="classes", **values)


def test_calfats_cap_gives_a_full_user_no_more_classes():
    labels = np.arange(5000) % 10

    def counts(skew, seed):
        settings = make_settings(label_skew=skew, label_concentration=0.1, seed=seed)
        owner = owners("d", labels, settings, 2)
        return np.array([np.bincount(labels[owner == k], minlength=10) for k in range(5)])

    capped, free = (
        np.array([counts(skew, n) for n in range(50)]) for skew in ("dirichlet-capped", "dirichlet")
    )
    assert not capped[capped.cumsum(2) - capped >= 1000].any()
    assert free[free.cumsum(2) - free >= 1000].any()
    # Of 50,000 images, the largest user of CalFAT's code has about 13,300.
    assert 10 * capped.sum(2).max(1).mean() == pytest.approx(13_300, rel=0.03)
