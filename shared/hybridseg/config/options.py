"""The flags of the three commands: what each means, and which values it takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from hybridseg.data.splits import EACH, FOLDS
from hybridseg.hardware import PRECISIONS
from hybridseg.inference.mask_formats import MASK_FORMATS
from hybridseg.io.images import PHOTO, PHOTO_CHANNELS, VOLUME
from hybridseg.networks.swin_variants import ENCODERS
from hybridseg.networks.unet import BACKBONES, SCRATCH
from hybridseg.planning.nnunet import CONFIGURATIONS
from hybridseg.transforms.cropping import CROPS
from hybridseg.transforms.orientation import SLICE_AXES

PATHS = (
    *("dataset_dir", "output_dir", "init_from", "pred_dir", "bundle_root", "cache_dir", "plan"),
    "pretrained_path",
)
TEXT_FLAGS = ("patient_id_regex",)  # Like paths, these are never Python or a MONAI reference.


@dataclass(frozen=True)
class Rule:
    accepts: Callable[[Any], bool]
    description: str


@dataclass(frozen=True)
class Option:
    """``choices`` lists the valid values, or names the key of the config that lists them."""

    meaning: str
    rule: Rule | None = None
    choices: Sequence[str] | str = ()

    def get_choices(self, config: Mapping[str, Any]) -> list[str]:
        return list(config.get(self.choices, ()) if isinstance(self.choices, str) else self.choices)


def _is_integer(value: Any, minimum: int = 1) -> bool:
    return type(value) is int and value >= minimum


def _accept_numbers(is_valid: Callable[[float], bool], description: str) -> Rule:
    return Rule(lambda v: type(v) in (int, float) and math.isfinite(v) and is_valid(v), description)


def _accept_lists(is_valid: Callable[[Any], bool], description: str) -> Rule:
    return Rule(lambda v: isinstance(v, list | tuple) and all(map(is_valid, v)), description)


COUNT = Rule(_is_integer, "a whole number from 1")
POSITIVE = _accept_numbers(lambda value: value > 0, "a number above 0")
NON_NEGATIVE = _accept_numbers(lambda value: value >= 0, "a number from 0")
ANGLE = _accept_numbers(lambda value: 0 <= value <= 180, "from 0 to 180")
SWITCH = Rule(lambda value: type(value) is bool, "True or False")
SIZE = _accept_lists(_is_integer, 'whole numbers, like "[64, 64]"')
PATCHES = Rule(
    lambda value: SIZE.accepts(value) and len(value) in (1, 2) and min(value) >= 8,
    'one or two whole numbers from 8, like "[16, 14]"',
)
RATES = Rule(
    lambda value: isinstance(value, dict) and all(map(NON_NEGATIVE.accepts, value.values())),
    """multiples of the learning rate, like "{'encoder.*': 0.1}\"""",
)
SEED = Rule(lambda v: _is_integer(v, 0) and v < 2**32, "a whole number from 0 to 2^32 - 1")
FOLD = Rule(
    lambda value: value in ("all", EACH) or (_is_integer(value, 0) and value < FOLDS),
    f"0 to {FOLDS - 1}, all or {EACH}",
)
LABELS = Rule(lambda value: isinstance(value, dict), """like "{'0': 'background', '1': 'a'}\"""")
LABEL_VALUE = Rule(lambda v: _is_integer(v, 0) and v < 2**16, "a whole number from 0 to 65535")
SCHEMES = _accept_lists(
    lambda scheme: isinstance(scheme, dict),
    """a scheme for each channel, like "[{'scheme': 'zscore'}]\"""",
)
PATTERNS = _accept_lists(lambda name: isinstance(name, str), """like "['encoder.*']" or "[]\"""")
WIDTHS = _accept_lists(_is_integer, 'whole numbers, like "[16, 32, 64, 128, 256]"')
STRIDES = _accept_lists(SIZE.accepts, 'a list for each level, like "[[1, 2, 2], ...]"')
SPACING = _accept_lists(POSITIVE.accepts, 'numbers above 0, like "[3, 1.5, 1.5]"')
AXES = _accept_lists(lambda axis: _is_integer(axis, 0), 'axes from 0, like "[1, 2]" or "[]"')
PIXEL_SPACING = Rule(
    lambda value: POSITIVE.accepts(value) or (SPACING.accepts(value) and len(value) == 2),
    'a number above 0, or width and height like "[0.1, 0.2]"',
)
PROBABILITY = _accept_numbers(lambda value: 0 < value < 1, "between 0 and 1")
THRESHOLDS = Rule(
    lambda v: all(map(PROBABILITY.accepts, v.values() if isinstance(v, dict) else [v])),
    PROBABILITY.description,
)

OPTIONS = {
    "dataset_dir": Option("The images: a directory, a data list, or for inference one file"),
    "output_dir": Option("The directory for the run, the masks or the scores"),
    "device": Option("auto, cpu, cuda, cuda:N or mps"),
    "precision": Option("auto is bf16 where the hardware has it", choices=("auto", *PRECISIONS)),
    "accelerate": Option("Use the fast forms of layers, and CUDA graphs", SWITCH),
    "quality": Option("The overlap and mirrors of inference", choices="qualities"),
    "labels": Option("Class names by id or color; in training, by default the data set's", LABELS),
    "ignore_index": Option("The label value that means not annotated", LABEL_VALUE),
    "skip_unlabeled": Option("Leave out the images that have no label", SWITCH),
    "pairs": Option("Classes to join, each with the ids and names that it is joined from"),
    "patient_id_regex": Option("Its first group, found in an image's path, is the patient"),
    "paper_split": Option("Hold out the cases that the paper tests on", SWITCH),
    "assume_orientation": Option("Take a volume that states no orientation as stored", SWITCH),
    "assume_label_geometry": Option("Give a label that lost its geometry its scan's", SWITCH),
    # Training
    "recipe": Option("The set of training values; any that you give wins", choices="recipes"),
    "variant": Option("The network's size; by default, fitted to the machine and time"),
    "max_minutes": Option("The time for the whole training", POSITIVE),
    "epochs": Option("The number of epochs; by default, about an hour's", COUNT),
    "steps_per_epoch": Option("The batches of an epoch", COUNT),
    "fold": Option("The fifth of the patients to validate on, all for none, or each", FOLD),
    "seed": Option("For weights and batches, but not folds", SEED),
    "init_from": Option("A run, bundle name or weights file to fine-tune, or False for none"),
    "pretrained": Option("Start the encoder from pretrained weights", SWITCH),
    "pretrained_path": Option("A local file or directory of pretrained weights"),
    "cache_dir": Option("Keep prepared images here, for later trainings too"),
    "learning_rate": Option("The peak learning rate", POSITIVE),
    "adam_rates": Option("Layers that AdamW trains, with their share of the learning rate", RATES),
    "frozen": Option("Pretrained layers that are not trained", PATTERNS),
    "max_gradient_norm": Option("Clip gradients to this norm", POSITIVE),
    "val_interval": Option("Epochs between validations; by default, 2% of the time", COUNT),
    "patience": Option("Stop after this many epochs with no better validation Dice", COUNT),
    "degrees": Option("The largest rotation in augmentation", ANGLE),
    "artifacts": Option("Augment 2D images with borders, text, rulers and color casts", SWITCH),
    "select_postprocessing": Option(
        "Select thresholds, cleanup and mirrors after training", SWITCH
    ),
    # The plan
    "plan": Option("A plan.json to follow"),
    "fit_to_machine": Option("Size the plan to this machine and time, not the paper's", SWITCH),
    "configuration": Option("nnU-Net's configuration", choices=("auto", *CONFIGURATIONS)),
    "image_kind": Option("What the network takes", choices=(PHOTO, PHOTO_CHANNELS, VOLUME)),
    "slice_axis": Option("The axis that comes first on the network's grid", choices=SLICE_AXES),
    "spacing": Option("The voxel size of the network's grid, in mm", SPACING),
    "photo_size": Option("Resize each 2D image to this size, in place of a spacing", SIZE),
    "crop": Option("The region that an image is cropped to", choices=CROPS),
    "normalisation": Option("How each channel's intensities are normalized", SCHEMES),
    "blend_slices": Option("Interpolate between thick slices", SWITCH),
    "cine": Option("Read a volume's fourth axis as time", SWITCH),
    "retina_diameter": Option("Resize the field of view to this many pixels", POSITIVE),
    "max_retina_diameter": Option("Keep a larger field of view up to this many pixels", POSITIVE),
    "patch_size": Option("The size of training patches and inference windows", SIZE),
    "batch_size": Option("The patches of a batch", COUNT),
    "batch_dice": Option("Compute the Dice loss over the batch, not each patch", SWITCH),
    "mirror_axes": Option("The axes that augmentation and inference flip", AXES),
    "max_rotation": Option("The largest rotation in augmentation, in degrees", ANGLE),
    "deform": Option("Augment with elastic deformation, and each class's intensity", SWITCH),
    # The network
    "backbone": Option("The U-Net's pretrained encoder", choices=(SCRATCH, *BACKBONES)),
    "widths": Option("The channels of each level", WIDTHS),
    "strides": Option("The downsampling between levels", STRIDES),
    "layers": Option("The number of transformer layers", COUNT),
    "encoder": Option("Swin Link's encoder", choices=ENCODERS),
    "bridges": Option("Use Swin Link's feature bridges", SWITCH),
    "patches": Option("The patch size of each of DouTransNet's branches", PATCHES),
    "pooling": Option("Use DouTransNet's multi-kernel pooling", SWITCH),
    "usf": Option("Add the transformers' features in DouTransNet's decoder", SWITCH),
    "dropout": Option(
        "The transformer's dropout", _accept_numbers(lambda v: 0 <= v < 1, "from 0 and below 1")
    ),
    "keep_prob": Option(
        "The fraction of features that DropBlock keeps",
        _accept_numbers(lambda value: 0 < value <= 1, "above 0 and at most 1"),
    ),
    # Inference and evaluation
    "threshold": Option(
        "The probability above which a single class is found, or one for each class id", THRESHOLDS
    ),
    "one_piece": Option("Keep only the largest connected component", SWITCH),
    "output_format": Option("The format of the masks", choices=("auto", *MASK_FORMATS)),
    "save_probabilities": Option("Also save a probability map for each class", SWITCH),
    "save_uncertainty": Option("Also save a map of the uncertainty", SWITCH),
    "save_review_slices": Option("Store each case's slices for the report's viewer", SWITCH),
    "pixel_spacing_mm": Option("The pixel size of 2D images that state none", PIXEL_SPACING),
    "refuse_unfamiliar": Option("Refuse images of another kind than the training's", SWITCH),
    "embed_burned_in": Option("Show DICOM with burned-in patient text in reports", SWITCH),
    "pred_dir": Option("Score these masks, with no network"),
    "subset": Option("all also scores the training images", choices=("held_out", "all")),
    "surface_tolerance": Option("For the surface Dice, in mm or pixels", NON_NEGATIVE),
}
