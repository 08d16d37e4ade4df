"""Ways to run a bundle's commands in tests."""

import csv
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import monai.bundle
import pytest
import torch

from hybridseg.data.layouts import LabeledDataset
from hybridseg.errors import find_user_error
from hybridseg.runs.layout import CONFIG_FILES
from hybridseg.runs.metadata import RUN_FORMAT

CHECKOUT = Path(__file__).resolve().parents[1]
BUNDLE = CHECKOUT / "bundles/pda_unet_retina"
WNET_2D, WNET_3D = CHECKOUT / "bundles/nnwnet_2d", CHECKOUT / "bundles/nnwnet_3d"
COTR = CHECKOUT / "bundles/cotr_btcv"
SYNAPSE, ACDC = CHECKOUT / "bundles/doutransnet_synapse", CHECKOUT / "bundles/doutransnet_acdc"
THYROID = CHECKOUT / "bundles/swin_link_thyroid"
AUTO = CHECKOUT / "bundles/auto_segmentation"
SIZE = 128
# A small network on small phantoms, which trains in seconds.
TINY = {
    "retina_diameter": 122,
    "patch_size": [32, 32],
    "network_def#widths": [8, 16],
    "steps_per_epoch": 4,
    "val_interval": 1,
    "epochs": 2,
}

TINY_WNET = {"widths": [8, 8, 8, 8, 8], "steps_per_epoch": 2, "epochs": 1}
TINY_COTR = {"widths": [8, 12, 24], "layers": 1, "steps_per_epoch": 2, "epochs": 1}
TINY_COTR |= {"patch_size": [16, 32, 32]}
# One layer that classifies each pixel by its value, and so makes predictable errors.
PIXELWISE = {"epochs": 1, "steps_per_epoch": 12, "learning_rate": 0.5, "batch_size": 2}
PIXELWISE["network_def"] = {"_target_": "torch.nn.Conv2d", "in_channels": 3, "out_channels": 2}
PIXELWISE["network_def"]["kernel_size"] = 1
FROM_SCRATCH = {"pretrained": False, "steps_per_epoch": 2, "epochs": 1}
TINY_DOU = FROM_SCRATCH | {"layers": 1, "patches": [16], "batch_size": 4}
TINY_SWIN = FROM_SCRATCH | {"encoder": "mobilenetv2", "batch_size": 2}
TINY_AUTO = FROM_SCRATCH | {"widths": [8, 8, 8, 8, 8, 8], "patch_size": [32, 32]}
# The fixtures with its data and, unless it ships weights, with a run; and flags for a quick one.
SETUPS = {
    "pda_unet_retina": ("phantoms", None, TINY),
    "auto_segmentation": ("lesions", "trained_auto", TINY_AUTO),
    "nnwnet_2d": ("lesions", "trained_2d", TINY_WNET),
    "nnwnet_3d": ("scans", "trained_3d", TINY_WNET),
    "cotr_btcv": ("btcv", "trained_cotr", TINY_COTR),
    "doutransnet_synapse": ("btcv", "trained_synapse", TINY_DOU),
    "doutransnet_acdc": ("acdc", "trained_acdc", TINY_DOU),
    "swin_link_thyroid": ("ddti", "trained_thyroid", TINY_SWIN),
}
# For trainings whose result does not matter.
SMALL_PATCHES = {
    "nnwnet_2d": {"patch_size": [32, 32]},
    "nnwnet_3d": {"patch_size": [16, 16, 16]},
    "doutransnet_synapse": {"patch_size": [32, 32]},
}
# A run that we ship, such as the hippocampus's, is tested as a run.
TRAINABLE = [
    path
    for path in sorted((CHECKOUT / "bundles").iterdir())
    if RUN_FORMAT not in (path / "configs/metadata.json").read_text()
]
each_bundle = pytest.mark.parametrize("bundle", TRAINABLE, ids=lambda path: path.name)
each_setup = pytest.mark.parametrize(
    "bundle", [CHECKOUT / "bundles" / n for n in SETUPS], ids=list(SETUPS)
)
# These have the network and the training code of another bundle, which the default run covers.
SIBLINGS = {"nnwnet_2d", "doutransnet_acdc"}
each_network = pytest.mark.parametrize(
    "bundle",
    [
        pytest.param(CHECKOUT / "bundles" / n, id=n, marks=[pytest.mark.slow] * (n in SIBLINGS))
        for n in SETUPS
    ],
)


def get_setup(bundle):
    """Return a bundle's test setup. By default it gets data of its dimensions."""
    formats = read_json(bundle / "configs/metadata.json")["network_data_format"]
    data = "scans" if len(formats["inputs"]["image"]["spatial_shape"]) == 3 else "lesions"
    return SETUPS.get(bundle.name, (data, None, {"steps_per_epoch": 2, "epochs": 1}))


def get_minimal_flags(bundle):
    return get_setup(bundle)[2] | {"batch_size": 2} | SMALL_PATCHES.get(bundle.name, {})


def list_pairs(data):
    cases = LabeledDataset(data, image_kind=None).get_cases("train")
    return [{key: str(case[key]) for key in ("image", "label")} for case in cases]


def run(command, bundle, dataset_dir, output_dir, overlay=None, **flags):
    """Run a command in this process, with `overlay` as a second config file.

    A user's mistake comes out as the UserError itself.
    """
    flags |= {"dataset_dir": dataset_dir, "output_dir": output_dir}
    flags = {key: str(value) if isinstance(value, Path) else value for key, value in flags.items()}
    files = [str(get_config_path(command, bundle))]
    with tempfile.TemporaryDirectory() as directory:
        if overlay:
            files.append(f"{directory}/overlay.json")
            Path(files[-1]).write_text(json.dumps(overlay))
        try:
            monai.bundle.run(command, config_file=files, **flags)
        except RuntimeError as error:
            raise find_user_error(error) or error.__cause__ or error from None
    return output_dir


def train(dataset_dir, output_dir, **flags):
    return run("training", BUNDLE, dataset_dir, output_dir, **TINY | flags)


def train_wnet(bundle, dataset_dir, output_dir, **flags):
    return run("training", bundle, dataset_dir, output_dir, **TINY_WNET | flags)


def train_cotr(dataset_dir, output_dir, **flags):
    return run("training", COTR, dataset_dir, output_dir, **TINY_COTR | flags)


def train_dou(bundle, dataset_dir, output_dir, **flags):
    return run("training", bundle, dataset_dir, output_dir, **TINY_DOU | flags)


def train_swin(dataset_dir, output_dir, **flags):
    return run("training", THYROID, dataset_dir, output_dir, **TINY_SWIN | flags)


def read_csv(path):
    return list(csv.DictReader(path.read_text("utf-8-sig").splitlines()))


def get_real_data(name):
    if not (root := os.environ.get("HYBRIDSEG_DATA")):
        pytest.skip("HYBRIDSEG_DATA is not set")
    return Path(root) / name


def get_config_path(command, bundle):
    return bundle / "configs" / CONFIG_FILES[command]


def build_command_line(command, bundle, **flags):
    arguments = [sys.executable, "-W", "ignore:parsing config_file", "-m", "monai.bundle", "run"]
    arguments += [command, "--config_file", str(get_config_path(command, bundle))]
    return arguments + [word for key, value in flags.items() for word in (f"--{key}", str(value))]


def run_process(arguments, cwd):
    return subprocess.run(arguments, cwd=cwd, capture_output=True, text=True, timeout=600)


def read_json(path):
    return json.loads(path.read_text())


def read_weights(bundle):
    """Return the state dict. Included weights are stored in narrower types, which are widened."""
    state = torch.load(bundle / "models/model.pt", weights_only=True)
    return {name: t.float() if t.is_floating_point() else t for name, t in state.items()}


def read_trainer_state(directory):
    return torch.load(directory / "checkpoints/last.pt", weights_only=True)["trainer"]


def are_tensors_equal(first, second):
    return first.keys() == second.keys() and all(first[key].equal(second[key]) for key in first)


def compute_dice(first, second):
    return 2 * ((first > 0) & (second > 0)).sum() / ((first > 0).sum() + (second > 0).sum())
