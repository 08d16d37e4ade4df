"""Matching an image's channels to a network's inputs by their declared names."""

from collections.abc import Callable, Sequence
from pathlib import Path

from hybridseg.data.case import Case
from hybridseg.data.channel_names import CONTRASTS, canonicalize_name
from hybridseg.errors import UserError

Declaration = tuple[Path, list[str]]
"""A ``dataset.json`` or data list, and the names that it gives to a case's channels in order."""


def is_informative(names: Sequence[str]) -> bool:
    """Return whether ``names`` identify channels, unlike one ``MRI`` or repeated ``nonCT``."""
    canonical = set(map(canonicalize_name, names))
    return len(canonical) > 1 or (len(names) == 1 and canonical <= CONTRASTS.keys())


def match_channels(declared: Sequence[str], expected: Sequence[str]) -> tuple[list[int], bool]:
    """Return the declared index for each expected channel, and whether all names matched.

    Channels without a match fill the remaining inputs in their declared order.
    """
    unused = dict(enumerate(map(canonicalize_name, declared)))
    matches = {}
    for target, name in enumerate(map(canonicalize_name, expected)):
        source = next((index for index, other in unused.items() if other == name), None)
        if source is not None:
            matches[target] = source
            del unused[source]
    matches |= zip(sorted({*range(len(expected))} - matches.keys()), unused, strict=True)
    return [matches[target] for target in range(len(expected))], not unused


class ReorderChannelsd:
    """Load a case, and put its channels into the order of training.

    Args:
        expected: the channel names of the training set.
        find_declaration: returns the names of the channels of a case as it was listed, if any.
        refuse: if False, add a note where the names do not match.
        load: the ``LoadCased`` step.
    """

    def __init__(
        self,
        expected: Sequence[str],
        find_declaration: Callable[[Case], Declaration | None],
        refuse: bool,
        load: Callable[[Case], Case],
    ) -> None:
        self.expected, self.find_declaration = list(expected), find_declaration
        self.refuse, self.load = refuse, load

    def __call__(self, data: Case) -> Case:
        case = self.load(data)
        source, declared = self.find_declaration(data) or (None, [])
        if len(declared) != len(self.expected) or not is_informative(declared):
            return case  # The preprocessing refuses a wrong number of channels.
        order, is_complete = match_channels(declared, self.expected)
        if not is_complete:
            names = f"{', '.join(declared)}, but the model takes {', '.join(self.expected)}."
            if self.refuse:
                raise UserError(
                    f"{case['files']['image']}: {source} names its channels {names} Correct "
                    "channel_names there, or use --refuse_unfamiliar False if they are the same."
                )
            case["notes"] = [*case["notes"], f"Its channels are named {names}"]
        if order == sorted(order) or len(case["original"]) != len(order):
            return case
        arrays = {key: case[key][order] for key in ("original", "display") if key in case}
        return case | arrays | {"image": arrays["original"]}
