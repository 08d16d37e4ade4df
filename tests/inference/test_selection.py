"""The rules that labels admit, the scores of candidates, and the tests of their gains."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from hybridseg.data.classes import Classes
from hybridseg.inference import candidate_scores
from hybridseg.inference.candidate_scores import Candidate, CaseScores, SearchSpace
from hybridseg.inference.selection import select_steps
from hybridseg.inference.windows import WindowInferer
from hybridseg.io.geometry import Geometry
from hybridseg.metrics.accumulator import MetricAccumulator
from hybridseg.planning.topology import AdmissibleRules, find_admissible_rules, measure_topology
from hybridseg.transforms import CleanMaskd, Preprocessd, RestoreMaskd
from hybridseg.transforms.clean_mask import CleanupRule

LABELS = {"0": "background", "1": "lesion"}
KEEP_LARGEST = CleanupRule(keep_largest=1)
SPACE = SearchSpace(
    LABELS, False, [0.5, 0.4], [True, False], [[0]], {1: AdmissibleRules((KEEP_LARGEST,), False, 9)}
)


def draw_label(second_size=0, hole_size=0):
    label = np.zeros((64, 64), np.uint8)
    label[:30, :30] = 1
    label[40 : 40 + second_size, 40 : 40 + second_size] = 1
    label[9 : 9 + hole_size, 9 : 9 + hole_size] = 0
    return label


def find_rules(labels, patient_count=99):
    cases = [
        {"patient": index % patient_count, "label": Path("a.png"), "label_values": [0, 1]}
        | {"topology": measure_topology(label, 1.0)}
        for index, label in enumerate(labels)
    ]
    return find_admissible_rules(cases, Classes(LABELS))[1]


@pytest.mark.parametrize(
    ("labels", "kept_count"),
    [
        ([draw_label()] * 30, 1),
        ([draw_label()] * 29 + [draw_label(2, 2)], 1),
        ([draw_label()] * 29 + [draw_label(3)], 0),
        ([draw_label(2)] * 20 + [draw_label()] * 10, 2),
        ([draw_label(20)] * 29 + [draw_label()], 2),
        ([draw_label()] * 29, 0),
    ],
    ids=["single", "noise", "second_lesion", "usual_specks", "kidneys", "too_few"],
)
def test_labels_alone_limit_the_component_count(labels, kept_count):
    assert find_rules(labels).get_unvalidated_rule() == CleanupRule(keep_largest=kept_count)


def test_admissible_rules_preserve_every_label():
    labels = [draw_label()] * 8 + [draw_label(8), draw_label(hole_size=3), 0 * draw_label()]
    rules = find_rules(labels)
    assert rules.removals[1:] == (CleanupRule(min_fraction=0.02), CleanupRule(min_size=32))
    assert (rules.fills_holes, find_rules(labels[:9]).fills_holes) == (False, True)
    assert find_rules(labels, patient_count=7) == AdmissibleRules()


def select_with_gains(gains, patient_count=99, space=SPACE, **change):
    """Select from cases in which only the ``change`` of a candidate affects the Dice."""
    candidates = [
        Candidate(1, is_mirrored, threshold, rule)
        for is_mirrored in (True, False)
        for threshold in (0.5, 0.4)
        for rule in (CleanupRule(), KEEP_LARGEST)
    ]
    scores = [
        CaseScores(
            str(index),
            str(index % patient_count),
            {c: 0.5 + gain * (c._replace(**change) == c) for c in candidates},
        )
        for index, gain in enumerate(gains)
    ]
    return select_steps(space, scores)


@pytest.mark.parametrize(
    ("gains", "patient_count", "is_selected"),
    [
        ([0.02, 0.03, 0.04], 3, True),
        ([0.02, 0.03, 0.04] * 9, 2, False),
        ([0.4] + [0] * 39, 40, False),
        ([0.1, 0.1, 0.1, -0.25] + [0] * 9, 13, False),
        ([1e-4] * 40, 40, False),
    ],
    ids=["consistent", "two_patients", "one_outlier", "noise", "negligible"],
)
def test_step_needs_a_significant_gain(gains, patient_count, is_selected):
    selection = select_with_gains(gains, patient_count, rule=KEEP_LARGEST)
    assert selection.rules == ({"1": {"keep_largest": 1}} if is_selected else {})


def test_threshold_needs_more_evidence_than_cleanup():
    assert not select_with_gains([0.02, 0.03, 0.04], threshold=0.4).thresholds
    selection = select_with_gains([0.02, 0.03, 0.04] * 2, threshold=0.4)
    assert (selection.thresholds, selection.dice_after) == ({"1": 0.4}, 0.53)


@pytest.mark.parametrize(
    ("gains", "changes"),
    [([0.01] * 5, (None, True)), ([0] * 5, (False, None)), ([0.1, -0.1] * 3, (None, None))],
)
def test_mirroring_changes_only_with_evidence(gains, changes):
    spaces = SPACE, replace(SPACE, mirror_settings=[False, True])
    selections = (select_with_gains(gains, space=space, is_mirrored=True) for space in spaces)
    assert tuple(selection.is_mirrored for selection in selections) == changes


@pytest.mark.parametrize("max_logit_count", [2**26, 0], ids=["logits", "slabs"])
def test_candidate_scores_equal_those_of_the_written_pipeline(max_logit_count, monkeypatch):
    monkeypatch.setattr(candidate_scores, "MAX_LOGIT_COUNT", max_logit_count)
    labels, rng = LABELS | {"2": "organ"}, np.random.default_rng(0)
    label = rng.integers(0, 3, (12, 10, 8)).astype(np.uint8)
    case = {"image": rng.normal(size=(1, *label.shape)), "notes": [], "label": label}
    case |= {"geometry": Geometry(label.shape, np.diag([2.0, 1, 1, 1]), None)}
    case |= {"files": dict.fromkeys(("image", "label"), Path("a.nii")), "region": label < 9}
    case["region"][:3] = False
    case, network = Preprocessd()(case), torch.nn.Conv3d(1, 3, 3, padding=1)
    rules = AdmissibleRules((KEEP_LARGEST, CleanupRule(min_size=5)), fills_holes=True)
    space = replace(SPACE, labels=labels, thresholds=[0.5, 0.75], rules={1: rules, 2: rules})
    scores = space.score_case(case, WindowInferer((8, 8, 8), precision="fp32"), network)
    assert len(scores) == 24 * (2 if max_logit_count else 1)
    assert len(set(scores.values())) > len(scores) / 4
    for (index, is_mirrored, threshold, rule), dice in scores.items():
        inferer = WindowInferer((8, 8, 8), mirrors=[[], [0]][: 1 + is_mirrored], precision="fp32")
        logits = inferer(case["image"][None], network)[0]
        restored = RestoreMaskd(labels, {str(index): threshold})(case | {"pred": logits})
        mask = CleanMaskd(labels, {str(index): rule.to_json()})(restored)["pred"]
        accumulator = MetricAccumulator([*labels.values()], distances=False)
        assert accumulator.add("a", mask, label, case["region"])[index - 1].scores["dice"] == dice
