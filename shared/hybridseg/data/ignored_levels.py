"""Deciding which stored values of a data set's masks mean "not annotated"."""

from collections.abc import Collection

from hybridseg.io.mask_encoding import MaskEncoding


def select_ignored_levels(
    levels: Collection[int],
    declaration: MaskEncoding | None,
    previous: MaskEncoding | None,
    ignore_index: int | None,
) -> set[int]:
    """Return the levels to ignore besides those that ``declaration`` ignores.

    A level that ``previous`` ignores stays ignored only if the masks use it in the same way: it is
    no declared class, and there is other foreground. So 255 stays the class of binary masks.

    Args:
        levels: all that the masks hold.
        previous: the encoding of the labels that the model was trained on.
        ignore_index: the value of ``--ignore_index``.
    """
    declared = declaration.ids.keys() if declaration else set[int]()
    selected = set() if ignore_index is None else {ignore_index}
    if previous is None or not {*levels} - {0, *previous.ignored}:
        return selected
    inherited = {*previous.ignored} & {*levels} - declared
    if declaration is None:
        inherited = inherited - {0} if {*levels} - selected <= previous.ids.keys() else set()
    return selected | inherited
