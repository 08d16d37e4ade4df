"""Adding reference statistics to weights that were trained without them."""

from pathlib import Path

from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.split_record import SplitRecord
from hybridseg.inference.input_checks import TRAINING_DISTRIBUTION
from hybridseg.io.atomic import write_json
from hybridseg.io.json_file import read_json
from hybridseg.planning.distribution import fit_reference
from hybridseg.planning.image_statistics import compute_image_statistics
from hybridseg.transforms.load import LoadCased, compute_pixel_digest


def store_reference(bundle: Path, dataset_dir: Path) -> int:
    """Write ``training_distribution`` into a bundle's metadata, and return the number of images.

    Only the images of ``dataset_dir`` that the bundle's ``split.json`` lists for training count.
    """
    digests, load = set(SplitRecord.load(bundle).train.values()), LoadCased(None)
    images = []
    for listed in LabeledDataset(dataset_dir, image_kind=None).get_cases("train", "validation"):
        case = load({key: listed[key] for key in ("image", "row") if key in listed})
        if compute_pixel_digest(case["original"], case.get("geometry")) in digests:
            images.append(compute_image_statistics(case))
    if not images:
        raise SystemExit(f"{dataset_dir} has none of the training images of {bundle}.")
    path = bundle / "configs/metadata.json"
    write_json(path, read_json(path) | {TRAINING_DISTRIBUTION: fit_reference(images)})
    return len(images)
