"""One encoding is inferred from all masks of a data set."""

import io
import json

import nibabel
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageFilter, ImageOps

from hybridseg.data.classes import parse_declaration, read_declared_labels
from hybridseg.data.mask_survey import MaskSurvey
from hybridseg.data.phantoms import generate_retina_phantom
from hybridseg.errors import UserError
from hybridseg.io.images import write_mask
from hybridseg.io.mask_encoding import MaskEncoding
from hybridseg.io.volumes import read_volume_mask
from hybridseg.transforms.load import LoadCased

BLACK, WHITE = (0, 0, 0), (255, 255, 255)
RED, GREEN, BLUE = (255, 0, 0), (0, 255, 0), (0, 0, 255)


def make_classes(size=96):
    """Return a disc of class 1 around class 2, and a separate disc of class 2."""
    y, x = np.indices((size, size)) * 96 / size
    first, second = np.hypot(x - 33, y - 35), np.hypot(x - 72, y - 70)
    return np.where((first < 9) | (second < 13), 2, first < 21).astype(np.uint8)


CLASSES = make_classes()
DISC = (CLASSES > 0).astype(np.uint8)


def create_mask(classes, *values, dtype=np.uint8):
    return Image.fromarray(np.array(values, dtype)[classes])


def create_palette_image(indices, *colors):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colors).tolist())
    return image


def reopen_as_jpeg(image, quality=75):
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return Image.fromarray(np.array(Image.open(buffer)))


@pytest.fixture
def decode_all(tmp_path):
    """Save masks by file name. Return their ids, indexed (row, column), and the encoding."""

    def decode(masks, declared=None, previous=None, quality=75, **description):
        cases = []
        for name, mask in masks.items():
            mask.save(tmp_path / name, quality=quality)
            Image.new("L", mask.size).save(image := tmp_path / f"image_{name}.png")
            cases.append({"image": image, "label": tmp_path / name})
        (path := tmp_path / "dataset.json").write_text(json.dumps(description))
        encoding = MaskSurvey.from_cases(cases, [path]).infer_encoding(declared, previous)
        loaded = (LoadCased()(case | {"label_encoding": encoding}) for case in cases)
        return [case["label"].T for case in loaded], encoding

    return decode


def make_thin_ids():
    ids = np.zeros((64, 64), np.uint8)
    ids[8:10], ids[18], ids[28:30], ids[40, 40] = 1, 2, 255, 3
    return ids


def make_many_ids(count):
    ids = (np.arange(120)[:, None] // 8 * 15 + np.arange(120) // 8) % count
    ids[:3] = 255
    return ids.astype(np.uint8)


@pytest.mark.parametrize("is_declared", [False, True])
@pytest.mark.parametrize("ids", [make_thin_ids(), make_many_ids(20), make_many_ids(150)])
def test_lossless_ids_beside_255_are_preserved(decode_all, ids, is_declared):
    declared = {str(value): f"c{value}" for value in np.unique(ids)} if is_declared else None
    only_white = np.where(ids == 255, ids, 0)
    masks = {"a.png": Image.fromarray(ids), "b.png": Image.fromarray(only_white)}
    (first, second), _ = decode_all(masks, declared)
    assert np.array_equal(first, ids)
    assert np.array_equal(second, only_white)


BLUR_FILTERS = {
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(1.2)),
    "wide_blur": lambda image: image.filter(ImageFilter.GaussianBlur(2.5)),
    "lanczos": lambda image: image.resize((149, 149)).resize((96, 96), Image.Resampling.LANCZOS),
    "former_jpeg": reopen_as_jpeg,
}


@pytest.mark.parametrize("blur", BLUR_FILTERS.values(), ids=BLUR_FILTERS)
def test_soft_and_hard_binary_masks_are_one_class(decode_all, blur):
    masks = {
        "soft.png": blur(create_mask(DISC, 0, 255)),
        "lossy.jpg": create_mask(DISC, 0, 255),
        "white.png": create_mask(DISC, 0, 255),
        "ones.png": create_mask(DISC, 0, 1),
        "empty.jpg": create_mask(DISC, 0, 0),
        "full.jpg": create_mask(DISC, 255, 255),
    }
    (*discs, empty, full), encoding = decode_all(masks)
    assert encoding.binary
    assert all(np.mean((ids > 0) != DISC) < 0.008 for ids in discs)
    assert full.all()
    assert not empty.any()


@pytest.mark.parametrize("suffix", [".png", ".jpg"])
@pytest.mark.parametrize("factor", [2, 3])
def test_anti_aliased_vessels_are_thresholded(decode_all, suffix, factor):
    vessels = generate_retina_phantom(0, 600)[1].reduce(factor)
    (ids,), encoding = decode_all({f"a{suffix}": vessels}, quality=95)
    assert encoding.binary
    assert np.mean(ids != (np.array(vessels) >= 128)) < 0.01


def test_undeclared_class_among_jpegs_is_not_thresholded(decode_all):
    masks = {"a.jpg": create_mask(DISC, 0, 255), "b.png": create_mask(CLASSES, 0, 128, 255)}
    with pytest.raises(UserError, match=r"b\.png.*not among the classes.*: 128"):
        decode_all(masks, {"0": "background", "1": "lesion"})


def test_upsampled_soft_mask_is_thresholded(decode_all):
    soft = BLUR_FILTERS["blur"](create_mask(DISC, 0, 255)).resize(
        (288, 288), Image.Resampling.NEAREST
    )
    (ids,), _ = decode_all({"a.png": soft})
    assert np.array_equal(ids, np.array(soft) >= 128)


def test_soft_16_bit_mask_is_thresholded(decode_all):
    soft = np.array(BLUR_FILTERS["blur"](create_mask(DISC, 0, 255))).astype(np.uint16) * 257
    (ids,), _ = decode_all({"a.png": Image.fromarray(soft)})
    assert np.array_equal(ids, soft > 2**15)


@pytest.mark.parametrize("quality", [50, 75, 95])
@pytest.mark.parametrize("values", [(0, 128, 255), (0, 100, 200), (0, 255, 85)])
def test_multi_level_jpeg_keeps_its_classes(decode_all, values, quality):
    masks = {"a.jpg": create_mask(CLASSES, *values), "b.jpg": create_mask(DISC * 2, *values)}
    declared = {str(value): f"c{value}" for value in values} if quality < 75 else None
    (two_class_mask, one_class_mask), _ = decode_all(masks, declared, quality=quality)
    assert np.mean(two_class_mask != np.array(values)[CLASSES]) < 0.003
    assert set(np.unique(one_class_mask)) == {0, values[2]}


@pytest.mark.parametrize("blur", BLUR_FILTERS.values(), ids=BLUR_FILTERS)
def test_soft_edges_add_no_ring_of_the_middle_class(decode_all, blur):
    (ids,), _ = decode_all({"a.png": blur(create_mask(CLASSES, 0, 128, 255))})
    assert len(np.unique(ids)) == 3
    assert np.mean(np.digitize(ids, [64, 192]) != CLASSES) < 0.015
    assert set(np.unique(ids[56:, 56:])) == {0, 255}


def test_thin_class_in_jpeg_is_preserved(decode_all):
    classes = DISC * 2
    classes[4:7, 5:90] = 1
    (ids,), _ = decode_all({"a.jpg": create_mask(classes, 0, 128, 255)}, quality=90)
    assert len(np.unique(ids)) == 3
    assert np.mean(np.digitize(ids, [64, 192]) != classes) < 0.003


@pytest.mark.parametrize("values", [(0, 1, 2), (0, 10, 255)])
def test_jpeg_with_close_ids_is_refused(decode_all, values):
    with pytest.raises(UserError, match=r"a\.jpg.*blurred its class ids"):
        decode_all({"a.jpg": create_mask(make_classes(256), *values)})


@pytest.mark.parametrize("suffix", [".png", ".gif", ".jpg"])
@pytest.mark.parametrize("background", [BLACK, WHITE])
def test_colors_get_the_same_id_in_every_mask(decode_all, suffix, background):
    colors = (background, BLUE, RED)
    layouts = {"a": DISC * 2, "b": DISC, "c": CLASSES}
    masks = {name + suffix: create_mask(classes, *colors) for name, classes in layouts.items()}
    decoded, encoding = decode_all(masks, quality=90)
    assert len(encoding.labels) == 3
    for ids, expected in zip(decoded, layouts.values(), strict=True):
        assert np.mean(ids != expected) <= 0.005 * (suffix == ".jpg")


@pytest.mark.parametrize("other", [(0, 0, 100), (128, 0, 0), (128, 128, 128)])
def test_dark_and_gray_colors_are_classes(decode_all, other):
    (ids,), _ = decode_all({"a.png": create_mask(CLASSES, BLACK, other, RED)})
    assert np.array_equal(ids, CLASSES)


def test_declared_colors_name_and_merge_classes(decode_all):
    declared = {"#ff0000": "artery", "rgb(0,0,255)": "vein", "#00ff00": "artery"}
    masks = {
        "a.png": create_mask(CLASSES, BLACK, RED, BLUE),
        "b.png": create_mask(DISC, BLACK, GREEN),
    }
    (first, second), encoding = decode_all(masks, declared)
    assert encoding.labels == {"0": "background", "1": "artery", "2": "vein"}
    assert np.array_equal(first, CLASSES)
    assert np.array_equal(second, DISC)


def test_two_colors_are_not_one_declared_class(decode_all):
    masks = {"a.png": create_mask(DISC, BLACK, RED), "b.png": create_mask(DISC, BLACK, GREEN)}
    with pytest.raises(UserError, match=r"a\.png.*rgb\(255,0,0\).*--labels"):
        decode_all(masks, {"0": "background", "1": "lesion"})


def test_recorded_encoding_keeps_ids_for_a_subset(decode_all):
    _, encoding = decode_all({"a.png": create_mask(CLASSES, BLACK, BLUE, RED)})
    recorded = MaskEncoding.from_json(json.loads(json.dumps(encoding.to_json())))
    assert recorded == encoding
    (ids,), _ = decode_all({"b.png": create_mask(DISC, BLACK, RED)}, previous=recorded)
    assert np.array_equal(ids, DISC * 2)


def test_palette_of_a_tool_gives_indices(decode_all):
    masks = {
        "a.png": create_palette_image(CLASSES, BLACK, WHITE, RED, GREEN),
        "b.png": create_palette_image(DISC, BLACK, WHITE, RED, GREEN),
        "c.png": create_palette_image(DISC * 2, BLACK, GREEN, BLUE, RED),
    }
    decoded, _ = decode_all(masks)
    assert np.array_equal(decoded, [CLASSES, DISC, DISC * 2])


@pytest.mark.parametrize("colors", [(WHITE, BLACK), (WHITE, RED), (BLACK, BLACK)])
def test_transparent_palette_entry_is_background(decode_all, colors):
    (mask := create_palette_image(DISC, *colors)).info["transparency"] = 0
    assert np.array_equal(decode_all({"a.png": mask})[0][0] > 0, DISC)


def test_palette_without_distinct_colors_gives_indices(decode_all):
    (ids,), _ = decode_all({"a.png": create_palette_image(CLASSES, BLACK, BLACK, BLACK)})
    assert np.array_equal(ids, CLASSES)


def test_ambiguous_palettes_are_refused_until_declared(decode_all):
    masks = {
        "a.png": create_palette_image(DISC, BLACK, RED),
        "b.png": create_palette_image(DISC, BLACK, GREEN),
    }
    with pytest.raises(UserError, match="mask_palette"):
        decode_all(masks)
    assert np.array_equal(decode_all(masks, mask_palette="indices")[0], [DISC, DISC])
    assert np.array_equal(decode_all(masks, mask_palette="colors")[0], [DISC * 2, DISC])
    with pytest.raises(UserError, match='must be "indices" or "colors"'):
        decode_all(masks, mask_palette="rgb")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("a.png", (255, 128, 0)),
        ("a.png", (255, 0, 0)),
        ("a.jpg", (255, 0, 0)),
        ("a.png", (2, 3, 1)),
    ],
)
def test_foreground_border_is_refused_until_declared(decode_all, name, values):
    masks = {name: create_mask(CLASSES, *values)}
    with pytest.raises(UserError, match=r"fills the whole border.*background.*--labels"):
        decode_all(masks)
    names = dict(zip(map(str, values), ("background", "disc", "cup"), strict=True))
    (ids,), encoding = decode_all(masks, names)
    decoded_names = np.vectorize(lambda class_id: encoding.labels[str(class_id)])(ids)
    assert np.array_equal(decoded_names, np.array([names[str(v)] for v in values])[CLASSES])
    assert np.array_equal(ids > 0, DISC)


def test_uniform_border_is_refused_without_a_named_background(decode_all):
    with pytest.raises(UserError, match="255 fills the whole border"):
        decode_all(
            {"a.png": create_mask(CLASSES, 255, 128, 0)}, {"0": "cup", "128": "a", "255": "b"}
        )


def test_one_inverted_mask_among_many_is_refused(decode_all):
    masks = {f"{index}.png": create_mask(DISC, 0, 255) for index in range(5)}
    with pytest.raises(UserError, match=r"odd\.png: 255 fills the whole border"):
        decode_all(masks | {"odd.png": create_mask(DISC, 255, 0)})
    decode_all(masks | {"odd.png": create_mask(DISC, 255, 0)}, {"0": "background", "255": "tissue"})


def test_foreground_that_mostly_fills_the_image_is_accepted(decode_all):
    cells = np.ones((96, 96), np.uint8)
    cells[30], cells[:, 50] = 0, 0
    masks = {"a.png": create_mask(cells, 0, 255), "b.png": create_mask(cells.T, 0, 255)}
    decoded, _ = decode_all(masks | {"c.png": create_mask(DISC, 255, 0)})
    assert np.array_equal(decoded[0] > 0, cells)


@pytest.mark.parametrize("block_size", [1, 4])
def test_instance_ids_are_refused_with_their_count(decode_all, block_size):
    ids = np.kron(np.arange(1024).reshape(32, 32), np.ones((block_size, block_size)))
    with pytest.raises(UserError, match=r"a\.png: holds 1024 distinct values"):
        decode_all({"a.png": Image.fromarray(ids.astype(np.uint16))})


def test_image_among_soft_masks_is_refused(decode_all):
    image = np.random.default_rng(0).normal(128, 40, DISC.shape).clip(0, 255).astype(np.uint8)
    masks = {f"{index}.jpg": create_mask(DISC, 0, 255) for index in range(4)}
    with pytest.raises(UserError, match=r"image\.jpg: holds \d+ distinct values"):
        decode_all(masks | {"image.jpg": Image.fromarray(image)})


def test_background_may_be_declared_in_nnunet_form(tmp_path):
    (path := tmp_path / "dataset.json").write_text('{"labels": {"background": 255, "cup": 0}}')
    assert parse_declaration(read_declared_labels(path)).ids == {255: 0, 0: 255}
    assert parse_declaration({"0": "unlabeled", "1": "background"}).is_identity


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2"])
@pytest.mark.parametrize("highest", [1, 12, 117])
def test_scaled_nifti_ids_are_rounded(tmp_path, dtype, highest):
    ids = np.arange(highest + 1.0)[:, None, None] * np.ones((1, 3, 3))
    nibabel.Nifti1Image(ids, np.eye(4), dtype=dtype).to_filename(tmp_path / "a.nii")
    assert np.array_equal(read_volume_mask(tmp_path / "a.nii").values, ids)


@pytest.mark.parametrize("values", [[0, 1 / 255], [0, 0.5, 1], [0, 0.8, 1, 117]])
def test_fractional_nifti_values_are_refused(tmp_path, values):
    nibabel.Nifti1Image(np.float32(values)[:, None, None], np.eye(4)).to_filename(
        tmp_path / "a.nii"
    )
    with pytest.raises(UserError, match="class ids must be whole"):
        read_volume_mask(tmp_path / "a.nii")


def write_rotated_case(directory, orientation, size, grid):
    """Write a 2D image with an EXIF tag whose bright pixels are the mask's foreground."""
    stored = Image.new("L", size)
    stored.paste(255, (2, 3, 9, 7))
    stored.getexif()[ExifTags.Base.Orientation] = orientation
    case = {key: directory / f"{key}_{orientation}_{size[0]}.png" for key in ("image", "label")}
    stored.save(case["image"], exif=stored.getexif())
    mask = stored if grid == "stored" else ImageOps.exif_transpose(stored)
    Image.fromarray(np.array(mask)).save(case["label"])
    return case


def assert_aligned(cases, descriptions=()):
    encoding = MaskSurvey.from_cases(cases, descriptions).infer_encoding(None)
    for case in cases:
        loaded = LoadCased()(case | {"label_encoding": encoding, "region": case["label"]})
        assert np.array_equal(loaded["label"], loaded["original"][0])


@pytest.mark.parametrize("grid", ["stored", "upright"])
@pytest.mark.parametrize("size", [(20, 20), (24, 20)])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_or_refused(tmp_path, orientation, size, grid):
    cases = [write_rotated_case(tmp_path, orientation, size, grid)]
    if orientation == 1 or (orientation > 4 and size[0] != size[1]):
        assert_aligned(cases)
        return
    with pytest.raises(UserError, match=r"EXIF orientation.*mask_orientation"):
        assert_aligned(cases)
    (path := tmp_path / "dataset.json").write_text(json.dumps({"mask_orientation": grid}))
    assert_aligned(cases, [path])
    assert_aligned([*cases, write_rotated_case(tmp_path, 6, (30, 20), grid)])


def test_tagged_and_hybridseg_masks_need_no_orientation(tmp_path):
    case = write_rotated_case(tmp_path, 3, (20, 20), "stored")
    assert_aligned([case | {"label": case["image"]}])
    write_mask(case["label"], LoadCased()({"image": case["image"]})["original"][0])
    assert_aligned([case])
