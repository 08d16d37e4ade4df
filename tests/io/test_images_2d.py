import gzip

import numpy as np
import pytest
from PIL import Image

from hybridseg.errors import UserError
from hybridseg.io.photos import read_image_2d, read_photo

RGB = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)


@pytest.mark.parametrize("name", ["a.png", "a.TIF", "a.bmp", "a.ppm", "a.webp"])
def test_formats_give_the_same_pixels_indexed_by_x_then_y(tmp_path, name):
    Image.fromarray(RGB).save(tmp_path / name, lossless=True)
    image = read_photo(tmp_path / name)
    assert image.shape == (3, 7, 5)
    assert (image == RGB.T).all()


def test_gzipped_ppm_is_read(tmp_path):
    (tmp_path / "a.ppm.gz").write_bytes(gzip.compress(b"P6 7 5 255\n" + RGB.tobytes()))
    assert (read_photo(tmp_path / "a.ppm.gz") == RGB.T).all()


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_orientation_is_applied(tmp_path, name):
    tags = Image.Exif()
    tags[0x0112] = 6
    Image.fromarray(np.rot90(RGB)).save(tmp_path / name, exif=tags)
    assert (read_photo(tmp_path / name) == RGB.T).all()


@pytest.mark.parametrize("maximum", [1.0, 4095, 65535])
def test_high_bit_depth_gray_is_scaled_for_display(tmp_path, maximum):
    gray = RGB[..., 0] / 255 * maximum
    Image.fromarray(gray.astype(np.float32 if maximum == 1 else np.uint16)).save(tmp_path / "a.tif")
    np.testing.assert_allclose(
        read_image_2d(tmp_path / "a.tif").display[1], RGB[..., 0].T, atol=0.1
    )


def test_transparent_pixels_are_black(tmp_path):
    alpha = np.full((5, 7, 1), 255, np.uint8)
    alpha[0] = 0
    Image.fromarray(np.concatenate([RGB, alpha], 2)).save(tmp_path / "a.png")
    assert (read_photo(tmp_path / "a.png") == (RGB * (alpha > 0)).T).all()


def test_read_errors_name_file_and_cause(tmp_path, monkeypatch):
    noise = Image.effect_noise((200, 200), 50)
    noise.save(tmp_path / "big.png")
    noise.save(tmp_path / "pages.tif", save_all=True, append_images=[noise])
    (tmp_path / "cut.png").write_bytes((tmp_path / "big.png").read_bytes()[:5000])
    (tmp_path / "empty.png").touch()
    (tmp_path / "page.png").write_text("<html>")
    causes = {"cut.png": "truncated", "empty.png": "empty", "page.png": "not an image"}
    causes |= {"pages.tif": "several pages", "gone.png": "No such file"}
    for name, cause in causes.items():
        with pytest.raises(UserError, match=f"{name}.*{cause}"):
            read_photo(tmp_path / name)
    monkeypatch.setattr("hybridseg.io.limits.MAX_PIXELS", 10_000)
    with pytest.raises(UserError, match=r"cut\.png.*too large"):  # The header alone suffices.
        read_photo(tmp_path / "cut.png")
