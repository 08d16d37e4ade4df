"""The base class of the transforms that work on a whole case."""

from monai.transforms import Transform


class CaseTransform(Transform):
    """A step that takes a ``Case`` as it is. Any other step is wrapped in an ``ExternalStep``.

    Attributes:
        creates_grid: whether the step brings ``image`` onto the network's grid, and sets ``grid``.
    """

    creates_grid = False
