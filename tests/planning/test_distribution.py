import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as st_numpy
from PIL import Image
from scipy import ndimage
from skimage import data as samples

from distribution_check.sources import TEST_HALF, load_cases, to_case
from hybridseg.data.phantoms import generate_retina_phantom
from hybridseg.errors import UserError
from hybridseg.io.geometry import Geometry
from hybridseg.planning.distribution import (
    MAX_DISTANCE,
    NOTE_DISTANCE,
    CheckDistributiond,
    fit_reference,
    measure_deviation,
    measure_regions,
)
from hybridseg.planning.image_statistics import (
    SIGMAS,
    _blur,
    compute_image_statistics,
    iterate_region_statistics,
)
from hybridseg.transforms.load import LoadCased
from scans import generate_abdomen
from support import BUNDLE, CHECKOUT, get_real_data, read_json

RETINA_REFERENCE = read_json(BUNDLE / "configs/metadata.json")["training_distribution"]
ONE_CAMERA = RETINA_REFERENCE[:1]  # The component of DRIVE's 20 training images.
FUNDUS = samples.retina()[::2, ::2]


def describe_pixels(pixels):
    return compute_image_statistics(to_case(np.asarray(pixels)))


def describe_volume(values, affine):
    geometry = Geometry(values.shape, affine)
    return compute_image_statistics({"original": values[None], "geometry": geometry})


def describe_phantoms(seeds):
    return [describe_pixels(generate_retina_phantom(seed, 200)[0]) for seed in seeds]


def describe_tiles(texture, count):
    return [describe_pixels(texture[25 * i :][:160, 25 * i :][:, :160]) for i in range(count)]


def get_distance(statistics, reference=RETINA_REFERENCE, accepts_gray=True):
    return measure_deviation(statistics, reference, accepts_gray).distance


def get_region_distance(case, reference=RETINA_REFERENCE):
    return measure_regions(iterate_region_statistics(case), reference, True).distance


@given(shape=st.tuples(st.integers(4, 70), st.integers(4, 70)), sigma=st.sampled_from(SIGMAS))
def test_blur_equals_gaussian_filter(shape, sigma):
    image = np.random.default_rng(0).random(shape, np.float32)
    expected = ndimage.gaussian_filter(image, sigma, truncate=3)
    np.testing.assert_allclose(_blur(image, sigma), expected, atol=1e-6)


def test_lateral_lesion_is_not_flagged():
    pixels = FUNDUS.copy()
    pixels[90:-90, 400:620] = np.minimum(samples.gravel(), 200)[:, :220, None].repeat(2, 0)[
        :526
    ] * [1.2, 1.2, 0.6]
    assert get_distance(describe_pixels(pixels), ONE_CAMERA) > NOTE_DISTANCE
    assert get_region_distance(to_case(pixels), ONE_CAMERA) < NOTE_DISTANCE


@pytest.mark.parametrize(
    "pixels",
    [
        pytest.param(FUNDUS, id="another camera"),
        pytest.param(FUNDUS[..., 1], id="red-free"),
        pytest.param(FUNDUS * 0.3, id="underexposed"),
        pytest.param(255 * (FUNDUS / 255) ** 0.7, id="gamma"),
        pytest.param(np.rot90(FUNDUS), id="rotated"),
        pytest.param(FUNDUS[150:-150, 150:-150], id="cropped"),
        pytest.param(np.pad(FUNDUS, [(50, 700), (900, 9), (0, 0)]), id="large frame"),
        pytest.param(np.pad(FUNDUS, [(90, 90)] * 2 + [(0, 0)], constant_values=255), id="page"),
        pytest.param(np.where(FUNDUS[..., :1] > 40, FUNDUS, 210), id="gray surround"),
        pytest.param(Image.fromarray(FUNDUS).resize((128, 128)), id="thumbnail"),
        pytest.param(generate_retina_phantom(0)[0], id="phantom"),
    ],
)
def test_retina_reference_accepts_fundus_variants_without_a_note(pixels):
    assert get_distance(describe_pixels(pixels)) < NOTE_DISTANCE


def test_retina_reference_refuses_non_medical_images_and_angiograms():
    images = [compute_image_statistics(case) for case in load_cases(None, "non-medical", TEST_HALF)]
    images.append(describe_pixels((230 - FUNDUS[..., 1].astype(int)) * (FUNDUS[..., 0] > 40)))
    distances = sorted(map(get_distance, images))
    assert distances[0] > NOTE_DISTANCE
    assert distances[1] > MAX_DISTANCE


@pytest.mark.parametrize("image_count", [1, 3])
def test_reference_of_few_images_accepts_their_kind_only(image_count):
    reference = fit_reference(describe_phantoms(range(image_count)))
    assert all(get_distance(x, reference) < NOTE_DISTANCE for x in describe_phantoms(range(5, 9)))
    assert get_distance(describe_pixels(samples.grass()), reference) > MAX_DISTANCE


def test_reference_accepts_a_rare_second_kind_but_no_third():
    phantoms, bricks = describe_phantoms(range(4)) * 10, describe_tiles(samples.brick(), 2)
    assert get_distance(bricks[0], fit_reference(phantoms)) > MAX_DISTANCE
    reference = json.loads(json.dumps(fit_reference(phantoms + bricks)))
    assert all(get_distance(x, reference) <= MAX_DISTANCE for x in phantoms + bricks)
    assert get_distance(describe_pixels(samples.hubble_deep_field()), reference) > MAX_DISTANCE


def test_fine_tuning_keeps_the_parent_reference_only_for_the_same_kind():
    same_kind = fit_reference(describe_phantoms(range(2)), ONE_CAMERA)
    assert same_kind[:1] == ONE_CAMERA
    assert same_kind[1]["image_count"] == 22
    other_kind = fit_reference(describe_tiles(samples.grass(), 3), RETINA_REFERENCE)
    assert get_distance(describe_pixels(FUNDUS), other_kind) > MAX_DISTANCE


def test_color_tint_is_not_refused():
    reference = fit_reference(describe_tiles(samples.gravel(), 8))
    tinted = describe_pixels(samples.gravel()[:160, :160, None] * [1, 0.75, 0.4])
    assert 2 < get_distance(tinted, reference, accepts_gray=False) < NOTE_DISTANCE


def test_volume_statistics_ignore_axis_order_ct_clipping_and_outliers():
    values, _, affine = generate_abdomen(0)
    (expected,) = describe_volume(values, affine)
    changed = values.clip(-125, 275).astype(np.float32)
    changed[0, 0, 12] = np.finfo(np.float32).max
    (actual,) = describe_volume(changed.transpose(2, 0, 1), affine[:, [2, 0, 1, 3]])
    assert actual == pytest.approx(expected, abs=0.02)
    (doubled,) = describe_volume(values, affine * [2, 2, 2, 1])
    assert doubled["physical_size"] - expected["physical_size"] == pytest.approx(np.log(2))


@given(
    st_numpy.arrays(
        np.uint8, st.tuples(st.integers(1, 5), st.integers(1, 40), st.integers(1, 300))
    ),
    st.booleans(),
)
@pytest.mark.filterwarnings("error")
def test_statistics_are_finite_for_any_image(values, is_volume):
    image = describe_volume(values, np.eye(4)) if is_volume else None
    image = image or compute_image_statistics({"original": values})
    assert np.isfinite([list(channel.values()) for channel in image]).all()
    assert get_distance(image, fit_reference([image]), accepts_gray=False) < 0.1


def test_refusal_names_the_flag_that_turns_it_into_a_note():
    case = to_case(samples.grass()) | {"files": {"image": "a.png"}, "notes": []}
    with pytest.raises(UserError, match=r"a\.png: .*another kind.*--refuse_unfamiliar False"):
        CheckDistributiond(RETINA_REFERENCE, True, True)(case)
    (note,) = CheckDistributiond(RETINA_REFERENCE, False, True)(case)["notes"]
    assert "another kind" in note


def test_image_within_wide_tolerances_is_refused_if_another_kind_fits_better():
    case = to_case(FUNDUS) | {"files": {"image": "a.png"}, "notes": []}
    other = fit_reference([compute_image_statistics(case)])
    (wide,) = fit_reference([describe_pixels(samples.grass())])
    wide["scale"] = 20
    assert CheckDistributiond([wide], True, False)(case)["notes"] == []
    assert CheckDistributiond(other, True, False, {"grass": [wide]})(case)["notes"] == []
    with pytest.raises(UserError, match="nearer to those of retina"):
        CheckDistributiond([wide], True, False, {"retina": other})(case)


def test_every_shipped_model_has_a_reference():
    for weights in CHECKOUT.glob("bundles/*/models/model.pt"):
        assert read_json(weights.parents[1] / "configs/metadata.json")["training_distribution"]


@pytest.mark.parametrize(
    ("name", "pattern"), [("DRIVE", "*/images/*"), ("STARE", "stare-images/*")]
)
def test_retina_reference_accepts_all_real_fundus_images(name, pattern):
    cases = (LoadCased()({"image": path}) for path in get_real_data(name).glob(pattern))
    assert max(map(get_region_distance, cases)) < MAX_DISTANCE
