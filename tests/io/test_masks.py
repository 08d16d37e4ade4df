import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image, ImageFilter

from hybridseg.data.phantoms import generate_retina_phantom
from hybridseg.errors import UserError
from hybridseg.io.images import is_hybridseg_mask, write_mask
from hybridseg.io.masks import read_mask

SHAPE = np.zeros((40, 50), np.uint8)
SHAPE[8:24, 16:40] = 1


def create_palette_image(indices, *colors):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colors).tolist())
    return image


@given(
    st.sampled_from([1, 255, 1000]).flatmap(
        lambda max_id: arrays(
            np.int32, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, max_id)
        )
    )
)
def test_written_ids_round_trip(tmp_path_factory, mask):
    path = tmp_path_factory.mktemp("masks") / "a_seg.png"
    write_mask(path, mask)
    assert np.array_equal(read_mask(path)[0], mask)
    assert is_hybridseg_mask(path)
    with Image.open(path) as image:
        assert image.size == mask.shape
        assert image.mode == ("P" if mask.max() < 256 else "I;16")


ENCODED_MASKS = {
    "ids.png": Image.fromarray(SHAPE),
    "white.gif": Image.fromarray(SHAPE * 255),
    "bit.tif": Image.fromarray(SHAPE > 0),
    "rgb.png": Image.fromarray(SHAPE * 255).convert("RGB"),
    "red.png": Image.fromarray(SHAPE[..., None] * np.uint8([200, 0, 0])),
    "layer.png": Image.fromarray(SHAPE[..., None] * np.uint8([0, 0, 0, 255])),
    "deep.png": Image.fromarray(SHAPE.astype(np.uint16) * 65535),
    "white_first.gif": create_palette_image(1 - SHAPE, (255, 255, 255), (0, 0, 0)),
    "red_first.png": create_palette_image(1 - SHAPE, (255, 0, 0), (0, 0, 0)),
}


@pytest.mark.parametrize("name", ENCODED_MASKS)
def test_all_mask_encodings_give_the_same_foreground(tmp_path, name):
    ENCODED_MASKS[name].save(tmp_path / name)
    mask, warnings = read_mask(tmp_path / name)
    assert np.array_equal(mask > 0, SHAPE.T > 0)
    assert not warnings
    assert not is_hybridseg_mask(tmp_path / name)


@pytest.mark.parametrize("name", ["lossy.jpg", "soft.png"])
def test_blurred_masks_are_thresholded_with_a_warning(tmp_path, name):
    Image.fromarray(SHAPE * 255).filter(ImageFilter.GaussianBlur(1.5)).save(tmp_path / name)
    mask, warnings = read_mask(tmp_path / name)
    assert (mask != SHAPE.T).sum() <= 12
    assert "thresholded at half" in warnings[0]


def test_ambiguous_masks_are_refused(tmp_path):
    colors = SHAPE[..., None] * np.uint8([255, 0, 0])
    colors[0, :5] = (0, 255, 0)
    Image.fromarray(colors).save(tmp_path / "colors.png")
    Image.fromarray(SHAPE * 2).save(tmp_path / "ids.jpg")
    with pytest.raises(UserError, match=r"colors\.png.*several colours"):
        read_mask(tmp_path / "colors.png")
    with pytest.raises(UserError, match=r"ids\.jpg.*PNG"):
        read_mask(tmp_path / "ids.jpg")


def test_gray_levels_are_classes_in_areas_and_blending_on_edges(tmp_path):
    vessels = generate_retina_phantom(0, 300)[1]
    vessels.reduce(2).save(tmp_path / "shrunk.png")
    assert set(np.unique(read_mask(tmp_path / "shrunk.png")[0])) == {0, 1}
    column_levels = np.uint8([85, 170, 255]).repeat(100)
    Image.fromarray((np.array(vessels) > 0) * column_levels).save(tmp_path / "classes.png")
    assert set(np.unique(read_mask(tmp_path / "classes.png")[0])) == {0, 85, 170, 255}
