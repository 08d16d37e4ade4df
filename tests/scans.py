"""Generated volumes and 2D images with exact labels."""

import json

import nibabel
import numpy as np
from PIL import Image, ImageDraw

LABELS = {"0": "background", "2": "right ball", "300": "left block"}


def generate_scene(seed, shape=(20, 18, 14), spacing=(2.0, 2.0, 3.0)):
    """Return the image, label and affine of a bright ball beside a dark block."""
    rng = np.random.default_rng(seed)
    affine = np.diag([*spacing, 1.0])
    affine[:3, 3] = -(np.array(shape) - 1) / 2 * spacing
    positions = nibabel.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))
    label = np.zeros(shape, np.int16)
    label[np.linalg.norm(positions - (9, 4, 0) - rng.uniform(-2, 2, 3), axis=-1) < 8] = 2
    label[np.abs(positions - (-9, -4, 0) - rng.uniform(-2, 2, 3)).max(-1) < 6] = 300
    image = 200 + 150 * (label == 2) - 150 * (label == 300) + rng.normal(0, 8, shape)
    return image.astype(np.int16), label, affine


def generate_abdomen(seed, shape=(44, 36, 24), spacing=(4.0, 4.0, 5.0)):
    """Return a CT of a body in air, with a spleen, kidneys and a liver under BTCV's ids."""
    rng = np.random.default_rng(seed)
    affine = np.diag([-spacing[0], *spacing[1:], 1.0])
    affine[:3, 3] = 90, -70, -300
    positions = (np.moveaxis(np.indices(shape), 0, -1) - (np.array(shape) - 1) / 2) * spacing
    radius = np.linalg.norm(positions[..., :2] / (76, 60), axis=-1)
    image, label = np.select([radius < 0.85, radius < 1], [20, -100], -1000), np.zeros(shape, "u1")
    organs = {1: (34, 16, 20, 90), 2: (-28, -22, -16, 250), 3: (28, -22, -16, 250)}
    for organ, (*center, density) in (organs | {6: (-26, 16, 16, 160)}).items():
        inside = np.linalg.norm(positions - center - rng.uniform(-4, 4, 3), axis=-1) < 19
        image[inside], label[inside] = density, organ
    return (image + rng.normal(0, 6, shape)).astype(np.int16), label, affine


def write_btcv(directory, numbers):
    for number in numbers:
        image, label, affine = generate_abdomen(number)
        save(directory / f"Abdomen/RawData/Training/img/img{number:04}.nii.gz", image, affine)
        save(directory / f"Abdomen/RawData/Training/label/label{number:04}.nii.gz", label, affine)
    save(directory / "Abdomen/RawData/Testing/img/img0061.nii.gz", *generate_abdomen(61)[::2])
    return directory


def generate_heart(seed, squeeze=1.0):
    """Return short-axis slices of two ventricles and a myocardium, under ACDC's ids."""
    rng, shape, spacing = np.random.default_rng(seed), (44, 40, 4), (2.0, 2.0, 10.0)
    positions = (np.moveaxis(np.indices(shape), 0, -1) * spacing)[..., :2] - rng.uniform(38, 48, 2)
    left, right = (np.linalg.norm(positions - at, axis=-1) / squeeze for at in ((0, 0), (-18, 0)))
    label = np.select([left < 10, left < 17, right < 14], [3, 2, 1]).astype("u1")
    image = np.array([100, 260, 20, 400])[label] + rng.normal(0, 8, shape)
    return image.astype(np.int16), label, np.diag([-spacing[0], -spacing[1], spacing[2], 1])


def write_acdc(directory, patients, part="training"):
    """Write each patient's full cine volume and two labelled frames."""
    for patient in patients:
        name, frames = f"patient{patient:03}", [generate_heart(patient, s) for s in (1.0, 0.85)]
        for number, (image, label, affine) in zip((1, 12), frames, strict=True):
            save(directory / part / name / f"{name}_frame{number:02}.nii.gz", image, affine)
            save(directory / part / name / f"{name}_frame{number:02}_gt.nii.gz", label, affine)
        cine = np.stack([image for image, _, _ in frames], -1)
        save(directory / part / name / f"{name}_4d.nii.gz", cine, affine)
    return directory


def save(path, values, affine):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.Nifti1Image(values, affine).to_filename(path)
    return path


def load(path):
    return np.asarray(nibabel.load(path).dataobj)


def write_scans(directory, seeds, **grid):
    for seed in seeds:
        image, label, affine = generate_scene(seed, **grid)
        save(directory / f"imagesTr/scan_{seed:02}.nii.gz", image, affine)
        save(directory / f"labelsTr/scan_{seed:02}.nii.gz", label, affine)
    (directory / "dataset.json").write_text(
        json.dumps({"labels": LABELS, "modality": {"0": "MRI"}})
    )
    return directory


def write_lesions(directory, seeds):
    """Write 2D images of many sizes with JPEG masks, like Kvasir-SEG."""
    for seed in seeds:
        rng = np.random.default_rng(seed)
        size = rng.integers(90, 200, 2)
        mask = Image.new("L", size.tolist())
        corner = rng.uniform(0.05, 0.45, 2) * size
        ImageDraw.Draw(mask).ellipse([*corner, *(corner + size / 2)], 255)
        image = np.where(np.array(mask)[..., None], (200, 90, 70), (120, 130, 110))
        image = Image.fromarray((image + rng.normal(0, 6, image.shape)).astype(np.uint8))
        for kind, content in (("images", image), ("masks", mask.convert("RGB"))):
            (directory / kind).mkdir(parents=True, exist_ok=True)
            content.save(directory / kind / f"lesion{seed}.jpg")
    return directory


def write_speckled_lesions(directory, count):
    """Write small 2D images of one bright square, and of a bright speck that is not labeled."""
    for seed in range(count):
        rng, label = np.random.default_rng(seed), np.zeros((32, 32), np.uint8)
        x, y = rng.integers(2, 9, 2)
        label[x : x + 12, y : y + 12] = 255
        image = np.where(label, 200, 60) + rng.normal(0, 6, label.shape)
        image[24:28, y : y + 5] += 140
        for kind, values in (("images", image.astype(np.uint8)), ("masks", label)):
            (directory / kind).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values).save(directory / kind / f"lesion{seed}.png")
    return directory
