"""A run's weights, windows and mirrors in stock MONAI wiring: eager PyTorch in fp32.

On a GPU it uses AMP, as MONAI's evaluator does with `amp=True`.

MONAI has no field-of-view detection, scan detection or CLAHE, so those steps use hybridseg's code.
"""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from monai import transforms
from monai.bundle import ConfigParser
from monai.inferers import SliceInferer, SlidingWindowInferer
from torch import Tensor
from torch.nn import functional as F

from benchmarks.pipelines import HybridsegPipeline, Pipeline
from hybridseg.acceleration.layers import accelerate
from hybridseg.data.case import Case
from hybridseg.data.classes import Classes
from hybridseg.data.files import get_stem
from hybridseg.hardware import select_device
from hybridseg.runs.migration import read_config
from hybridseg.transforms.grid import find_bounding_box
from hybridseg.transforms.normalization import AIR
from hybridseg.transforms.orientation import THICKEST
from hybridseg.transforms.scan_area import find_scan_box

# Windows in a batch: 4 as in the zoo's bundles, and more of the retina's, where that is faster.
BATCH_SIZE, SMALL_WINDOW_BATCH_SIZE, SMALL_WINDOW_PIXELS = 4, 16, 64 * 64


def select_stock_pipeline(settings: Mapping[str, Any]) -> type[Stock]:
    if settings.get("image_kind") == "volume":
        return StockVolumes
    return StockRetina if "retina_diameter" in settings else StockImages2D


class Stock(Pipeline):
    """Uses only ``quality``, ``device`` and ``mirror_axes`` of the ``flags``."""

    suffix: str

    def __init__(self, run: Path, flags: dict[str, Any]) -> None:
        self.config = ConfigParser(read_config(run, "inference"))
        self.config.update({k: flags[k] for k in ("quality", "mirror_axes") if k in flags})
        self.device = select_device(flags.get("device", "auto"))
        network = accelerate(self.config.get_parsed_content("network_def"))
        self.network = network.to(self.device).eval()
        self.network.load_state_dict(torch.load(run / "models/model.pt", weights_only=True))
        self.planned_inferer = self.config.get_parsed_content("inferer")
        self.padding_mode = "replicate" if self.planned_inferer.padding == "edge" else "constant"
        self.ids = torch.tensor(Classes(self.config["labels"]).ids)

    @torch.no_grad()
    def predict(self, case: Case) -> None:
        image, roi = case["image"][None].to(self.device), self.planned_inferer.roi_size
        inferer = (SliceInferer if image.ndim - 2 > len(roi) else SlidingWindowInferer)(
            roi_size=roi,
            sw_batch_size=SMALL_WINDOW_BATCH_SIZE
            if torch.Size(roi).numel() <= SMALL_WINDOW_PIXELS
            else BATCH_SIZE,
            overlap=self.planned_inferer.overlap,
            mode="gaussian",
            padding_mode=self.padding_mode,
        )
        with torch.autocast("cuda") if image.is_cuda else nullcontext():
            case["pred"] = inferer(image, self._predict_mirrored)[0].float()

    def _predict_mirrored(self, x: Tensor) -> Tensor:
        x = x.as_subclass(Tensor)
        passes = [self.network(x.flip(axes)).flip(axes) for axes in self.planned_inferer.mirrors]
        return torch.stack(passes).mean(0)

    def to_class_ids(self, logits: Tensor) -> Tensor:
        logits = logits.as_subclass(Tensor)
        if len(logits) == 1:
            return self.ids[(logits.sigmoid() > self.config["threshold"]).long().cpu()]
        return self.ids[logits.argmax(0, keepdim=True).cpu()]

    def write(self, case: Case) -> None:
        dtype = "uint8" if self.ids[-1] < 256 else "uint16"
        save = transforms.SaveImage(
            output_ext=self.suffix, output_dtype=dtype, resample=False, print_log=False
        )
        save(case["pred"], case.get("meta"), case["target"].with_name(get_stem(case["target"])))


class StockImages2D(Stock):
    suffix = ".png"

    def read(self, path: Path) -> Tensor:
        rgb: dict[str, Any] = {"converter": lambda image: image.convert("RGB")}
        return transforms.LoadImage("PILReader", ensure_channel_first=True, **rgb)(path)

    def prepare(self, case: Case) -> None:
        image_2d = self.read(case["image"]).as_subclass(Tensor)
        is_screenshot = self.config.get("crop") == "scan"
        box = (
            find_scan_box(image_2d.numpy())
            if is_screenshot
            else find_bounding_box(image_2d.any(0).numpy())
        )
        scan = image_2d[None, :, *box]
        if size := self.config.get("photo_size", self.config["patch_size"]):
            # MONAI's Resize antialiases differently from training, and is slower.
            scan = F.interpolate(scan, size, mode="bilinear", antialias=True)
        image = transforms.NormalizeIntensity(channel_wise=True)(scan[0])
        case |= {"image": image, "box": box, "shape": image_2d.shape[1:]}

    def restore(self, case: Case) -> None:
        resize = transforms.Resize(
            [extent.stop - extent.start for extent in case["box"]], mode="bilinear"
        )
        mask = self.ids.new_zeros(1, *case["shape"])
        mask[:, *case["box"]] = self.to_class_ids(resize(case["pred"]))
        case["pred"] = mask * torch.from_numpy(case["field"].mask) if "field" in case else mask


class StockRetina(StockImages2D):
    def prepare(self, case: Case) -> None:
        path = case["image"]
        case |= {"image": self.read(path).numpy(), "files": {"image": path}, "notes": []}
        for step in self.config.get_parsed_content("preprocessing").transforms[1:]:
            case |= step(case)
        case |= {"box": case["grid"].box, "shape": case["grid"].original}


class StockVolumes(Stock):
    """For scans of one channel."""

    suffix = ".nii.gz"

    def __init__(self, run: Path, flags: dict[str, Any]) -> None:
        super().__init__(run, flags)
        config, (channel,) = self.config, self.config["normalisation"]
        normalize: transforms.MapTransform = transforms.NormalizeIntensityd("image")
        if channel["scheme"] == "ct":
            window = channel["low"], channel["high"]
            low, high = ((edge - channel["mean"]) / channel["deviation"] for edge in window)
            normalize = transforms.ScaleIntensityRanged("image", *window, low, high, clip=True)
        first = config["slice_axis"].replace(THICKEST, "S")  # Right for ACDC, and any axial scan.
        crops = {
            "body": [transforms.CropForegroundd("image", "image", lambda x: x > max(AIR, x.min()))],
            "nonzero": [transforms.CropForegroundd("image", "image", lambda x: x != 0)],
        }
        self.steps = transforms.Compose(
            [
                transforms.LoadImaged("image", ensure_channel_first=True),
                transforms.Orientationd("image", first + "SAR".replace(first, ""), labels=None),
                *crops.get(config.get("crop") or "nonzero", []),
                normalize,
                transforms.Resized("image", [-1, *config["photo_size"]], mode="trilinear")
                if config.get("photo_size")
                else transforms.Spacingd("image", [-1, *config["spacing"]][-3:]),
            ]
        )

    def prepare(self, case: Case) -> None:
        case |= self.steps({"image": case["image"]})

    def restore(self, case: Case) -> None:
        invert = transforms.Invertd("pred", self.steps, "image", nearest_interp=False)
        scores = invert({key: case[key] for key in ("image", "pred")})["pred"]
        case |= {"pred": self.to_class_ids(scores), "meta": scores.meta}
        if self.config.get("one_piece"):
            largest = transforms.KeepLargestConnectedComponent(independent=False)
            case["pred"] = torch.as_tensor(largest(case["pred"])).as_subclass(Tensor)


class StockNetworkOnly(HybridsegPipeline):
    """MONAI's inferer in fp32 on hybridseg's grid, which isolates the fused network's error."""

    def __init__(self, run: Path, flags: dict[str, Any]) -> None:
        super().__init__(run, flags)
        self.stock = select_stock_pipeline(self.config.values)(run, flags)

    def predict(self, case: Case) -> None:
        shape, roi = case["image"].shape[1:], self.config["patch_size"]
        # hybridseg pads an odd pixel before a small image, as training does; MONAI, after it.
        leading_padding = [max(r - s, 0) % 2 for r, s in zip(roi[::-1], shape[::-1], strict=False)]
        sizes = [n for first in leading_padding for n in (first, 0)]
        padded = {"image": F.pad(case["image"], sizes, self.stock.padding_mode)}
        self.stock.predict(padded)
        case["pred"] = padded["pred"][:, *(slice(-size, None) for size in shape)]
