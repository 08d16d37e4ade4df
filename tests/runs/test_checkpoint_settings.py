"""A checkpoint resumes under a bundle that has gained keys, unless the user has set them."""

import pytest

from hybridseg.errors import UserError
from hybridseg.io.weights import save_tensors
from hybridseg.runs.checkpoints import Checkpoints
from hybridseg.runs.layout import CHECKPOINT
from hybridseg.runs.migration import FORMAT

STORED = {"seed": 0, "steps": [{"size": 1}]}
NEWER = {"seed": 0, "steps": [{"size": 1, "added": True}], "added": 3}


def load_state(directory, settings, overridden=()):
    content = {"format": FORMAT, "settings": STORED, "trainer": {"step": 7}}
    save_tensors(directory / CHECKPOINT, content)
    return Checkpoints(directory, settings, set(), overridden=overridden).load_trainer_state()


def test_added_keys_and_arguments_are_ignored(tmp_path):
    assert load_state(tmp_path, NEWER) == {"step": 7}


@pytest.mark.parametrize(
    ("settings", "overridden"),
    [(NEWER, {"added"}), (NEWER, {"steps"}), (NEWER | {"seed": 1}, ()), ({"seed": 0}, ())],
)
def test_overridden_changed_or_removed_keys_are_refused(tmp_path, settings, overridden):
    with pytest.raises(UserError, match="other settings"):
        load_state(tmp_path, settings, overridden)
