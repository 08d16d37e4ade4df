"""Put a finished run's weights into a bundle. docs/architecture.md has the procedure."""

import argparse
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import generate_bundles
from compact_weights import compact_weights
from hybridseg.data.split_record import FILE
from hybridseg.inference.input_checks import (
    OTHER_DISTRIBUTIONS,
    TRAINING_DISTRIBUTION,
    TRAINING_RANGE,
)
from hybridseg.io.atomic import write_json
from hybridseg.io.json_file import read_json
from hybridseg.runs.layout import METADATA, NOT_SHARED, PLAN, WEIGHTS
from hybridseg.runs.metadata import read_metadata
from hybridseg.runs.migration import read_config

BUNDLES = generate_bundles.CHECKOUT / "bundles"
AUTO = "auto_segmentation"
# What the input checks and reports read. The other keys of a run's metadata describe a training.
INFERENCE_METADATA = ("network", "network_data_format", TRAINING_RANGE, TRAINING_DISTRIBUTION)
DESCRIPTION = ("name", "task", "description", "data_source")  # Written by hand.
# Dermoscopy images vary so much that their tolerances alone accept these bundles' images too.
SKIN, SKIN_OTHERS = "skin_lesion_segmentation", ("polyp_segmentation", "swin_link_thyroid")
WIRING = (*NOT_SHARED, "recipes", "training", "inference", "train", "validate", "split")


def find_changes(run: Path, name: str, command: str) -> dict[str, Any]:
    """Return the values in which a config of `run` differs from that of the bundle `name`."""
    template = generate_bundles.build_config(generate_bundles.read_source(name), command)
    values = {key: value for key, value in read_config(run, command).items() if key not in WIRING}
    return dict(_iterate_changes(values, template))


def _iterate_changes(values: dict[str, Any], template: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the ids and values of an overlay that turns `template` into `values`."""
    for key, value in values.items():
        old = template.get(key)
        if key != "labels" and isinstance(value, dict) and old and value.keys() >= old.keys():
            yield from ((f"{key}#{i}", change) for i, change in _iterate_changes(value, old))
        elif value != old:
            yield key, value


def get_other_distributions() -> dict[str, Any]:
    """Return the references of `SKIN_OTHERS`, without their rare components."""
    return {
        name: [c for c in read_metadata(BUNDLES / name)[TRAINING_DISTRIBUTION] if c["scale"] == 1]
        for name in SKIN_OTHERS
    }


def write_other_distributions() -> None:
    path = BUNDLES / SKIN / METADATA
    write_json(path, read_json(path) | {OTHER_DISTRIBUTIONS: get_other_distributions()})


def ship_weights(run: Path, name: str) -> None:
    """Write the weights and their settings. A new `name` becomes a run of `auto_segmentation`."""
    bundle, sources = BUNDLES / name, generate_bundles.SOURCES
    compact_weights(run / WEIGHTS, bundle / WEIGHTS)
    metadata, copied = read_metadata(run), [FILE, "docs/curves.png"]
    source = sources / f"{name}.json"
    if not source.is_file() or read_json(source).get("extends") == AUTO:
        changes = find_changes(run, AUTO, "training") | find_changes(run, AUTO, "inference")
        write_json(source, {"extends": AUTO} | changes)
        copied.append(PLAN)
        metadata |= {k: v for k, v in read_metadata(bundle).items() if k in DESCRIPTION}
    else:
        write_json(generate_bundles.SHIPPED / source.name, find_changes(run, name, "inference"))
        metadata = read_metadata(bundle) | {key: metadata[key] for key in INFERENCE_METADATA}
    write_json(bundle / METADATA, metadata)
    if name in (SKIN, *SKIN_OTHERS):
        write_other_distributions()
    (bundle / "docs").mkdir(exist_ok=True)
    for path in copied:
        shutil.copyfile(run / path, bundle / path)
    generate_bundles.main()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("name", help="the bundle")
    ship_weights(**vars(parser.parse_args()))
