import io

import numpy as np
import pytest
from PIL import Image
from pydicom import encaps, uid

from hybridseg.errors import UserError
from hybridseg.io.dicom_pictures import read_dicom
from hybridseg.io.images import PHOTO, get_mask_suffix, is_readable
from support import get_real_data
from ultrasound import generate_screen, make_dicom, save_dicom

GRAY = generate_screen(0)[0]
COLOR = np.stack([GRAY, GRAY // 2, 255 - GRAY], -1)


def create_palette_dataset():
    dataset = make_dicom(GRAY, "PALETTE COLOR")
    ramp = np.arange(256)
    for name, table in zip(("Red", "Green", "Blue"), (ramp, ramp // 2, 255 - ramp), strict=True):
        dataset.add_new(f"{name}PaletteColorLookupTableDescriptor", "US", [256, 0, 16])
        dataset.add_new(
            f"{name}PaletteColorLookupTableData", "OW", (257 * table).astype("<u2").tobytes()
        )
    return dataset


def create_rle_dataset():
    (dataset := make_dicom(COLOR, "RGB")).compress(uid.RLELossless)
    return dataset


def create_jpeg_dataset(syntax):
    dataset, stream = make_dicom(COLOR, "RGB"), io.BytesIO()
    Image.fromarray(COLOR).save(stream, "JPEG", quality=98, subsampling=0)
    dataset.PhotometricInterpretation, dataset.file_meta.TransferSyntaxUID = "YBR_FULL", syntax
    dataset.PixelData = encaps.encapsulate([stream.getvalue()])
    dataset["PixelData"].is_undefined_length = True
    return dataset


@pytest.mark.parametrize(
    ("build", "expected", "tolerance"),
    [
        (lambda: make_dicom(GRAY), GRAY[..., None], 0),
        (lambda: make_dicom(255 - GRAY, "MONOCHROME1"), GRAY[..., None], 0),
        (lambda: make_dicom(GRAY.astype("u2") * 16, bits=12), GRAY[..., None], 1),
        (lambda: make_dicom(4095 - GRAY.astype("u2") * 16, "MONOCHROME1", 12), GRAY[..., None], 1),
        (lambda: make_dicom(COLOR, "RGB"), COLOR, 0),
        (create_palette_dataset, COLOR, 0),
        (create_rle_dataset, COLOR, 0),
        (lambda: create_jpeg_dataset(uid.JPEGBaseline8Bit), COLOR, 2),
    ],
)
def test_display_values_match_for_every_pixel_encoding(tmp_path, build, expected, tolerance):
    values = read_dicom(save_dicom(tmp_path / "IM1", build())).display
    assert values.shape == (3, 160, 110)
    assert np.abs(values.T.astype(float) - expected).mean() <= tolerance


def test_three_gray_frames_are_not_read_as_rgb(tmp_path):
    frames = np.stack([generate_screen(seed)[0] for seed in range(3)])
    path = save_dicom(tmp_path / "a.dcm", make_dicom(frames))
    assert np.array_equal(read_dicom(path).values[1].T, frames)
    assert get_mask_suffix(path) == ".nii.gz"


def test_pixel_spacing_requires_the_region_inside_the_image(tmp_path):
    dataset = make_dicom(GRAY, scale_cm=(0.01, 0.02))
    assert read_dicom(save_dicom(tmp_path / "a", dataset)).pixel_mm == pytest.approx((0.1, 0.2))
    dataset.SequenceOfUltrasoundRegions[0].RegionLocationMaxX1 = 640
    assert read_dicom(save_dicom(tmp_path / "a", dataset)).pixel_mm is None


def test_volume_slice_is_refused_as_2d_image(tmp_path):
    dataset = make_dicom(GRAY)
    assert is_readable(save_dicom(tmp_path / "IM1", dataset), PHOTO)
    dataset.ImagePositionPatient = [0, 0, 0]
    path = save_dicom(tmp_path / "a.dcm", dataset)
    assert not is_readable(path, PHOTO)
    with pytest.raises(UserError, match=r"a\.dcm: is a slice of a volume"):
        read_dicom(path)


def test_unreadable_file_error_names_file_and_cause(tmp_path):
    truncated = save_dicom(tmp_path / "cut.dcm", make_dicom(np.stack([GRAY] * 4)))
    truncated.write_bytes(truncated.read_bytes()[:-20_000])
    (oversized := make_dicom(GRAY)).NumberOfFrames = 10**6
    for path, cause in (
        (truncated, "truncated or damaged"),
        (save_dicom(tmp_path / "huge.dcm", oversized), "too large"),
        (
            save_dicom(tmp_path / "video.dcm", create_jpeg_dataset(uid.MPEG4HP41)),
            "compressed as MPEG",
        ),
    ):
        with pytest.raises(UserError, match=f"{path.name}: .*{cause}"):
            read_dicom(path)


def test_real_ultrasound_files_have_expected_shapes():
    shapes = [
        read_dicom(p).values.shape for p in sorted(get_real_data("dicom/ultrasound").iterdir())
    ]
    assert shapes == [(3, 800, 600, 2), (3, 640, 480), (3, 320, 240, 30)]
