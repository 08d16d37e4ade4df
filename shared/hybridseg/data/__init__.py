"""Data sets: their layouts, classes and splits."""

from hybridseg.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    inputs=["find_images"],
    layouts=["LabeledDataset"],
    scored_cases=["list_cases_to_score"],
    splits=["Split"],
)
