"""Segment an image with an exported ONNX model, without hybridseg, MONAI or PyTorch.

    python onnx_client.py model.onnx IMAGE MASK

It follows the model's own description, as a template for a port to another language. It reads 8-bit
2D images and NIfTI volumes, and raises an error for a step that it does not implement.
"""

import json
import sys
from itertools import product

import nibabel
import numpy as np
import onnxruntime
from nibabel import orientations
from PIL import Image, ImageOps
from scipy import ndimage


class Pipeline:
    """Has one method for each step. `values` is the image, then the logits, then the mask."""

    def __init__(self, model_path, image_path):
        self.session, self.path = onnxruntime.InferenceSession(model_path), image_path
        self.description = json.loads(self.session.get_modelmeta().custom_metadata_map["hybridseg"])
        self.scan = None

    def compute_mask(self):
        for step in self.description["steps"]:
            if not hasattr(self, step["step"]):
                raise NotImplementedError(f"{step['step']}: {step['method']}")
            getattr(self, step["step"])(step)
        mask = np.zeros(self.uncropped_shape, np.uint16)
        mask[self.box] = self.values
        return mask.T if self.scan is None else orientations.apply_orientation(mask, self.inverse)

    def read_2d(self, step):
        image = ImageOps.exif_transpose(Image.open(self.path))
        if image.mode not in ("L", "RGB"):
            raise NotImplementedError(f"images of mode {image.mode}")
        self.values = np.asarray(image.convert("RGB"), np.float32).T

    def read_volume(self, step):
        self.scan = nibabel.load(self.path)
        self.values = self.scan.get_fdata(dtype=np.float32).reshape(*self.scan.shape[:3], -1)

    def orient(self, step):
        stored = orientations.io_orientation(self.scan.affine)
        zooms = dict(zip(stored[:, 0], self.scan.header.get_zooms(), strict=False))
        spacing = {axis: float(zooms["RAS".index(axis)]) for axis in step["axes"]}
        first = max(spacing, key=spacing.get) if step["thickest_first"] else step["axes"][0]
        axes = sorted(step["axes"], key=lambda axis: axis != first)
        target = orientations.axcodes2ornt(axes)
        values = orientations.apply_orientation(
            self.values, orientations.ornt_transform(stored, target)
        )
        self.values, self.spacing = np.moveaxis(values, -1, 0), np.array([spacing[a] for a in axes])
        self.inverse = orientations.ornt_transform(target, stored)

    def crop(self, step):
        region = {
            "nonzero": self.values.any(0),
            "body": self.values[0] > max(-500, self.values[0].min()),
            "none": np.ones(self.values.shape[1:], bool),
        }.get(step["region"])
        if region is None:
            raise NotImplementedError(f"cropping to the {step['region']}")
        self.uncropped_shape, (self.box,) = region.shape, ndimage.find_objects(region.astype(int))
        self.values = self.values[:, *self.box]
        self.cropped_shape = self.values.shape[1:]

    def normalize(self, step):
        channels = []
        for values, rule in zip(self.values, step["channels"], strict=True):
            match rule["scheme"]:
                case "zscore":
                    values = (values - values.mean()) / (values.std() or 1)
                case "ct":
                    values = values.clip(rule["low"], rule["high"])
                    values = (values - rule["mean"]) / rule["deviation"]
                case "fixed":
                    values = (values - rule["mean"]) / rule["deviation"]
                case "minmax":
                    values = (values - values.min()) / (np.ptp(values) or 1)
                case scheme if scheme != "none":
                    raise NotImplementedError(f"the scheme {scheme}")
            channels.append(values)
        self.values = np.stack(channels)

    def resize_2d(self, step):
        size = step["size"] or np.rint(np.divide(self.cropped_shape, step["spacing"] or 1))
        self.values = resize_planes(self.values, size)

    def resample(self, step):
        lengths, target = self.spacing * self.cropped_shape, self.spacing.copy()
        if step["size"]:
            target[1:] = lengths[1:] / step["size"]
        elif step["spacing"]:
            target[-len(step["spacing"]) :] = step["spacing"]
        self.orders = [3, 3, 3]
        for spacing in () if step["blend_slices"] else (self.spacing, target):
            if spacing.max() > 3 * spacing.min() and spacing.max() > 1.0001 * np.median(spacing):
                self.orders[spacing.argmax()] = 0
                break
        self.values = resample_volumes(self.values, np.rint(lengths / target), self.orders)

    def run_network(self, step):
        shape, size = self.values.shape[1:], step["window"]
        window = [1] * (len(shape) - len(size)) + size
        missing = np.maximum(np.subtract(window, shape), 0)
        before = missing * 0 if step["padding"] is None else (missing + 1) // 2
        fill = self.values.min() if step["padding"] is None else step["padding"]
        margins = [(0, 0), *zip(before, missing - before, strict=True)]
        options = {"mode": "edge"} if fill == "edge" else {"constant_values": fill}
        image = np.pad(self.values, margins, **options).astype(np.float32)
        offsets = np.ix_(*((np.arange(n) - (n - 1) / 2) / (n / 8) for n in window))
        weight = np.exp(-sum(offset**2 for offset in offsets) / 2).clip(1e-3)
        total = np.zeros((self.description["output"]["shape"][1], *image.shape[1:]), np.float32)
        coverage = np.zeros(image.shape[1:], np.float32)
        starts = [
            [*range(0, length - n, max(1, int(n * (1 - step["overlap"])))), length - n]
            for length, n in zip(image.shape[1:], window, strict=True)
        ]
        for start in product(*starts):
            box = tuple(slice(first, first + n) for first, n in zip(start, window, strict=True))
            patch, passes = image[:, *box].reshape(1, -1, *size), []
            for mirror in step["mirrors"]:
                axes = tuple(axis + 2 for axis in mirror)
                (logits,) = self.session.run(None, {"image": np.flip(patch, axes).copy()})
                passes.append(np.flip(logits, axes))
            total[:, *box] += np.mean(passes, 0).reshape(-1, *window) * weight
            coverage[box] += weight
        inside = (slice(first, first + n) for first, n in zip(before, shape, strict=True))
        self.values = (total / coverage)[:, *inside]

    def restore(self, step):
        if self.scan is None:
            self.values = resize_planes(self.values, self.cropped_shape)
        else:
            orders = np.minimum(self.orders, 1)
            self.values = resample_volumes(self.values, self.cropped_shape, orders)

    def classify(self, step):
        margins = self.values if len(self.values) == 1 else self.values[1:] - self.values[0]
        thresholds, best = np.array(step["thresholds"]), margins.argmax(0)
        is_found = margins.max(0) > np.log(thresholds / (1 - thresholds))[best]
        self.values = np.array(step["class_ids"])[(best + 1) * is_found]

    def keep_largest(self, step):
        components, count = ndimage.label(self.values, np.ones([3] * self.values.ndim))
        if count:
            self.values *= components == 1 + np.bincount(components.ravel())[1:].argmax()


def resize_planes(channels, size):
    pillow_size = int(size[1]), int(size[0])  # It lists the last axis first.
    return np.stack([Image.fromarray(c).resize(pillow_size, Image.BILINEAR) for c in channels])


def resample_volumes(channels, shape, orders):
    for axis, (size, order) in enumerate(zip(shape, orders, strict=True), 1):
        old_size = channels.shape[axis]
        positions = (np.arange(size) + 0.5) * old_size / size - 0.5
        weights = [
            ndimage.map_coordinates(impulse, [positions], order=order, mode="nearest")
            for impulse in np.eye(old_size)
        ]
        channels = np.moveaxis(np.moveaxis(channels, axis, -1) @ np.float32(weights), -1, axis)
    return channels


def write_mask(model_path, image_path, mask_path):
    mask = (pipeline := Pipeline(model_path, image_path)).compute_mask()
    if pipeline.scan is None:
        Image.fromarray(mask).save(mask_path)
    else:
        nibabel.save(nibabel.Nifti1Image(mask, pipeline.scan.affine), mask_path)


if __name__ == "__main__":
    write_mask(*sys.argv[1:])
