"""The inference command against ``nnUNetv2_predict``, each with its default plan and options.

nnU-Net plans from the same data. Its weights are random, which does not change its time.
"""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.subjects import Subject, copy_files
from benchmarks.workers import PEERS, build_inference_command, measure_command
from hybridseg.data.classes import Classes
from hybridseg.hardware import select_device
from hybridseg.io.atomic import write_json
from hybridseg.io.images import write_mask
from hybridseg.transforms.load import LoadCased

HEADING = "Scans | hybridseg | nnU-Net | Ratio"
PLANNING_CASE_COUNT = 20
NAME, SUFFIX = "Dataset001_Benchmark", ".nii.gz"
WRITE_UNTRAINED_MODEL = f"""
import json, os, shutil, torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
directory = os.environ["nnUNet_preprocessed"] + "/{NAME}"
plans, data = (json.load(open(f"{{directory}}/{{n}}.json")) for n in ("nnUNetPlans", "dataset"))
plans["continue_training"] = False
trainer = nnUNetTrainer(plans, "3d_fullres", 0, data, torch.device("cpu"))
os.mkdir(trainer.preprocessed_dataset_folder)  # The trainer requires a preprocessed case.
open(trainer.preprocessed_dataset_folder + "/case.b2nd", "w").close()
trainer.initialize()
trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()  # Enables mirroring.
trainer.save_checkpoint(trainer.output_folder + "/checkpoint_final.pth")
shutil.copy(directory + "/nnUNetPlans.json", trainer.output_folder_base + "/plans.json")
shutil.copy(directory + "/dataset.json", trainer.output_folder_base)
"""
_environments: dict[Path, dict[str, str]] = {}


def compare(subject: Subject, mirrors: bool = True) -> Iterator[str]:
    """Yield a row that times both commands. nnU-Net plans once per run, on its first subject."""
    if not subject.has_volumes:
        return
    if subject.run not in _environments:
        _environments[subject.run] = _plan_nnunet(subject)
    images = copy_files(subject.images, subject.create_directory(), "_0000")
    device = select_device(subject.flags.get("device", "auto")).type
    command = [
        *_build_peer_command("nnUNetv2_predict"),
        "-i",
        images[0].parent,
        "-o",
        subject.create_directory(),
    ]
    command += [
        "-d",
        1,
        "-c",
        "3d_fullres",
        "-f",
        0,
        "-device",
        device,
        *["--disable_tta"] * (not mirrors),
    ]
    hybridseg_usage = measure_command(
        build_inference_command(subject.run, subject.images[0].parent, subject.flags)
    )
    nnunet_usage = measure_command(command, _environments[subject.run])
    cells = " | ".join(
        f"{seconds:.1f} s, {peak:.1f} GB" for seconds, peak in (hybridseg_usage, nnunet_usage)
    )
    yield f"{len(images)} | {cells} | {nnunet_usage[0] / hybridseg_usage[0]:.1f}x"


def _build_peer_command(name: str) -> list[object]:
    return [sys.executable, PEERS / "bin" / name]


def _plan_nnunet(subject: Subject) -> dict[str, str]:
    root, classes = subject.create_directory(), Classes(subject.settings["labels"])
    environment = dict(os.environ, PYTHONPATH=str(PEERS))
    environment |= {
        f"nnUNet_{part}": str(root / part) for part in ("raw", "preprocessed", "results")
    }
    cases, raw = replace(subject, count=PLANNING_CASE_COUNT).cases, root / "raw" / NAME
    images = copy_files([case["image"] for case in cases], raw / "imagesTr", "_0000")
    for case, image in zip(map(LoadCased(None, subject.pairs), cases), images, strict=True):
        label = raw / "labelsTr" / image.name.replace("_0000", "")
        write_mask(label, classes.to_indices(case["label"], label), case["geometry"])
    is_ct = subject.settings["normalisation"][0]["scheme"] == "ct"
    description = {
        "channel_names": {"0": "CT" if is_ct else "MRI"},
        "labels": {name: index for index, name in enumerate(classes.names)},
        "numTraining": len(cases),
        "file_ending": SUFFIX,
    }
    write_json(raw / "dataset.json", description)
    planning = [
        *_build_peer_command("nnUNetv2_plan_and_preprocess"),
        "-d",
        1,
        "--no_pp",
        "-npfp",
        1,
    ]
    for command in (planning, [sys.executable, "-c", WRITE_UNTRAINED_MODEL]):
        measure_command(command, environment)
    return environment
