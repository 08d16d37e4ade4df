"""2D files in every sample format and channel layout are read to their stored values."""

import gzip

import imagecodecs
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps

from hybridseg.errors import UserError
from hybridseg.io.byte_range import to_byte_range
from hybridseg.io.photos import decode, read_image_2d, read_photo, to_pil_image
from hybridseg.transforms.load import LoadCased

DTYPES = ("u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8", "f2", "f4", "f8")


def create_samples(dtype, channel_count=1, seed=0):
    """Return (row, column, channel) noise that is exact in float32, and negative where signed."""
    dtype = np.dtype(dtype)
    highest = 120 if dtype.itemsize == 1 else 1000 if dtype.itemsize == 2 else 3_000_000
    lowest = 1 if dtype.kind == "u" else -highest
    values = np.random.default_rng(seed).integers(lowest, highest, (24, 20, channel_count))
    return (values / 2 if dtype.kind == "f" else values).astype(dtype)


def assert_loads_as(path, samples):
    expected = np.repeat(samples, 3, -1) if samples.shape[-1] == 1 else samples
    case = LoadCased()({"image": path})
    np.testing.assert_array_equal(case["image"].T, expected)
    assert ("display" in case) == (samples.dtype != np.uint8)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("byteorder", "<>")
@pytest.mark.parametrize("compression", [None, "lzw", "zstd"])
def test_gray_tiff_keeps_its_values(tmp_path, dtype, byteorder, compression):
    samples = create_samples(dtype)
    options = {"byteorder": byteorder, "compression": compression, "predictor": bool(compression)}
    options["predictor"] &= dtype not in ("u8", "i8")
    tifffile.imwrite(tmp_path / "a.tif", samples[..., 0], **options)
    assert_loads_as(tmp_path / "a.tif", samples)


def write_planar(path, samples, **options):
    tifffile.imwrite(path, np.moveaxis(samples, -1, 0), **options)


def get_photometric(samples):
    return "rgb" if samples.shape[-1] in (3, 4) else "minisblack"


TIFF_WRITERS = {
    "default": tifffile.imwrite,
    "contiguous": lambda p, s: tifffile.imwrite(p, s, photometric=1, planarconfig="contig"),
    "planar": lambda p, s: write_planar(p, s, photometric=get_photometric(s), planarconfig=2),
    "tiled": lambda p, s: tifffile.imwrite(
        p, s, photometric=get_photometric(s), planarconfig=1, tile=(16, 16), bigtiff=True
    ),
    "ome": lambda p, s: write_planar(p, s, ome=True, photometric=1, metadata={"axes": "CYX"}),
    "imagej": lambda p, s: write_planar(p, s, imagej=True, metadata={"axes": "CYX"}),
    "imagej_one_header": lambda p, s: write_planar(
        p, s, imagej=True, truncate=True, metadata={"axes": "CYX"}
    ),
}


@pytest.mark.filterwarnings("ignore:.*stored as RGB:DeprecationWarning")
@pytest.mark.parametrize("layout", TIFF_WRITERS)
@pytest.mark.parametrize("dtype", ["u1", "u2", "f4"])
@pytest.mark.parametrize("channel_count", [2, 3, 4, 6])
def test_tiff_keeps_all_channels(tmp_path, layout, dtype, channel_count):
    TIFF_WRITERS[layout](tmp_path / "a.tif", samples := create_samples(dtype, channel_count))
    assert_loads_as(tmp_path / "a.tif", samples)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
def test_png_keeps_all_channels(tmp_path, dtype, channel_count):
    samples = create_samples(dtype, channel_count)
    (tmp_path / "a.png").write_bytes(imagecodecs.png_encode(samples))
    assert_loads_as(tmp_path / "a.png", samples)


@pytest.mark.parametrize("maximum", [1023, 65535])
@pytest.mark.parametrize(("magic", "channel_count"), [("P2", 1), ("P3", 3), ("P5", 1), ("P6", 3)])
def test_16_bit_ppm_is_not_scaled_by_its_maxval(tmp_path, magic, channel_count, maximum):
    samples = create_samples("u2", channel_count)
    text = " ".join(map(str, samples.ravel())).encode()
    content = text if magic < "P5" else samples.astype(">u2").tobytes()
    content = f"{magic} 20 24 {maximum}\n".encode() + content
    (tmp_path / "a.ppm.gz").write_bytes(gzip.compress(content))
    assert_loads_as(tmp_path / "a.ppm.gz", samples)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_alpha_that_is_opacity_is_no_channel(tmp_path, dtype):
    samples = create_samples(dtype, 4)
    samples[..., 3] = np.iinfo(dtype).max
    tifffile.imwrite(tmp_path / "padded.tif", samples, photometric="rgb", extrasamples=[0])
    assert_loads_as(tmp_path / "padded.tif", samples[..., :3])
    samples[:15, :, 3] = 0
    tifffile.imwrite(tmp_path / "a.tif", samples)
    assert_loads_as(tmp_path / "a.tif", samples[..., :3] * (samples[..., 3:] > 0))


def test_empty_fourth_channel_does_not_erase_the_others(tmp_path):
    samples = create_samples("u1", 4)
    samples[..., 3] = 0
    tifffile.imwrite(tmp_path / "a.tif", samples)
    assert_loads_as(tmp_path / "a.tif", samples)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_16_bit_color_is_oriented_as_pillow_orients_8_bit_color(tmp_path, orientation):
    samples = create_samples("u1", 3)
    expected = Image.fromarray(samples)
    expected.getexif()[0x0112] = orientation
    tag = (0x0112, "H", 1, orientation, True)
    tifffile.imwrite(tmp_path / "a.tif", samples.astype("u2"), extratags=[tag])
    np.testing.assert_array_equal(
        read_photo(tmp_path / "a.tif").T, ImageOps.exif_transpose(expected)
    )


def test_pyramid_is_read_at_full_resolution(tmp_path):
    samples = create_samples("u2", 3)
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(samples, metadata=None)
        writer.write(samples[::2, ::2], subfiletype=1, metadata=None)
    assert_loads_as(tmp_path / "a.tif", samples)


@pytest.mark.parametrize("axes", ["ZYX", "TYX", None])
def test_slices_and_time_points_are_not_taken_for_channels(tmp_path, axes):
    options = {"imagej": True, "metadata": {"axes": axes}} if axes else {"photometric": 1}
    write_planar(tmp_path / "a.tif", create_samples("u2", 3), **options)
    with pytest.raises(UserError, match="several pages"):
        read_photo(tmp_path / "a.tif")


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_truncated_tiff_is_refused(tmp_path, compression):
    tifffile.imwrite(path := tmp_path / "a.tif", create_samples("u2", 3), compression=compression)
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(UserError, match="truncated"):
        read_photo(path)


def test_channel_files_keep_their_values(tmp_path):
    channels = [create_samples(dtype)[..., 0] for dtype in ("u1", "u2", "i2")]
    paths = [tmp_path / f"a_000{index}.tif" for index in range(3)]
    for path, channel in zip(paths, channels, strict=True):
        tifffile.imwrite(path, channel)
    case = LoadCased()({"image": paths})
    np.testing.assert_array_equal(case["image"].T, np.stack(channels, -1))
    np.testing.assert_array_equal(case["display"][0].T, channels[0])
    np.testing.assert_allclose(case["display"][1].T, channels[1] / 1023 * 255, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["i1", "u4", "i8", "f8"])
def test_masks_of_any_sample_type_keep_their_ids(tmp_path, dtype):
    ids = create_samples("u1")[..., 0] % 4
    tifffile.imwrite(tmp_path / "a.tif", ids.astype(dtype))
    np.testing.assert_array_equal(decode(tmp_path / "a.tif"), ids)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(0, 99), st.sampled_from([-30_000, 4100, 65535]), st.integers(1, 5))
def test_hot_pixels_do_not_change_the_display_scale(seed, value, count):
    clean = np.random.default_rng(seed).integers(500, 3000, (40, 40))
    corrupted = clean.copy()
    corrupted[0, :count] = value
    np.testing.assert_allclose(to_byte_range(corrupted)[1:], clean[1:] / 4095 * 255, rtol=1e-6)
    image = np.asarray(to_pil_image(np.stack([corrupted] * 3)))
    assert image[0, 0, 0] == (255 if value > 0 else 0)


@pytest.mark.parametrize(("factor", "shift"), [(4, 4), (64, 8), (20, 8)])
def test_16_bit_color_is_displayed_by_its_highest_bits_in_use(tmp_path, factor, shift):
    samples = create_samples("u2", 3) * np.uint16(factor)
    tifffile.imwrite(tmp_path / "a.tif", samples)
    np.testing.assert_array_equal(read_image_2d(tmp_path / "a.tif").display.T, samples >> shift)
