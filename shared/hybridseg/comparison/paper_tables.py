"""The papers' tables as named lists of networks. Each paper has a file in ``papers/``."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

from hybridseg.comparison.candidates import Candidate
from hybridseg.errors import UserError, suggest_match

PAPERS = Path(__file__).with_name("papers")
METRICS = {
    "dice": ("Dice", "mean", "dice"),
    "f1": ("F1", "pooled", "dice"),
    "mpa": ("MPA", "mean", "mpa"),
}
"""The title of each paper's metric, and its two keys in ``metrics.json``."""


@dataclass(frozen=True)
class Row:
    """One row of a paper's table. It has either ``network`` or ``absent``.

    Attributes:
        network: the text for ``Candidate.parse``.
        absent: the reason that the row cannot be run.
        reference: the row that it is compared with, if not the table's.
        score: the paper's figure, in percent.
        difference: the paper's score minus that of ``reference``, where it gives only that.
        claim: what the paper says in words, relative to ``reference``.
        flags: the training flags of this row alone.
    """

    network: str | None = None
    absent: str | None = None
    reference: str | None = None
    score: float | None = None
    difference: float | None = None
    claim: str | None = None
    flags: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class PaperTable:
    """The rows of one or more of a paper's tables, and the paper's experimental setup.

    Attributes:
        source: the numbers of the tables in the paper.
        metric: a key of ``METRICS``.
        reference: the row that the others are compared with.
        bundle: the default pipeline. None is nnWNet's for the data.
        flags: default training flags, for a bundle that has them.
    """

    name: str
    citation: str
    source: str
    note: str
    data: str
    size: str
    schedule: str
    metric: str
    reference: str
    rows: dict[str, Row]
    bundle: str | None = None
    flags: dict[str, Any] = field(default_factory=dict)

    def build_candidates(self, row_names: Sequence[str] = ()) -> list[Candidate]:
        """Return the candidates of ``row_names``, or by default of all rows that can be run."""
        candidates = []
        for name in row_names or [name for name, row in self.rows.items() if row.network]:
            if (row := self.rows.get(name)) is None:
                raise UserError(
                    f"--rows must be some of {', '.join(self.rows)}, not {name}."
                    + suggest_match(name, self.rows)
                )
            if row.network is None:
                raise UserError(f"--rows: {name} cannot be run. {row.absent}")
            candidates.append(replace(Candidate.parse(row.network), name=name, flags=row.flags))
        return candidates

    def require_other_names(self, candidates: Sequence[Candidate]) -> None:
        """Refuse a candidate with a row's name, as the report would give it that row's figures."""
        if names := [candidate.name for candidate in candidates if candidate.name in self.rows]:
            raise UserError(
                f"{names[0]}: is a row of {self.name}. Select it with --rows, or give a network "
                "with arguments."
            )

    def describe_results(self, summaries: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """Return the paper's figures beside ours, in percent.

        Args:
            summaries: the ``metrics.json`` of each trained network, by name. Networks that are not
                rows of the table are compared with the table's reference.
        """
        title, aggregate, metric = METRICS[self.metric]
        scores = {
            name: 100 * value
            for name, summary in summaries.items()
            if (value := summary[aggregate][metric]) is not None
        }
        paper_scores = {name: row.score for name, row in self.rows.items() if row.score is not None}
        rows = {}
        for name in dict.fromkeys([*self.rows, *summaries]):
            row = self.rows.get(name, Row())
            reference = None if name == self.reference else row.reference or self.reference
            rows[name] = {
                "is_in_paper": name in self.rows,
                "absent": row.absent,
                "reference": reference,
                "paper_score": row.score,
                "paper_difference": row.difference or _subtract(paper_scores, name, reference),
                "claim": row.claim,
                "score": scores.get(name),
                "difference": _subtract(scores, name, reference),
            }
        keys = ("name", "citation", "source", "note", "data", "size", "schedule")
        return {key: getattr(self, key) for key in keys} | {"metric": title, "rows": rows}


@cache
def load_tables() -> dict[str, PaperTable]:
    """Return all tables, by names such as ``cotr.ablation``. Each inherits its file's values."""
    tables = {}
    for path in sorted(PAPERS.glob("*.toml")):
        paper = tomllib.loads(path.read_text("utf-8"))
        for key, table in paper.pop("tables").items():
            name, rows = f"{path.stem}.{key}", {k: Row(**row) for k, row in table["rows"].items()}
            tables[name] = PaperTable(name, **paper | table | {"rows": rows})
    return tables


def find_table(name: str) -> PaperTable:
    """Return the table ``name``, or raise ``UserError``."""
    if name not in (tables := load_tables()):
        raise UserError(
            f"--table must be one of {', '.join(tables)}, not {name}.{suggest_match(name, tables)}"
        )
    return tables[name]


def _subtract(scores: Mapping[str, float], name: str, reference: str | None) -> float | None:
    if reference and name in scores and reference in scores:
        return round(scores[name] - scores[reference], 6)
    return None
