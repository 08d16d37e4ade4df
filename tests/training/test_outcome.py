import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hybridseg.reports.markdown import escape_markdown
from hybridseg.training.outcome import TrainingOutcome, estimate_required_minutes


@pytest.mark.parametrize(
    ("dice", "steps", "inherited", "failed", "warning"),
    [
        (0.15, 127, 0, True, r"Dice is 0\.1500.*127 of the 2,500 planned steps.*--max_minutes 40"),
        (0.15, 2500, 0, True, "check the labels"),
        (0.15, 127, 2500, True, "127 of the 2,500 planned steps"),
        (0.9, 127, 0, False, "^Training got 127 of the 2,500 planned steps"),
        (0.9, 2000, 0, False, None),
        (None, 127, 0, True, "not validated.*127 of the 2,500.*--max_minutes 40"),
        (None, 127, 2500, False, None),
        (None, 2500, 0, False, None),
    ],
)
def test_outcome_depends_on_dice_and_else_on_steps(dice, steps, inherited, failed, warning):
    written = TrainingOutcome(dice, {}, steps, inherited, 2500, 40)
    scores = {} if dice is None else {"val_dice": dice}
    outcome = TrainingOutcome.from_metadata(written.to_metadata() | {"eval_metrics": scores})
    assert outcome == written
    assert outcome.failed == failed == (outcome.format_failure() is not None)
    actual = outcome.format_training_warning()
    assert re.search(warning, actual) if warning else actual is None


def test_runs_without_a_recorded_outcome_are_judged_by_their_scores():
    assert TrainingOutcome.from_metadata({"eval_metrics": {"val_dice": 0.1}}).failed
    shipped = TrainingOutcome.from_metadata({"eval_metrics": {"drive_pooled_dice": 0.8324}})
    assert not shipped.failed
    assert re.match(r"No validation Dice .* 0\.8324 \(drive", shipped.format_score())


def test_required_minutes_count_the_setup_once():
    assert estimate_required_minutes(3, 100, 2500, seconds_per_step=0.6) == 27


@given(st.text("*_`[]()!<>&|\\~$#:/w.\n a1é肝"))
def test_escaped_markdown_decodes_to_the_text_and_has_no_syntax(text):
    escaped = escape_markdown(text)
    assert html.unescape(escaped) == text
    assert not re.search(r"[*`\[\]<>|\\~$&\n]|\b_|_\b", re.sub(r"&#\d+;", " ", escaped))
