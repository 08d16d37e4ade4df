import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from hybridseg.metrics.accumulator import Row
from hybridseg.metrics.paired import PERFECT, PairedComparison, Result
from hybridseg.metrics.statistics import Estimate, adjust_holm, evaluate_ranking


@given(seed=st.integers(0, 999), count=st.integers(2, 40))
def test_estimate_matches_scipy_paired_t_test(seed, count):
    first, second = np.random.default_rng(seed).random((2, count))
    expected, actual = stats.ttest_rel(first, second), Estimate.from_samples(first - second)
    assert actual[1:] == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_constant_samples_have_no_interval():
    assert Estimate.from_samples([0.3]) == (0.3, None, None, None)
    assert Estimate.from_samples([0, 0, 0]) == (0, None, None, 1)
    assert Estimate.from_samples([1, 1]) == (1, None, None, None)


@given(st.lists(st.floats(0, 1), max_size=8), st.floats(0.001, 0.5))
def test_holm_adjustment_matches_the_step_down_procedure(p_values, level):
    rejected = set()
    for step, index in enumerate(np.argsort(p_values)):
        if p_values[index] * (len(p_values) - step) >= level:
            break
        rejected.add(index)
    assert {index for index, p in enumerate(adjust_holm(p_values)) if p < level} == rejected


def create_result(*cases):
    """Return a result from (patient, Dice) pairs. None is a correctly absent class."""
    result = Result()
    for number, (patient, dice) in enumerate(cases):
        outcome = "absent" if dice is None else "found"
        result.add(patient, [Row(str(number), "a", outcome, dict.fromkeys(PERFECT, dice))])
    return result


def test_patients_count_once_and_false_positives_are_paired():
    paired = PairedComparison(
        {
            "careful": create_result(("p", 0.8), ("p", 0.6), ("q", None), ("r", None), ("s", 0.9)),
            "eager": create_result(("p", 0.8), ("p", 0.8), ("q", 0.0), ("r", None), ("s", 0.9)),
        }
    )
    assert paired.patients == ["p", "q", "s"]
    assert paired.scores["careful"]["dice"] == pytest.approx([0.7, 1, 0.9])
    assert paired.scores["careful"]["hd95"][1] == 0
    assert paired.estimate("eager", "dice")[1:3] == (0, 1)
    tests = paired.run_tests()
    assert tests[0].difference.mean == pytest.approx(0.3)
    assert [test.corrected for test in tests] == adjust_holm([test.difference.p for test in tests])


def test_evaluate_ranking_scores_uncertainty_against_dice():
    dice = np.linspace(0.5, 0.95, 10)
    assert evaluate_ranking(1 - dice, dice) == pytest.approx(
        {"spearman": 1, "worst": 2, "found": 2, "dice_of_first": 0.525, "dice_of_rest": 0.775}
    )
    assert evaluate_ranking(dice, dice)["found"] == 0
    assert evaluate_ranking(np.ones(10), dice) is evaluate_ranking(dice[:9], dice[:9]) is None
