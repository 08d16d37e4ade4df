"""Selecting the cases of a data set that an evaluation scores."""

from hybridseg.data.case import Case
from hybridseg.data.layouts import LabeledDataset
from hybridseg.errors import UserError, format_list


def list_cases_to_score(dataset: LabeledDataset) -> list[Case]:
    dataset.warn_of_unused_files()
    return list_labeled_cases(dataset)


def list_labeled_cases(dataset: LabeledDataset) -> list[Case]:
    """Return a data set's test part where it has one, and otherwise all of it."""
    parts = ["test"] if "test" in dataset.parts else ["train", "validation"]
    cases = dataset.get_cases(*parts)
    if unlabeled := [case["id"] for case in cases if "label" not in case]:
        heading = f"{dataset.root}: these images have no label; --skip_unlabeled leaves them out"
        raise UserError(format_list(heading, unlabeled))
    return cases
