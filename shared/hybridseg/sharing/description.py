"""Describing a bundle's pipeline as JSON, for a program that runs its exported network.

Each step has its parameters and a ``method`` in words. ``docs/examples/onnx_client.py`` follows
such a description without hybridseg, and a test compares its masks with ours.
"""

from dataclasses import asdict
from typing import Any

from hybridseg import __version__
from hybridseg.config.config import Config
from hybridseg.inference.windows import WindowInferer
from hybridseg.io.images import VOLUME
from hybridseg.runs.metadata import get_input_format, get_model_warnings
from hybridseg.transforms import retina
from hybridseg.transforms.clean_mask import CleanMaskd
from hybridseg.transforms.load import LoadCased
from hybridseg.transforms.normalization import AIR, Normalizer
from hybridseg.transforms.orientation import ANATOMICAL, THICKEST
from hybridseg.transforms.preprocess import MAX_ANISOTROPY, Preprocessd
from hybridseg.transforms.preprocessing import flatten_steps
from hybridseg.transforms.restore import RestoreMaskd

FORMAT = 1
INPUT_NAME, OUTPUT_NAME = "image", "logits"
SAMPLING = "Index i of n new samples lies at (i + 0.5) * old / n - 0.5. Edge values repeat."
METHODS = {
    "read_2d": (
        "Apply any EXIF orientation, and index the pixels (channel, x, y), with x along a row: "
        "this is the TRANSPOSE of (row, column, channel). Color is RGB, and gray is three equal "
        "channels. Values are from 0 to 255. If true_values is set, keep the stored values of "
        "deeper images; otherwise scale them from their effective bit depth to 0-255."
    ),
    "read_volume": "Index the voxels (channel, x, y, z), after any rescale slope and intercept.",
    "orient": (
        "Permute and flip the spatial axes, with no resampling, so that they increase towards "
        "`axes`: S is superior, A anterior and R the patient's right. With thickest_first, then "
        "move the axis with the largest spacing to the front."
    ),
    "crop": (
        "Crop to the bounding box of a region. nonzero: any channel is not 0. body: channel 0 is "
        f"above both {AIR} and its minimum. scan: an ultrasound screenshot's scan area, without "
        "its text and margins. none: the whole image."
    ),
    "normalize": (
        "For each channel. zscore: subtract the mean of the cropped channel, and divide by its "
        "population standard deviation. zscore_nonzero: the same, but over and on only the voxels "
        "outside the all-zero region that touches the border. ct: clip to [low, high], then as "
        "fixed. fixed: (value - mean) / deviation. minmax: scale to [0, 1]. none: no change."
    ),
    "resize_2d": (
        "Resize to `size`, or if that is null to round(size of the crop / spacing). Interpolate "
        "linearly, with antialiasing where an axis shrinks, as Pillow's BILINEAR does."
    ),
    "resample": (
        "Resize the last two axes to `size`. If that is null, resize the last len(spacing) axes to "
        "round(length in mm / spacing). Use cubic B-splines. Unless blend_slices is set, use the "
        "nearest sample along a thick axis: in the image's spacing, or else in the target's, the "
        f"one that is alone the largest, and over {MAX_ANISOTROPY} times the smallest. {SAMPLING}"
    ),
    "find_field_of_view": (
        "Find the camera's disc, as the convex hull of the pixels that differ from the corners, "
        "and its diameter by a circle fit. Pixels outside it are background in the final mask."
    ),
    "normalize_retina": (
        "Crop the green channel to the disc's bounding box. Clamp the disc's width to the range "
        "from `diameter` to `max_diameter`, and scale the crop bicubically to that width, unless "
        "it is within zoom_tolerance of it. Multiply the crop so "
        "that the disc's median is median_level, and clip to [0, 1]. Apply CLAHE with 8 x 8 tiles "
        "and 256 bins, counting only the disc, with bins capped at `clip` times their mean. "
        "Standardize by the disc's mean and standard deviation, and set the rest to outside_value."
    ),
    "resize_green": (
        "Resize the green channel linearly to `size`, and divide by 255. Apply CLAHE with 8 x 8 "
        "tiles and 256 bins, with bins capped at twice their mean."
    ),
    "run_network": (
        "Pad each axis that is shorter than `window` with `padding`, on both sides with any odd "
        "sample first. If padding is `edge`, repeat the outermost samples. "
        "If padding is null, pad at the end with the image's minimum. A 2D window "
        "takes a volume slice by slice along its first axis. Windows start every "
        "floor(window * (1 - overlap)) samples, and the last one ends at the edge. For each entry "
        "of `mirrors`, flip the window along those of its axes, run the network and flip back; "
        "average these logits. Blend windows by a Gaussian with a sigma of window / 8. Remove the "
        "padding."
    ),
    "restore": (
        "Resize the logits linearly to the size of the crop, but by the nearest sample along a "
        "thick axis that was resampled so. The final mask is 0 outside the crop, and is turned "
        "back to the image's own axes."
    ),
    "classify": (
        "If there is one logit, put a background logit of 0 before it. Take the highest foreground "
        "channel i. The voxel gets class_ids[i] if logit i - logit 0 > log(t / (1 - t)), where t "
        "is thresholds[i - 1], and otherwise 0."
    ),
    "classify_regions": (
        "Go through the channels i in `order`, and give class_ids[i] to each voxel where "
        "logit i > logit 0. Later ones overwrite earlier ones."
    ),
    "keep_largest": "Keep the largest connected component of all foreground. Corners connect.",
    "clean": (
        "For each class id, remove the components (corners connect) that are not among the "
        "keep_largest, are below min_fraction of the largest, or are below min_size in mm^3 or "
        "pixels. Then, with fill_holes, fill the background regions that the class encloses."
    ),
    "custom": "A step that was added to the bundle. Reproduce this class with these arguments.",
}
NOT_DESCRIBED = [
    "The checks that refuse images of another kind than the training set's.",
    "The replacement of NaN, saturated and corrupt voxels.",
    "The correction of gantry tilt, and the slice axis of oblique thick slices.",
    "Skipping windows that are clearly background, which only saves time.",
]

Step = dict[str, Any]


def describe_pipeline(config: Config, output_shape: list[int]) -> dict[str, Any]:
    """Return the network's input and output, and the steps from an image to its mask."""
    input_format = get_input_format(config.metadata)
    input_shape = [1, input_format["num_channels"], *config["patch_size"]]
    steps = [
        *_describe_stage(config, "preprocessing"),
        _describe_inferer(config),
        *_describe_stage(config, "postprocessing"),
    ]
    return {
        "format": FORMAT,
        "hybridseg_version": __version__,
        "input": {"name": INPUT_NAME, "dtype": "float32", "shape": input_shape},
        "output": {"name": OUTPUT_NAME, "dtype": "float32", "shape": output_shape},
        "channels": list(input_format["channel_def"].values()),
        "labels": dict(config["labels"]),
        "warnings": get_model_warnings(config.metadata),
        "steps": steps,
        "not_described": NOT_DESCRIBED,
    }


def _create_step(name: str, **parameters: Any) -> Step:
    return {"step": name, **parameters, "method": METHODS[name]}


def _describe_custom(config: Config, config_id: str) -> Step:
    return _create_step("custom", config=config.get_dependencies(config_id))


def _describe_stage(config: Config, stage: str) -> list[Step]:
    definition, steps = config.values[stage], []
    if not isinstance(definition, dict) or not isinstance(definition.get("transforms"), list):
        return [_describe_custom(config, stage)]
    for index in range(len(definition["transforms"])):
        component = config[config_id := f"{stage}#transforms#{index}"]
        if component is None:  # It is disabled.
            continue
        for transform in flatten_steps([component]):
            steps += _describe_transform(transform, config) or [_describe_custom(config, config_id)]
    return steps


def _describe_transform(transform: Any, config: Config) -> list[Step] | None:
    """Return None for a transform of another library, or a subclass of one of ours."""
    is_volume, kind = config.values.get("image_kind") == VOLUME, type(transform)
    if kind is LoadCased:
        schemes = config.values.get("normalisation") or ()
        true_values = any(scheme.get("true_values") for scheme in schemes)
        read_2d = _create_step("read_2d", true_values=true_values)
        return [_create_step("read_volume") if is_volume else read_2d]
    if kind is Preprocessd:
        return _describe_plan(transform, is_volume, get_input_format(config.metadata))
    if kind is retina.DetectFieldOfViewd:
        return [_create_step("find_field_of_view")]
    if kind is retina.NormalizeRetinad:
        constants = {
            "zoom_tolerance": retina.ZOOM_TOLERANCE,
            "median_level": retina.MEDIAN_LEVEL,
            "outside_value": retina.BACKGROUND_VALUE,
        }
        return [_create_step("normalize_retina", **vars(transform), **constants)]
    if kind is retina.ResizeGreenClahed:
        return [_create_step("resize_green", size=list(transform.size))]
    if kind is RestoreMaskd:
        return _describe_restoration(transform)
    if kind is CleanMaskd:
        rules = {str(class_id): asdict(rule) for class_id, rule in transform.rules.items()}
        return [_create_step("clean", rules=rules)]
    return None


def _describe_plan(plan: Preprocessd, is_volume: bool, input_format: dict[str, Any]) -> list[Step]:
    keys = ("scheme", "low", "high", "mean", "deviation")
    normalizers = plan.normalizers or [Normalizer()] * input_format["num_channels"]
    channels = [{key: getattr(normalizer, key) for key in keys} for normalizer in normalizers]
    normalize = _create_step("normalize", channels=channels)
    crop = _create_step(
        "crop", region="nonzero" if is_volume and plan.crop == "scan" else plan.crop
    )
    grid = {"size": plan.photo_size or None, "spacing": plan.spacing}
    if not is_volume:
        return [crop, _create_step("resize_2d", **grid), normalize]
    axes = "".join(sorted(ANATOMICAL, key=lambda axis: axis != plan.slice_axis))
    orient = _create_step("orient", axes=axes, thickest_first=plan.slice_axis == THICKEST)
    return [
        orient,
        crop,
        normalize,
        _create_step("resample", **grid, blend_slices=plan.blend_slices),
    ]


def _describe_inferer(config: Config) -> Step:
    if type(inferer := config["inferer"]) is not WindowInferer:
        return _describe_custom(config, "inferer")
    return _create_step(
        "run_network",
        window=list(inferer.roi_size),
        overlap=inferer.overlap,
        padding=inferer.padding,
        mirrors=[[axis - 2 for axis in axes] for axes in inferer.mirrors],
    )


def _describe_restoration(restore: RestoreMaskd) -> list[Step]:
    class_ids = restore.classes.ids
    if regions := restore.classes.regions:
        classify = _create_step("classify_regions", class_ids=class_ids, order=list(regions))
    else:
        classify = _create_step("classify", class_ids=class_ids, thresholds=restore.thresholds)
    return [
        _create_step("restore"),
        classify,
        *[_create_step("keep_largest")] * bool(restore.one_piece),
    ]
