"""Generated ultrasound screens, in the forms of DDTI, TN3K, AIMI and DICOM."""

import json

import h5py
import numpy as np
import pydicom
from PIL import Image, ImageDraw
from pydicom import uid

SCAN = slice(30, 130), slice(10, 90)  # Where the image lies on the screen, as (x, y).


def generate_screen(seed):
    """Return a (row, column) screen with text and a gray bar, a nodule's mask and its outline."""
    rng = np.random.default_rng(seed)
    center, radii = rng.uniform((60, 38), (100, 62)), rng.uniform((16, 12), (26, 20))
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    points = np.rint(center + radii * np.stack([np.cos(angles), np.sin(angles)], 1)).tolist()
    mask = Image.new("L", (160, 110))
    ImageDraw.Draw(mask).polygon([tuple(point) for point in points], 1)
    mask, pixels = np.array(mask), np.zeros((110, 160), np.uint8)
    speckle = np.where(mask, 50, 150) + rng.normal(0, 10, mask.shape)
    pixels[SCAN[::-1]] = speckle.clip(20, 255)[SCAN[::-1]]
    pixels[30:70, 4:6], pixels[100:108:2, 20:60] = 200, 255
    return pixels, mask, points


def format_svg(*outlines, kind="freehand"):
    shapes = [[{"x": x, "y": y} for x, y in points] for points in outlines]
    return json.dumps([{"points": s, "annotation": {}, "regionType": kind} for s in shapes])


def write_marks(path, marks):
    listed = "".join(
        f"<mark><image>{n}</image><svg>{text}</svg></mark>" for n, text in marks.items()
    )
    path.write_text(f"<case><number>{path.stem}</number><age>50</age>{listed}</case>")


def write_ddti(directory, patients):
    """Write a data set in DDTI's layout. Even-numbered patients have two images."""
    directory.mkdir(parents=True, exist_ok=True)
    for patient in patients:
        marks = {}
        for number in range(1, 3 - patient % 2):
            pixels, _, points = generate_screen([patient, number])
            Image.fromarray(pixels).save(directory / f"{patient}_{number}.jpg", quality=95)
            marks[number] = format_svg(points)
        write_marks(directory / f"{patient}.xml", marks)
    return directory


def write_tn3k(directory, **counts):
    for offset, (part, count) in enumerate(counts.items()):
        for number in range(count):
            pixels, mask, _ = generate_screen([offset, number])
            for kind, values in (("image", pixels), ("mask", 255 * mask)):
                (directory / f"{part}-{kind}").mkdir(parents=True, exist_ok=True)
                Image.fromarray(values).save(directory / f"{part}-{kind}/{number:04}.jpg")
    (directory / "tn3k-trainval-fold0.json").write_text('{"train": [0, 1], "val": [2]}')
    return directory


def write_aimi(path, nodules, frames=2):
    rows = [(nodule, frame) for nodule in nodules for frame in range(1, frames + 1)]
    pixels, masks, _ = zip(*map(generate_screen, rows), strict=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as store:
        store["image"], store["mask"] = np.stack(pixels), 255 * np.stack(masks)
        store["annot_id"] = [f"{nodule}_".encode() for nodule, _ in rows]
        store["frame_num"] = [str(frame).encode() for _, frame in rows]
    return path


def make_dicom(pixels, photometric="MONOCHROME2", bits=8, scale_cm=None):
    """Return a DICOM dataset of ``pixels``, which are ([frame,] row, column[, color])."""
    dataset = pydicom.Dataset()
    dataset.SOPClassUID, dataset.Modality = uid.UltrasoundImageStorage, "US"
    dataset.PatientName = "Private^Name"
    dataset.set_pixel_data(pixels, photometric, bits)
    if scale_cm:
        region = pydicom.Dataset()
        region.RegionSpatialFormat, region.PhysicalUnitsXDirection = 1, 3
        region.RegionLocationMaxX1, region.RegionLocationMaxY1 = dataset.Columns, dataset.Rows
        region.PhysicalDeltaX, region.PhysicalDeltaY = scale_cm
        dataset.SequenceOfUltrasoundRegions = [region]
    return dataset


def save_dicom(path, dataset):
    path.parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return path
