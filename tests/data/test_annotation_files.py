"""labelme, COCO and Pascal VOC annotations as the labels of a data set."""

import json
import shutil

import numpy as np
import pytest
from PIL import ExifTags, Image
from pycocotools import mask as coco_mask

from hybridseg.data.annotation_classes import assign_class_ids
from hybridseg.data.cache import get_content_digests
from hybridseg.data.inputs import find_images
from hybridseg.data.label_encoding import attach_encoding
from hybridseg.data.layouts import LabeledDataset
from hybridseg.data.mask_survey import MaskSurvey
from hybridseg.errors import UserError
from hybridseg.transforms.load import LoadCased
from support import CHECKOUT, read_json

STORED = CHECKOUT / "tests/stored/annotations"
WIDTH, HEIGHT = 24, 16


def load_cases(path):
    """Return the data set's labels, and its loaded cases by id."""
    dataset = LabeledDataset(path, image_kind=None)
    cases = dataset.get_cases("train", "validation", "test")
    survey = MaskSurvey.from_cases(cases, dataset.get_description_paths())
    encoding = survey.infer_encoding(dataset.labels)
    return encoding.labels, {c["id"]: LoadCased()(c) for c in attach_encoding(cases, encoding)}


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))
    return path


def write_images(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (WIDTH, HEIGHT)).save(root / name)


def create_box(x0, y0, x1, y1):
    return [[x0, y0, x1, y0, x1, y1, x0, y1]]


def write_coco(path, images, categories=((1, "lesion"),)):
    """``images`` maps each file name to its (category id, segmentation) pairs."""
    return write_file(
        path,
        {
            "images": [
                {"id": index, "file_name": name, "width": WIDTH, "height": HEIGHT}
                for index, name in enumerate(images)
            ],
            "categories": [{"id": key, "name": name} for key, name in categories],
            "annotations": [
                {"image_id": index, "category_id": key, "segmentation": segmentation}
                for index, objects in enumerate(images.values())
                for key, segmentation in objects
            ],
        },
    )


def write_labelme(path, image_path, *names):
    shapes = [
        {"label": name, "shape_type": "rectangle", "points": [[4 * n, 2], [4 * n + 2, 5]]}
        for n, name in enumerate(names)
    ]
    return write_file(path, {"shapes": shapes, "imagePath": image_path})


BOX = (1, create_box(2, 2, 8, 6))


@pytest.mark.parametrize(
    ("tool", "names", "parts"),
    [
        ("labelme", ["cyst", "lesion"], ["train", "train"]),
        ("label_studio", ["cyst", "lesion"], ["train", "train"]),
        ("cvat_coco", ["lesion", "cyst"], ["train", "validation"]),
        ("cvat_voc", ["lesion", "cyst"], ["train", "validation"]),
        ("roboflow_coco", ["lesion", "cyst"], ["train", "train"]),
        ("roboflow_voc", ["lesion", "cyst"], ["train", "train"]),
    ],
)
def test_files_of_real_tools_give_expected_masks(tool, names, parts):
    labels, cases = load_cases(STORED / tool)
    assert [case["part"] for case in cases.values()] == parts
    for case in cases.values():
        expected = np.array(Image.open(STORED / "expected" / tool / case["files"]["image"].name))
        actual = np.array(list(labels.values()))[case["label"].T]
        assert (actual == np.array(["background", *names])[expected]).all()
    assert len(find_images(STORED / tool)) == 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("tool", ["labelme", "label_studio"])
def test_json_saved_by_an_editor_gives_same_masks(tmp_path, tool, encoding):
    root = shutil.copytree(STORED / tool, tmp_path / tool)
    for path in root.glob("*.json"):
        text = json.dumps(read_json(path), indent="\t").replace("images/", "images\\")
        text = text.replace('"id": 1,', '"id": 1.0,')
        path.write_text(f"// Edited\n{text[:-2]},\n}}", encoding, newline="\r\n")
    for name, case in load_cases(STORED / tool)[1].items():
        assert np.array_equal(load_cases(root)[1][name]["label"], case["label"])


def test_compressed_run_length_mask_is_exact(tmp_path):
    mask = np.asfortranarray(np.random.default_rng(0).integers(0, 2, (HEIGHT, WIDTH), np.uint8))
    encoded = coco_mask.encode(mask)
    write_images(tmp_path, "a.png")
    write_coco(
        tmp_path / "c.json", {"a.png": [(1, encoded | {"counts": encoded["counts"].decode()})]}
    )
    assert np.array_equal(load_cases(tmp_path)[1]["a.png"]["label"].T, mask)


@pytest.mark.parametrize(
    ("objects", "message"),
    [
        ((1, {"size": [HEIGHT, WIDTH], "counts": [5, 5]}), "do not sum"),
        ((1, {"size": [9999, 9999], "counts": "0"}), "width and height"),
        ((1, [[0, 0, 1e30, 0, 5, 5]]), "coordinate"),
        ((1, [[0, 0, 5, 0, 5]]), "not a valid annotation"),
        ((7, BOX[1]), "category_id 7"),
        ((1, []), "boxes are not enough"),
    ],
)
def test_invalid_coco_annotation_is_refused(tmp_path, objects, message):
    write_images(tmp_path, "a.png")
    write_coco(tmp_path / "c.json", {"a.png": [objects]})
    with pytest.raises(UserError, match=message):
        load_cases(tmp_path)


def test_truncated_file_is_refused_by_name(tmp_path):
    root = shutil.copytree(STORED / "cvat_coco", tmp_path / "data")
    path = root / "annotations/instances_val.json"
    path.write_bytes(path.read_bytes()[:-50])
    with pytest.raises(UserError, match=r"instances_val\.json: is not valid JSON"):
        LabeledDataset(root)


def test_resized_image_is_refused(tmp_path):
    write_coco(tmp_path / "c.json", {"a.png": [BOX]})
    Image.new("L", (12, 8)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match=r"24×16.*12×8"):
        load_cases(tmp_path)


@pytest.mark.parametrize("step", [1, -1])
def test_nested_shape_is_visible_in_either_order(tmp_path, step):
    write_images(tmp_path, "a.png")
    objects = [(1, create_box(2, 2, 14, 14)), (2, create_box(6, 6, 10, 10))][::step]
    write_coco(tmp_path / "c.json", {"a.png": objects}, [(1, "disc"), (2, "cup")])
    case = load_cases(tmp_path)[1]["a.png"]
    assert np.bincount(case["label"].ravel())[1:].tolist() == [144 - 16, 16]
    assert "overlap" in case["notes"][0]


def test_roboflow_export_has_parts_patients_and_no_supercategory(tmp_path):
    for part, count in (("train", 3), ("valid", 1), ("test", 1)):
        names = [f"{part[:2]}x_jpg.rf.{n:032x}.jpg" for n in range(count)]
        write_images(tmp_path / part, *names)
        path = write_coco(tmp_path / part / "_annotations.coco.json", {n: [BOX] for n in names})
        categories = [
            {"id": 0, "name": "polyps", "supercategory": "none"},
            {"id": 1, "name": "polyp", "supercategory": "polyps"},
        ]
        write_file(path, read_json(path) | {"categories": categories})
    labels, cases = load_cases(tmp_path)
    assert labels == {"0": "background", "1": "polyp"}
    assert [case["part"] for case in cases.values()] == ["test", *["train"] * 3, "validation"]
    assert len({case["patient"] for case in cases.values()}) == 3


def test_coco_files_are_matched_by_class_name_and_split(tmp_path):
    write_images(tmp_path, "train2017/1.png", "val2017/1.png")
    for part, names in (("train", "ab"), ("val", "ba")):
        path = tmp_path / f"annotations/instances_{part}2017.json"
        write_coco(path, {"1.png": [BOX]}, list(enumerate(names, 1)))
    labels, cases = load_cases(tmp_path)
    assert {name: labels[str(case["label"].max())] for name, case in cases.items()} == {
        "train2017/1.png": "a",
        "val2017/1.png": "b",
    }
    assert list(load_cases(path)[1]) == ["val2017/1.png"]


@pytest.mark.parametrize(
    "name", ["C:\\Users\\me\\images\\a b.png", "/data/upload/1/A B.PNG", "../x/a%20b.png"]
)
def test_image_is_found_under_exported_path(tmp_path, name):
    write_images(tmp_path, "images/a b.png")
    write_coco(tmp_path / "result.json", {name: [BOX]})
    assert load_cases(tmp_path)[1]["images/a b.png"]["label"].sum() == 24


def test_unusable_entries_are_listed_and_image_without_objects_is_background(tmp_path):
    write_images(tmp_path, "p1/a.png", "p3/a.png", "empty.png", "box.png")
    images = {"p1/a.png": [BOX, (2, [])], "p2/a.png": [BOX], "empty.png": [], "box.png": [(1, [])]}
    write_coco(tmp_path / "c.json", images, [(1, "lesion"), (2, "ruler")])
    labels, cases = load_cases(tmp_path)
    assert list(labels.values()) == ["background", "lesion"]
    assert {name: c["label"].sum() for name, c in cases.items()} == {"empty.png": 0, "p1/a.png": 24}
    excluded = LabeledDataset(tmp_path).excluded_files.values()
    assert [str(file) for (file,) in excluded] == [
        *("p2/a.png in c.json", "p3/a.png", "box.png (lesion)", "ruler")
    ]


def test_labelme_pairs_renamed_and_separate_files(tmp_path):
    write_images(tmp_path, *(f"images/{name}.png" for name in "abcd"))
    write_labelme(tmp_path / "images/a.json", "b.png", "Vein")
    write_labelme(tmp_path / "json/second.json", "..\\images\\b.png", "artery", "vein ")
    write_labelme(tmp_path / "json/c.json", "old.png")
    dataset = LabeledDataset(tmp_path)
    assert dataset.labels == {"0": "background", "1": "artery", "2": "Vein"}
    labels = [
        case["label"].name if "label" in case else None for case in dataset.get_cases("train")
    ]
    assert labels == ["a.json", "second.json", "c.json", None]


def test_run_beside_data_set_does_not_change_case_ids(tmp_path):
    shutil.copytree(STORED / "labelme", tmp_path / "set")
    write_file(tmp_path / "run/split.json", {})
    assert list(load_cases(tmp_path)[1]) == ["a.png", "b.png"]


def test_declared_labels_set_ids_by_name(tmp_path):
    write_images(tmp_path, "a.png")
    write_labelme(tmp_path / "a.json", "a.png", "artery", "vein")
    write_file(tmp_path / "dataset.json", {"labels": {"vein": 1, "artery": 300}})
    assert load_cases(tmp_path)[1]["a.png"]["label"][[0, 4], 3].tolist() == [300, 1]
    with pytest.raises(UserError, match=r"class vein.*--labels"):
        assign_class_ids(LabeledDataset(tmp_path).get_cases("train"), {"1": "artery"})


def test_data_list_takes_annotation_files(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    write_labelme(tmp_path / "a.json", "a.png", "lesion")
    write_coco(tmp_path / "c.json", {"a.png": [], "b.png": [BOX]})
    entries = [{"image": "a.png", "label": "a.json"}, {"image": "b.png", "label": "c.json"}]
    write_file(tmp_path / "dataset.json", {"training": entries})
    assert [case["label"].sum() for case in load_cases(tmp_path)[1].values()] == [12, 24]


def test_masks_beside_annotations_need_label_pattern(tmp_path):
    write_images(tmp_path, "images/a.png", "masks/a.png")
    write_coco(tmp_path / "c.json", {"a.png": [BOX]})
    with pytest.raises(UserError, match=r"c\.json.*masks/a\.png.*label_pattern") as error:
        LabeledDataset(tmp_path)
    for pattern, expected in (("*.json", "c.json"), ("masks/*.png", "a.png")):
        assert f'"{pattern}"' in str(error.value)
        write_file(tmp_path / "dataset.json", {"label_pattern": pattern})
        assert [c["label"].name for c in LabeledDataset(tmp_path).get_cases("train")] == [expected]


@pytest.mark.parametrize(
    ("name", "message"), [("lesion", "more than once"), ("spleen", "separate data sets")]
)
def test_second_coco_file_is_refused_or_selected(tmp_path, name, message):
    write_images(tmp_path, "a.png")
    write_coco(tmp_path / "first.json", {"a.png": [BOX]})
    second = write_coco(tmp_path / "second.json", {"a.png": [BOX]}, [(1, name)])
    with pytest.raises(UserError, match=message):
        LabeledDataset(tmp_path)
    assert LabeledDataset(second).get_cases("train")[0]["label"] == second


def test_exif_orientation_is_never_guessed_for_coco(tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.new("L", (WIDTH, HEIGHT)).save(tmp_path / "a.jpg", exif=exif)
    write_coco(tmp_path / "c.json", {"a.jpg": [BOX]})
    with pytest.raises(UserError, match="mask_orientation"):
        load_cases(tmp_path)
    write_file(tmp_path / "dataset.json", {"mask_orientation": "stored"})
    stored = np.zeros((HEIGHT, WIDTH), np.uint8)
    stored[2:6, 2:8] = 1
    assert np.array_equal(load_cases(tmp_path)[1]["a.jpg"]["label"].T, np.rot90(stored, -1))


def test_cache_key_depends_only_on_own_annotation(tmp_path):
    write_images(tmp_path, "a.png", "b.png")
    digests = []
    for objects in ([BOX], [(1, create_box(2, 2, 8, 7))]):
        write_coco(tmp_path / "c.json", {"a.png": [BOX], "b.png": objects})
        digests.append(list(map(get_content_digests, LabeledDataset(tmp_path).get_cases("train"))))
    assert digests[0][0] == digests[1][0]
    assert digests[0][1] != digests[1][1]


def test_voc_label_map_names_colors_and_unlabeled_images_are_left_out(tmp_path):
    root = shutil.copytree(STORED / "cvat_voc", tmp_path / "VOC")
    write_images(root, "JPEGImages/detection_only.jpg")
    lines = ["background:0,0,0::", "green:0,128,0::", "red:128,0,0::"]
    (root / "labelmap.txt").write_text("\r\n".join(lines), "utf-8-sig")
    labels, cases = load_cases(tmp_path)
    assert list(cases) == ["JPEGImages/a.png", "JPEGImages/b.png"]
    assert labels[str(cases["JPEGImages/a.png"]["label"][38, 10])] == "green"
