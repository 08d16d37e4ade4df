"""The tables and overlays that compare networks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from hybridseg.data.case import Case
from hybridseg.data.inputs import REPORT
from hybridseg.errors import UserError
from hybridseg.inference.manifest import OutputManifest
from hybridseg.io.atomic import format_json
from hybridseg.metrics.paired import PERFECT, PairedComparison, Result
from hybridseg.metrics.statistics import CONFIDENCE, Estimate
from hybridseg.reports.overlays import ERROR_COLORS, to_data_url, to_jpeg_data_url
from hybridseg.reports.pages import render_template, write_report
from hybridseg.reports.plots import plot_intervals
from hybridseg.reports.tables import write_csv
from hybridseg.reports.views import View

MIN_PATIENT_COUNT = 10
CAUTION = (
    "These are too few patients to trust intervals or tests. Where the data has no test part, "
    "--fold each scores all of them."
)
TEST_COLUMNS = ("metric", "first", "second", "difference", "low", "high", "p", "p_corrected")
# The output files, each with the text that identifies it as hybridseg's.
OUTPUTS = {
    REPORT: "<title>hybridseg: Comparison of",
    "comparison.json": '"settings": {',
    "networks.csv": "network,dice,",
    "patients.csv": "network,patient,",
    "tests.csv": ",".join(TEST_COLUMNS),
}


def get_manifest(output_directory: Path) -> OutputManifest:
    return OutputManifest(output_directory, "comparison")


class Gallery:
    """Renders every case into a scratch directory, as the selection depends on all scores."""

    def __init__(self, scratch: Path, embed_burned_in: bool = False) -> None:
        self._scratch, self.embed_burned_in = scratch, embed_burned_in
        self._is_withheld: dict[str, bool] = {}
        self._files: dict[tuple[str, str | None], Path] = {}
        self._dice: dict[str, dict[str, float | None]] = defaultdict(dict)

    def add(self, network: str, case: Case) -> None:
        view = View(case, case["label"], self.embed_burned_in)  # The same slices for every network.
        self._is_withheld[case["id"]] = view.is_withheld
        if case["id"] not in self._dice:
            self._store_image(
                (case["id"], None), to_jpeg_data_url(view.draw_classes(case["label"]))
            )
        self._store_image((case["id"], network), to_jpeg_data_url(view.draw_errors(case)))
        self._dice[case["id"]][network] = case["dice"]

    def _store_image(self, key: tuple[str, str | None], data_url: str) -> None:
        self._files[key] = self._scratch / str(len(self._files))
        self._files[key].write_text(data_url)

    def select_cases(self) -> list[dict[str, Any]]:
        """Return the cases with the median Dice, the widest Dice range and the lowest Dice."""
        defined_dice = {
            case: [d for d in dice.values() if d is not None] for case, dice in self._dice.items()
        }
        ranked = sorted(
            (case for case in defined_dice if defined_dice[case]),
            key=lambda c: np.mean(defined_dice[c]),
        )
        titles = {
            ranked[len(ranked) // 2]: "The median case",
            max(
                ranked, key=lambda case: np.ptp(defined_dice[case])
            ): "Where the networks differ most",
            ranked[0]: "The hardest case",
        }
        return [
            {
                "title": title,
                "id": case,
                "is_withheld": self._is_withheld[case],
                "label": self._files[case, None].read_text(),
                "masks": [
                    (name, dice, self._files[case, name].read_text())
                    for name, dice in self._dice[case].items()
                ],
            }
            for case, title in titles.items()
        ]


def write(
    directory: Path,
    results: Mapping[str, Result],
    costs: Mapping[str, Mapping[str, float]],
    facts: Mapping[str, Any],
    gallery: Gallery,
    failures: Sequence[str],
) -> str:
    """Write all files, with the best Dice first. Returns the main table, as Markdown."""
    if not (unsorted := PairedComparison(results)).patients:
        raise UserError(
            "No scored label or mask has any structure, so there is nothing to compare."
        )
    names = sorted(results, key=lambda name: -unsorted.estimate(name, "dice").mean)
    paired = PairedComparison({name: results[name] for name in names})
    scores = {name: {metric: paired.estimate(name, metric) for metric in PERFECT} for name in names}
    rows = {
        name: {
            f"{metric}{end}": value
            for metric, estimate in scores[name].items()
            for end, value in zip(("", "_low", "_high"), estimate, strict=False)
        }
        | dict(costs[name])
        for name in names
    }
    tests = paired.run_tests()
    lines = [(*test[:3], *test.difference, test.corrected) for test in tests]
    facts = {**facts, "patients": len(paired.patients), "failed": list(failures)}
    summary = {"networks": rows, "tests": [dict(zip(TEST_COLUMNS, t, strict=True)) for t in lines]}
    manifest = get_manifest(directory)
    manifest.write_text("comparison.json", format_json(facts | summary))
    write_csv(manifest, "tests.csv", TEST_COLUMNS, lines)
    write_csv(
        manifest,
        "networks.csv",
        ("network", *rows[names[0]]),
        ((name, *row.values()) for name, row in rows.items()),
    )
    write_csv(
        manifest,
        "patients.csv",
        ("network", "patient", *PERFECT),
        (
            (name, *patient)
            for name in names
            for patient in zip(paired.patients, *paired.scores[name].values(), strict=True)
        ),
    )
    values: dict[str, Any] = {"facts": facts, "scores": scores, "costs": costs, "tests": tests}
    values |= {"perfect": PERFECT, "level": 1 - CONFIDENCE}
    values["caution"] = CAUTION * (len(paired.patients) < MIN_PATIENT_COUNT)
    if "paper" in facts:
        values["setup"] = _describe_setup(facts, costs)
        values["dice_differences"] = _estimate_dice_differences(paired, facts["paper"]["rows"])
    write_report(
        manifest,
        "comparison.html",
        plot=to_data_url(
            plot_intervals({n: (scores[n]["dice"], paired.scores[n]["dice"]) for n in names}), "png"
        ),
        shown=gallery.select_cases(),
        legend=ERROR_COLORS,
        notes=[values["caution"]] if values["caution"] else [],
        failures=failures,
        **values,
    )
    return render_template("comparison.md", **values)


def _describe_setup(
    facts: Mapping[str, Any], costs: Mapping[str, Mapping[str, float]]
) -> dict[str, str]:
    """Return the data, size and schedule of the comparison, to show beside the paper's."""
    settings = facts["settings"]

    def format_range(key: str) -> str:
        values = [cost[key] for cost in costs.values()]
        return " to ".join(f"{value:,}" for value in sorted({min(values), max(values)}))

    weights = "ImageNet weights where they exist" if facts["pretrained"] else "random weights"
    return {
        "data": f"{facts['training_cases']} cases for training and validation, with fold "
        f"{settings['fold']}; {facts['cases']} scored. Classes: {', '.join(facts['classes'])}",
        "size": f"{format_range('parameters')} parameters; patches of "
        + "×".join(map(str, settings["patch_size"])),
        "schedule": f"{format_range('steps')} steps of {settings['batch_size']} patches, with the "
        f"{settings['recipe']} recipe of {settings['bundle']}, from {weights}",
    }


def _estimate_dice_differences(
    paired: PairedComparison, rows: Mapping[str, Mapping[str, Any]]
) -> dict[tuple[str, str], Estimate]:
    """Return each row's Dice minus its reference's, by both names, where both were scored."""
    dice = {name: scores["dice"] for name, scores in paired.scores.items()}
    return {
        (name, reference): Estimate.from_samples(np.subtract(dice[name], dice[reference]))
        for name, row in rows.items()
        if name in dice and (reference := row["reference"]) in dice
    }
