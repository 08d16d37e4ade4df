"""Merging classes that are trained and scored as one, such as the two kidneys."""

from collections.abc import Mapping

from numpy.typing import NDArray

from hybridseg.data.classes import Labels
from hybridseg.errors import UserError

EXAMPLE = "{'kidneys': {'2': 'right kidney', '3': 'left kidney'}}"


class Pairs:
    """Maps each merged class's name to the labels of its members.

    A merged class takes its lowest member id, so a class merged with id 0 becomes background.

    Example:
        >>> pairs = Pairs({"kidneys": {"2": "right kidney", "3": "left kidney"}})
        >>> pairs.merge_labels({"0": "background", "2": "right kidney", "3": "left kidney"})
        {'0': 'background', '2': 'kidneys'}
    """

    def __init__(self, pairs: Mapping[str, Labels] | None) -> None:
        try:
            self.members = {
                str(name): dict(
                    sorted((int(key), str(member_name)) for key, member_name in members.items())
                )
                for name, members in (pairs or {}).items()
            }
        except AttributeError, ValueError:
            self.members = {"": {}}
        ids = [key for members in self.members.values() for key in members]
        has_too_few_members = any(len(members) < 2 for members in self.members.values())
        if has_too_few_members or len(set(ids)) < len(ids) or min(ids, default=0) < 0:
            raise UserError(f'--pairs must be "{{}}" or like "{EXAMPLE}", not {pairs}.')

    def __bool__(self) -> bool:
        return bool(self.members)

    def matches_labels(self, labels: Labels | None, *, related: bool = False) -> bool:
        """Return whether ``labels`` have every pair's ids and names, separate or merged.

        All labels have a background, so it counts as a merged pair only if ``related`` is true.
        """
        names_by_id = {int(key): name.casefold() for key, name in (labels or {}).items()}
        names_by_id.setdefault(0, "background")
        for name, members in self.members.items():
            actual = {key: names_by_id[key] for key in members if key in names_by_id}
            separate = {key: member_name.casefold() for key, member_name in members.items()}
            is_joined = actual == {min(members): name.casefold()} and (related or 0 not in members)
            if actual != separate and not is_joined:
                return False
        return True

    def rename_members(self, labels: Labels) -> dict[str, str]:
        """Return ``labels`` with each member named after its pair."""
        joint = {str(key): name for name, members in self.members.items() for key in members}
        return {str(key): name for key, name in labels.items()} | joint

    def merge_labels(self, labels: Labels) -> dict[str, str]:
        dropped = {str(key) for members in self.members.values() for key in list(members)[1:]}
        return {
            key: name for key, name in self.rename_members(labels).items() if key not in dropped
        }

    def merge_mask(self, mask: NDArray) -> None:
        """Replace each member's id in ``mask`` with its pair's id, in place."""
        for first, *others in self.members.values():
            for other in others:
                mask[mask == other] = first

    def format_sentences(self) -> list[str]:
        return [
            f"Ids {', '.join(map(str, others))} and {last} count as one class, {name}."
            for name, (*others, last) in self.members.items()
        ]
