"""Series with several phases or a changing slice step, and labels with one mask for each slice."""

import numpy as np
import pytest
import SimpleITK
from PIL import Image

from formats import make_item, make_slices, save_series, set_pixels
from hybridseg.data.cache import get_content_digests
from hybridseg.data.inputs import find_images
from hybridseg.data.layouts import LabeledDataset
from hybridseg.errors import UserError
from hybridseg.inference.mask_formats import MASK_FORMATS, write_case_mask
from hybridseg.io.images import write_mask
from hybridseg.io.volumes import read_volume
from hybridseg.transforms.load import LoadCased
from segment_files import OBLIQUE, load_cases
from ultrasound import save_dicom

RNG = np.random.default_rng(0)
CINE = RNG.integers(0, 999, (3, 6, 5, 4)).astype("i2")
KEPT = [0, 1, 2, 3, 5, 7, 9, 11]
RAMP = np.broadcast_to(10 * np.arange(12, dtype="i2"), (8, 7, 12))
MASK = np.zeros((8, 7, 12), np.uint8)
for slice_index in range(1, 12):
    MASK[1 : 2 + slice_index % 5, 2 : 4 + slice_index // 6, slice_index] = 1 + slice_index % 2


def make_cine(tag="TriggerTime", series_per_slice=False):
    """Return the slices of all phases, shuffled. Tags ascend as numbers, but not as text."""
    datasets = []
    for phase, values in enumerate(CINE):
        for index, dataset in enumerate(make_slices(values, OBLIQUE)):
            dataset.update({tag: 5 + 40 * phase**2, "SOPInstanceUID": f"1.7.{phase}.{index}"})
            dataset.SeriesInstanceUID = f"1.2.{index * series_per_slice}"
            datasets.append(dataset)
    return [datasets[index] for index in np.random.default_rng(0).permutation(len(datasets))]


@pytest.mark.parametrize(
    ("tag", "series_per_slice"),
    [("TriggerTime", False), ("TriggerTime", True), ("EchoTime", False), ("InstanceNumber", False)],
)
def test_phases_become_the_fourth_axis(tmp_path, tag, series_per_slice):
    datasets = make_cine(tag, series_per_slice)
    values, geometry, warnings = read_volume(save_series(tmp_path, [*datasets, datasets[0]]))
    assert np.array_equal(values, CINE)
    assert geometry.affine == pytest.approx(OBLIQUE, abs=1e-4)
    assert len(warnings) == (tag == "InstanceNumber")


def test_enhanced_file_orders_phases_by_its_functional_groups(tmp_path):
    datasets = make_cine()
    frames, first = np.stack([dataset.pixel_array for dataset in datasets]), datasets[0]
    first.PerFrameFunctionalGroupsSequence = [
        make_item(
            PlanePositionSequence=[make_item(ImagePositionPatient=d.ImagePositionPatient)],
            CardiacSynchronizationSequence=[
                make_item(NominalCardiacTriggerDelayTime=float(d.TriggerTime))
            ],
        )
        for d in datasets
    ]
    path = save_dicom(tmp_path / "a.dcm", set_pixels(first, frames))
    assert np.array_equal(read_volume(path).values, CINE)


def test_missing_or_unordered_phase_is_refused(tmp_path):
    with pytest.raises(UserError, match="has 2, and the usual count is 3"):
        read_volume(save_series(tmp_path / "missing", make_cine()[1:]))
    with pytest.raises(UserError, match="no time, echo or InstanceNumber tag orders them"):
        read_volume(save_series(tmp_path / "unordered", make_cine("WindowCenter")))


def save_slices(directory, values, indices):
    datasets = make_slices(values, OBLIQUE)
    return save_series(directory, [datasets[index] for index in indices])


def test_changing_slice_step_is_interpolated_at_true_positions(tmp_path):
    values, geometry, warnings = read_volume(save_slices(tmp_path, RAMP, KEPT))
    assert np.array_equal(values[0], RAMP)
    assert geometry.affine == pytest.approx(OBLIQUE, abs=1e-4)
    assert warnings == ["Its slice step changes, so it was interpolated to 3 mm steps."]


@pytest.mark.parametrize("missing", [[5], [1], [10], [4, 5], [4, 6], [3, 7], [4, 6, 8, 9]])
def test_missing_slices_are_no_change_of_step(tmp_path, missing):
    with pytest.raises(UserError, match="missing or uneven slices"):
        read_volume(save_slices(tmp_path, RAMP, np.setdiff1d(range(12), missing)))


def test_every_label_format_keeps_the_slices_of_a_series_with_changing_step(tmp_path):
    indices = [0, 2, 4, 6, 9, 12, 15]  # Steps of 2 and 3, which no grid contains both of.
    fine = np.zeros((8, 7, 16), np.uint8)
    fine[..., indices] = expected = MASK[..., 1:8]
    series = save_slices(tmp_path / "s", fine.astype("i2") + 0, indices)
    itk_label = SimpleITK.GetImageFromArray(expected.T)
    itk_label.CopyInformation(SimpleITK.ReadImage(sorted(series.iterdir())))
    SimpleITK.WriteImage(itk_label, labels := tmp_path / "stacked.nrrd")
    case = LoadCased(None)({"image": series, "label": labels})
    mask, geometry = case["label"], case["geometry"]
    positions = np.linalg.solve(OBLIQUE, geometry.affine)[2, 2] * np.arange(mask.shape[2])
    nearest = np.abs(positions[:, None] - 1e-4 - indices).argmin(1)
    assert np.array_equal(np.delete(mask, 4, 2), np.delete(expected[..., nearest], 4, 2))
    assert np.array_equal(geometry.select_acquired_slices(mask), expected)
    write_mask(nifti := tmp_path / "a.nii.gz", mask, geometry)
    paths = [series, nifti, save_slice_masks(tmp_path / "masks", expected, "{:03}.png")]
    for name, mask_format in MASK_FORMATS.items():
        paths.append(path := tmp_path / f"a{mask_format.suffix}")
        write_case_mask(path, case | {"pred": mask}, {1: "a", 2: "b"}, name)
    for path in paths:
        assert np.array_equal(LoadCased(None)({"image": series, "label": path})["label"], mask)


def save_slice_masks(directory, mask, name, names=None):
    directory.mkdir(parents=True, exist_ok=True)
    for index, values in enumerate(mask.T):
        Image.fromarray(values).save(directory / name.format(names[index] if names else index))
    return directory


@pytest.mark.parametrize(
    ("images", "labels", "name"),
    [
        ("images/{}", "masks/{}", "IM{}.png"),
        ("{}/dicom", "{}/labels", "mask_{:04}.tif"),
        ("{}/DICOM_anon", "{}/Ground", "liver_GT_{:03}.png"),
        ("{}", "{}", "IM{}_mask.png"),
    ],
)
def test_slice_masks_follow_the_names_of_their_slices(tmp_path, images, labels, name):
    numbers = np.random.default_rng(0).permutation(12).tolist()
    for patient in ("p1", "p2"):
        for number, dataset in zip(numbers, make_slices(RAMP, OBLIQUE), strict=True):
            save_dicom(tmp_path / images.format(patient) / f"IM{number}.dcm", dataset)
        save_slice_masks(tmp_path / labels.format(patient), MASK, name, numbers)
    cases = LabeledDataset(tmp_path, image_kind=None).get_cases("train")
    expected_ids = [images.format("p1"), images.format("p2")]
    assert [case["id"] for case in cases] == expected_ids
    assert [case["id"] for case in find_images(tmp_path, "volume")] == expected_ids
    assert all(np.array_equal(case["label"], MASK) for case in load_cases(cases)[0])
    digests = get_content_digests(cases[0])
    save_slice_masks(cases[0]["label"], MASK[::-1], name, numbers)
    assert get_content_digests(cases[0]) != digests


def test_numbered_slice_masks_need_a_declared_order_if_orders_disagree(tmp_path):
    datasets = make_slices(RAMP, OBLIQUE)
    colors = np.array([(0, 0, 0), (255, 0, 0), (0, 0, 255)], np.uint8)[MASK].transpose(3, 0, 1, 2)
    case = {
        "image": save_series(tmp_path / "s", datasets, "1{:02}.dcm"),
        "label": save_slice_masks(tmp_path / "m", colors, "{}.png"),
    }
    declared = {"rgb(255,0,0)": "a", "rgb(0,0,255)": "b"}
    assert np.array_equal(load_cases([case], declared)[0][0]["label"], MASK)
    for index, dataset in enumerate(datasets):
        dataset.InstanceNumber = 12 - index
    save_series(case["image"], datasets, "1{:02}.dcm")
    with pytest.raises(UserError, match='Set "slice_order" in dataset'):
        load_cases([case], declared)
    (description := tmp_path / "dataset.json").write_text('{"slice_order": "instance_number"}')
    assert np.array_equal(load_cases([case], declared, description)[0][0]["label"], MASK[..., ::-1])
    (case["label"] / "4.png").unlink()
    with pytest.raises(UserError, match="has 11 masks, but s has 12 slices"):
        load_cases([case], declared, description)
