import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage import data
from skimage.exposure import equalize_adapthist

from hybridseg.data.phantoms import generate_retina_phantom
from hybridseg.errors import UserError
from hybridseg.transforms.clahe import apply_clahe
from hybridseg.transforms.field_of_view import find_field_of_view
from hybridseg.transforms.retina import DetectFieldOfViewd, NormalizeRetinad
from support import compute_dice

FUNDUS, LABEL = (np.array(image).T for image in generate_retina_phantom(0, 300))
DISC = np.hypot(*(np.indices((300, 300)) - 149.5)) < 142.5


def prepare(fundus, **extra):
    case = {
        "image": fundus,
        "files": {"image": "eye.png", "label": "mask.png"},
        "notes": [],
        **extra,
    }
    return NormalizeRetinad(285)(DetectFieldOfViewd()(case))


@given(
    margins=st.tuples(*[st.integers(0, 300)] * 4),
    cut=st.integers(0, 50),
    surround=st.sampled_from([0, 4, 128, 255]),
    exposure=st.floats(0.3, 1),
)
def test_field_of_view_is_detected_in_any_framing(margins, cut, surround, exposure):
    pads = (margins[:2], margins[2:]) if min(margins) > 10 or surround < 10 else ((0, 0), (0, 0))
    rows = slice(cut, 300 - cut)
    fundus = (FUNDUS[:, :, rows] * exposure).astype(np.uint8)
    field = find_field_of_view(np.pad(fundus, ((0, 0), *pads), constant_values=surround))
    assert field.has_rim
    assert field.diameter == pytest.approx(285, rel=0.02)
    assert compute_dice(field.mask, np.pad(DISC[:, rows], pads)) > 0.98


def test_real_fundus_image_with_caption():
    fundus = data.retina().T.copy()
    fundus[:, 20:200, 20:50] = 255
    field = find_field_of_view(fundus)
    assert field.diameter == pytest.approx(1395, rel=0.01)
    assert not field.mask[20:200, 20:50].any()


@pytest.mark.parametrize("fundus", [FUNDUS[:, 70:230, 70:230], np.concatenate([FUNDUS] * 2, 1)])
def test_image_without_circular_edge_is_uncropped_and_flagged(fundus):
    case = prepare(fundus)
    assert case["region"].all()
    assert "scale is a guess" in case["notes"][0]


def test_exposure_and_margins_do_not_change_what_the_network_sees():
    changed = np.pad(FUNDUS * np.float32(0.5), ((0, 0), (40, 90), (0, 7)), constant_values=2)
    first, second = prepare(FUNDUS)["image"], prepare(changed)["image"]
    assert first.shape == second.shape
    assert (first - second).abs().mean() < 0.05


@pytest.mark.parametrize("plane", [LABEL, np.zeros_like(LABEL)])
def test_masks_and_blank_images_are_refused(plane):
    with pytest.raises(UserError, match=r"eye\.png.*not a photo"):
        prepare(np.stack([plane] * 3))


def test_inverted_label_is_refused():
    with pytest.raises(UserError, match=r"mask\.png.*background must be black"):
        prepare(FUNDUS, label=255 - LABEL)


def test_clahe_agrees_with_scikit_image():
    image = data.camera() / 255
    actual = apply_clahe(
        torch.from_numpy(image).float(), torch.ones(512, 512, dtype=torch.bool), clip=2
    )
    expected = equalize_adapthist(image, clip_limit=2 / 256)
    assert np.abs(actual.numpy() - expected).mean() < 0.4 * np.abs(image - expected).mean()


def test_clahe_ignores_the_surround():
    image, inside = torch.from_numpy(FUNDUS[1] / 255).float(), torch.from_numpy(DISC)
    assert apply_clahe(image, inside)[inside].equal(
        apply_clahe(image.where(inside, 0.9), inside)[inside]
    )


def test_shadowed_region_stays_in_field_of_view():
    light = 0.08 + np.linspace(0, 1, 300)[:, None] ** 2
    field = find_field_of_view((FUNDUS * light).astype(np.uint8))
    assert compute_dice(field.mask, DISC) > 0.985


@pytest.mark.parametrize(
    ("limits", "diameter"), [((320, 400), 320), ((200, 400), 285), ((100, 200), 200)]
)
def test_field_of_view_keeps_its_size_between_the_limits(limits, diameter):
    case = DetectFieldOfViewd()({"image": FUNDUS, "files": {"image": "eye.png"}, "notes": []})
    image = NormalizeRetinad(limits[0], max_diameter=limits[1])(case)["image"]
    assert image.shape[1] == pytest.approx(diameter, rel=0.04)
