"""Resolving the encoding of a training's labels, and reading the one that a run has recorded."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hybridseg.data.cache import get_content_digests
from hybridseg.data.case import Case
from hybridseg.errors import UserError
from hybridseg.io.json_file import read_json
from hybridseg.io.mask_encoding import METADATA_KEY, MaskEncoding
from hybridseg.io.stored_mask import format_level


def read_recorded_encoding(bundle: Path | None) -> MaskEncoding | None:
    """Return the encoding of the labels that a run was trained on, if it records one."""
    if bundle is None or not (path := bundle / "configs/metadata.json").is_file():
        return None
    content = read_json(path).get(METADATA_KEY)
    return MaskEncoding.from_json(content) if content else None


def add_content_digests(case: Case) -> Case:
    """Hash a case's files once for all passes. Loading reports a file that cannot be read."""
    try:
        return case | {"content": get_content_digests(case)}
    except UserError:
        return case


def attach_encoding(cases: Sequence[Case], encoding: MaskEncoding) -> list[Case]:
    """Return the cases with ``label_encoding``, which also becomes part of their cache key."""
    key = json.dumps(encoding.to_json(), sort_keys=True)
    return [_attach_to_case(case, encoding, key) for case in cases]


def _attach_to_case(case: Case, encoding: MaskEncoding, key: str) -> Case:
    keys = [key]
    if own := case.get("own_encoding"):
        own = replace(own.renumber(encoding.ids), assume_geometry=encoding.assume_geometry)
        encoding = replace(own, regions=encoding.regions)
        keys.append(json.dumps(encoding.to_json(), sort_keys=True))
    if structures := case.get("structure_masks"):
        keys.append(repr((list(structures.paths), structures.levels, structures.ignore_index)))
    if "annotated_ids" in case:
        keys.append(repr(case["annotated_ids"]))
    content = {"content": [*case["content"], *keys]} if "content" in case else {}
    return case | {"label_encoding": encoding} | content


def format_encoding(encoding: MaskEncoding) -> list[str]:
    """Return sentences on the stored values that are ignored or are not their own ids."""
    sentences = [f"The value {format_level(level)} is ignored." for level in encoding.ignored]
    if encoding.binary or encoding.is_identity or not encoding.labels:
        return sentences
    entries = (
        f"{format_level(level)} as {encoding.labels[str(class_id)]} (id {class_id})"
        for level, class_id in sorted(encoding.ids.items())
        if level not in encoding.ignored
    )
    return [f"The labels are decoded with {', '.join(entries)}.", *sentences]
