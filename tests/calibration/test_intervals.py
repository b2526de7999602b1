import numpy as np
import pytest
from mapie.regression import SplitConformalRegressor
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression

from dre_jax import UserError
from dre_jax.calibration import (
    fit_conformal,
    fit_intervals,
    load_conformal,
    load_intervals,
)
from tests.helpers import ensemble_logits


def draw(random, examples, spread_tells=True):
    """Five members that differ far less than they err."""
    noise = np.exp(random.normal(size=examples))
    spread = 0.1 * (noise if spread_tells else random.permutation(noise))
    return spread * random.normal(size=(5, examples)), noise * random.normal(size=examples)


def coverage_and_width(intervals, predictions, targets):
    low, high = intervals.predict_intervals(predictions)
    return np.mean((low <= targets) & (targets <= high)), np.mean(high - low)


@pytest.mark.parametrize(("examples", "expected"), [(19, 18 / 20), (120, 55 / 61)])
def test_the_promised_share_is_covered(examples, expected):
    random = np.random.default_rng(0)
    covered = [
        coverage_and_width(fit_intervals(*draw(random, examples)), *draw(random, 200))[0]
        for _ in range(600)
    ]
    assert abs(np.mean(covered) - expected) < 3 * np.std(covered) / np.sqrt(len(covered))


@pytest.mark.parametrize(("spread_tells", "most"), [(True, 0.85), (False, 1.1)])
def test_the_width_follows_the_spread_only_where_that_narrows_it(spread_tells, most):
    random = np.random.default_rng(0)
    fitting, test = (draw(random, 5000, spread_tells) for _ in range(2))
    constant = 2 * np.quantile(abs(test[1] - test[0].mean(axis=0)), 0.9)
    assert coverage_and_width(fit_intervals(*fitting), *test)[1] < most * constant


def test_one_member_gets_mapies_intervals():
    x, y = np.random.default_rng(0).normal(size=(2, 209, 1))
    model = LinearRegression().fit(x[:10], y[:10, 0])
    mapie = SplitConformalRegressor(model, 0.9).conformalize(x[10:], y[10:, 0])
    ours = fit_intervals(model.predict(x[10:])[None, :, None], y[10:])
    found = np.column_stack(ours.predict_intervals(model.predict(x)[None]))
    assert_allclose(found, mapie.predict_interval(x)[1][..., 0])


@pytest.mark.parametrize("examples", [5, 300])
def test_intervals_and_sets_are_saved_whole_even_when_they_are_unbounded(tmp_path, examples):
    intervals = fit_intervals(*draw(np.random.default_rng(0), examples))
    sets = fit_conformal(*ensemble_logits(examples=examples), calibrator="shrunk_ts")
    assert np.isinf(intervals.limit) == np.isinf(sets.limits["threshold"]) == (examples == 5)
    for fitted, load, other in (
        (intervals, load_intervals, load_conformal),
        (sets, load_conformal, load_intervals),
    ):
        fitted.save(tmp_path / "saved.json")
        assert load(tmp_path / "saved.json") == fitted
        with pytest.raises(UserError, match="is not a file of Conformal"):
            other(tmp_path / "saved.json")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((np.zeros((20, 3)), np.zeros(20)), r"shape \(20, 3\), but there are 20 targets"),
        ((np.zeros(20), np.zeros(20)), r"shape \(members, examples\)"),
        ((np.zeros((3, 20, 2)), np.zeros((20, 2))), r"got \(3, 20, 2\)"),
        (([[0, 1]], [0, np.nan]), "targets has NaN"),
        (([[0, 1]], ["a", "b"]), "targets must hold numbers"),
        (([[0, 1]], [0, 1], 90), "coverage must be"),
    ],
)
def test_mistakes_are_named(arguments, cause):
    with pytest.raises(UserError, match=cause):
        fit_intervals(*arguments)


def test_other_members_than_were_fitted_are_refused():
    with pytest.raises(UserError, match="fitted for 3 members"):
        fit_intervals(np.zeros((3, 20)), np.ones(20)).predict_intervals(np.zeros((20, 3)))
