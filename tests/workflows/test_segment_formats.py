"""The commands on RTSTRUCT, .seg.nrrd and cine DICOM."""

import numpy as np
import pydicom
import pytest

from formats import make_slices, save_series
from hybridseg.errors import UserError
from hybridseg.io.dicom_rtstruct_writer import write_rtstruct
from scans import generate_heart, generate_scene, load, save
from segment_files import save_segmentation
from support import WNET_3D, read_json, run, train_wnet


def write_export(directory, seeds):
    """Write series whose labels number the same names differently, and overlap."""
    for seed in seeds:
        image, label, affine = generate_scene(seed)
        series = save_series(directory / f"p{seed}/CT", make_slices(image, affine, str(seed)))
        ball, block = label == 2, label == 300
        if seed % 2:
            names = {1: "Left_Block", 2: "right ball"}
            write_rtstruct(path := series.parent / "RS.1.dcm", block + 2 * ball, series, names)
            (dataset := pydicom.dcmread(path)).Manufacturer = "other"
            dataset.save_as(path)
        else:
            segments = [("right ball", 0, 1, ball), ("left block", 1, 1, block)]
            save_segmentation(series.parent / "Segmentation.seg.nrrd", segments, affine)
    return directory


def read_means(directory):
    return read_json(directory / "metrics.json")["mean"]


@pytest.mark.parametrize(
    ("output_format", "name"),
    [
        ("dicom_rtstruct", "CT_seg.rtstruct.dcm"),
        pytest.param("seg_nrrd", "CT_seg.seg.nrrd", marks=pytest.mark.slow),
    ],
)
def test_output_is_scored_skipped_when_current_and_kept_when_edited(
    trained_3d, tmp_path, output_format, name
):
    data, out = write_export(tmp_path / "data", (50, 51)), tmp_path / "out"
    direct = read_means(run("evaluation", trained_3d, data, tmp_path / "direct"))
    assert direct["dice"] > 0.8
    flags = {"output_format": output_format, "save_uncertainty": True}
    run("inference", trained_3d, data, out, **flags)
    assert {path.name for path in out.glob("p*/*")} == {name, "CT_seg_uncertainty.nii.gz"}
    assert read_means(run("evaluation", trained_3d, data, tmp_path / "s", pred_dir=out)) == direct

    edited, current = out / "p50" / name, out / "p51" / name
    edited.write_bytes(content := edited.read_bytes().replace(b"right ball", b"right bell"))
    modification_time = current.stat().st_mtime_ns
    run("inference", trained_3d, data, out, **flags)
    assert (edited.read_bytes(), current.stat().st_mtime_ns) == (content, modification_time)
    assert len(list(edited.parent.glob(f"*{name.removeprefix('CT')}"))) == 2


def test_training_takes_its_classes_from_segment_names(tmp_path):
    bundle = train_wnet(WNET_3D, write_export(tmp_path / "data", range(50, 55)), tmp_path / "run")
    labels = read_json(bundle / "configs/inference.json")["labels"]
    assert labels == {"0": "background", "1": "Left_Block", "2": "right ball"}


def test_flag_gives_labels_their_scans_geometry(trained_3d, tmp_path):
    image, label, affine = generate_scene(50)
    save(tmp_path / "data/images/a.nii", image, affine)
    save(tmp_path / "data/labels/a.nii", label, np.eye(4))
    arguments = ("evaluation", trained_3d, tmp_path / "data", tmp_path / "out")
    with pytest.raises(UserError, match="--assume_label_geometry True"):
        run(*arguments)
    assert read_means(run(*arguments, assume_label_geometry=True))["dice"] > 0.8


@pytest.mark.slow
def test_cine_series_gets_the_mask_of_the_same_4d_nifti(trained_acdc, tmp_path):
    frames, datasets = [generate_heart(99, squeeze) for squeeze in (1.0, 0.85)], []
    for phase, (image, _, affine) in enumerate(frames):
        for index, dataset in enumerate(make_slices(image, affine)):
            dataset.update({"TriggerTime": 35 * phase, "SOPInstanceUID": f"1.7.{phase}.{index}"})
            datasets.append(dataset)
    series = save_series(tmp_path / "in/sax", datasets[::-1])
    save(tmp_path / "in/cine.nii", np.stack([frame[0] for frame in frames], -1), affine)
    out = run("inference", trained_acdc, tmp_path / "in", tmp_path / "out")
    mask = load(out / "sax_seg.nii.gz")
    assert np.array_equal(mask, load(out / "cine_seg.nii.gz"))
    assert (mask[..., 0] == 3).sum() > (mask[..., 1] == 3).sum() > 0
    with pytest.raises(UserError, match="has 2 frames, and --output_format dicom_rtstruct"):
        run("inference", trained_acdc, series, tmp_path / "rt", output_format="dicom_rtstruct")
