"""The report of ``verify_dataset``: the summary, and a few labels over their images."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hybridseg.data.case import Case
from hybridseg.data.inputs import REPORT
from hybridseg.inference.manifest import OutputManifest
from hybridseg.integrity.summary import COLUMNS, DatasetSummary
from hybridseg.io.masks import get_class_color
from hybridseg.reports.overlays import to_jpeg_data_url
from hybridseg.reports.pages import write_report
from hybridseg.reports.views import View

OUTPUTS = {REPORT: "<title>hybridseg: Data set of"}
OVERLAY_COUNT = 6


def write_dataset_report(
    manifest: OutputManifest,
    summary: DatasetSummary,
    load: Callable[[Case], Case],
    warnings: Sequence[str],
) -> None:
    classes = summary.classes

    def create_entry(case: Case) -> dict[str, Any]:
        loaded = load(case)
        ids = classes.to_ids(classes.to_indices(loaded["label"], case["label"]))
        view = View(loaded, ids)
        return {
            "id": case["id"],
            "label": loaded["files"]["label"].name,
            "overlay": to_jpeg_data_url(view.draw_classes(ids)),
            "is_volume": "geometry" in loaded,
            "is_withheld": view.is_withheld,
        }

    write_report(
        manifest,
        "dataset.html",
        count=sum(map(len, summary.parts.values())),
        lines=summary.format_lines(),
        columns=COLUMNS,
        rows=summary.format_class_rows(),
        legend={
            name: get_class_color(class_id)
            for class_id, name in zip(classes.ids[1:], classes.names[1:], strict=True)
        },
        entries=list(map(create_entry, select_overlay_cases(summary))),
        failures=[],
        notes=warnings,
    )


def select_overlay_cases(summary: DatasetSummary) -> list[Case]:
    """Return cases that show each class, the rarest first, and then evenly spaced ones."""
    selected: dict[str, Case] = {}
    for sizes in sorted(filter(None, summary.class_sizes.values()), key=len):
        if not any(size.case["id"] in selected for size in sizes):
            largest = max(sizes, key=lambda size: size.voxel_count).case
            selected[largest["id"]] = largest
    for index in np.linspace(0, len(summary.cases) - 1, OVERLAY_COUNT).round().astype(int):
        selected.setdefault(summary.cases[index]["id"], summary.cases[index])
    return list(selected.values())[:OVERLAY_COUNT]
