import base64
import codecs
import io
import re
import warnings

import numpy as np
import pytest
from PIL import Image

from hybridseg.data.classes import Classes
from hybridseg.inference.manifest import OutputManifest
from hybridseg.io.geometry import Geometry
from hybridseg.metrics.accumulator import MetricAccumulator
from hybridseg.metrics.statistics import Estimate
from hybridseg.reports.comparison import Gallery
from hybridseg.reports.evaluation import EvaluationReport
from hybridseg.reports.inference import InferenceReport
from hybridseg.reports.plots import plot_intervals
from hybridseg.reports.tables import write_csv
from hybridseg.reports.views import View
from hybridseg.training.outcome import TrainingOutcome
from support import read_csv

CLASSES = Classes({"0": "background", "1": "lesion"})


def make_case(shape, tmp_path, **values):
    """Return a scored case whose image is bright in its first rows, outside the mask."""
    image, mask = np.zeros((3 if len(shape) == 2 else 1, *shape), np.uint8), np.zeros(shape, "u1")
    image[:, :, :6], mask[10:14, 10:14] = 255, 1
    case = {"id": "a", "original": image, "notes": [], "dice": 0.5, "maps": {}}
    case |= dict.fromkeys(("pred", "label", "pred_indices", "label_indices"), mask)
    case |= {"geometry": Geometry(shape, np.eye(4))} if len(shape) == 3 else {}
    return case | {"mask_name": tmp_path / "a_seg.png"} | values


def write_inference_report(case, directory, outcome=None, embed_burned_in=False):
    report = InferenceReport(CLASSES, [], [], outcome or TrainingOutcome(), embed_burned_in)
    report.write(OutputManifest(directory, "inference"), [case], report.create_entry, [])
    return (directory / "report.html").read_text()


def get_bright_fractions(text):
    """Return each embedded JPEG's fraction of pixels that are brighter than dark gray."""
    encoded = re.findall(r"data:image/jpeg;base64,([\w+/=]+)", text)
    images = (Image.open(io.BytesIO(base64.b64decode(content))) for content in encoded)
    return [np.mean(np.asarray(image).min(-1) > 100) for image in images]


@pytest.mark.parametrize("shape", [(24, 24), (24, 24, 24)])
@pytest.mark.parametrize("is_embedded", [False, True])
def test_burned_in_image_is_embedded_only_on_request(shape, is_embedded, tmp_path):
    case = make_case(shape, tmp_path, burned_in_annotation=True)
    page = write_inference_report(case, tmp_path, embed_burned_in=is_embedded)
    assert ("--embed_burned_in" in page) != is_embedded
    empty = np.zeros(shape, np.uint8)
    case |= dict.fromkeys(("label", "pred_indices", "label_indices"), empty)
    (evaluation := EvaluationReport(is_embedded)).add(case)
    (gallery := Gallery(tmp_path, is_embedded)).add("network", case)
    fractions = get_bright_fractions(f"{page} {evaluation.worst} {gallery.select_cases()}")
    assert len(fractions) == 5
    assert min(fractions) > 0.05 if is_embedded else max(fractions) == 0


@pytest.mark.parametrize(
    ("shape", "column", "expected"), [((24, 24, 5), "ml", "0.08"), ((24, 24, 1), "mm2", "16.0")]
)
def test_physical_sizes_need_a_stated_voxel_size(shape, column, expected, tmp_path):
    for has_spacing in (True, False):
        geometry = Geometry(shape, np.eye(4), has_spacing=has_spacing)
        page = write_inference_report(make_case(shape, tmp_path, geometry=geometry), tmp_path)
        (row,) = read_csv(tmp_path / "measurements.csv")
        assert row[column] == (expected if has_spacing else "")
        assert bool(re.search(r"\d (ml|mm²)", page)) == has_spacing


@pytest.mark.parametrize("dice", [0.1, 0.9])
def test_report_states_validation_dice_and_flags_failed_model(dice, tmp_path):
    outcome = TrainingOutcome(validation_dice=dice)
    page = write_inference_report(make_case((24, 24), tmp_path), tmp_path, outcome)
    assert f"validation Dice is {dice:.4f}" in page
    assert ("unreliable" in read_csv(tmp_path / "measurements.csv")[0]["notes"]) == (dice == 0.1)


@pytest.mark.parametrize("channel_count", [1, 2, 3, 5])
@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("u2", 256, 4095), ("i2", -1024, 1023), ("f4", 0.0, 1.0)]
)
def test_view_scales_true_values_of_any_channel_count(channel_count, dtype, low, high):
    image = np.full((channel_count, 24, 16), low, dtype)
    image[:, 12:] = high
    thumbnail = np.asarray(View({"original": image}, np.zeros((24, 16))).thumbnail)
    assert thumbnail.shape == (16, 24, 3)
    assert thumbnail[:, :12].max() < 32
    assert thumbnail[:, 12:].min() > 224


def test_csv_has_byte_order_mark_only_with_non_ascii_text(tmp_path):
    for text, expected in (("liver", b"class\r\nliver\r\n"), ("肝", codecs.BOM_UTF8 + b"class")):
        write_csv(OutputManifest(tmp_path, "evaluation"), "a.csv", ["class"], [[text]])
        assert (tmp_path / "a.csv").read_bytes().startswith(expected)


def test_plots_need_no_glyphs_for_names(tmp_path):
    names = ["background", "肝臓", "_$\\alpha$<b>"]
    label = np.arange(36, dtype=np.uint8).reshape(6, 6) % 3
    accumulator = MetricAccumulator(names)
    accumulator.add("a", label, label, None, (np.float32(label == index) for index in (1, 2)), None)
    with warnings.catch_warnings(action="error"):
        EvaluationReport().write(tmp_path, accumulator, [], [])
        plot_intervals({names[1]: (Estimate(0.5, 0.4, 0.6), [0.4, 0.6])})
    page = (tmp_path / "report.html").read_text("utf-8")
    legend = dict(re.findall(r'rgb\((.+)\)"></span>(.+)', page.partition("Curves over")[2]))
    assert list(legend.values())[:2] == ["肝臓", "_$\\alpha$&lt;b&gt;"]
