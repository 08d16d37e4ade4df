"""The networks that have a short name in a comparison, and their arguments for a plan."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hybridseg.networks.cotr import MULTIPLES
from hybridseg.networks.variants import get_variants
from hybridseg.planning import cotr, doutransnet, fitting, nnunet, swin_link

Values = Mapping[str, Any]

WNET = "hybridseg.networks.wnet.WNet"
COTR = "hybridseg.networks.cotr.CoTr"
SWIN_LINK = "hybridseg.networks.swin_link.SwinLink"
HYBRID_UNET = "hybridseg.networks.hybrid_unet.HybridUNet"
DEFAULT_NETWORKS = ("dynunet", "nnwnet", "pda_unet", "swin_link", "doutransnet", "cotr")


class NetworkSpec(NamedTuple):
    """A network's `_target_`, its numbers of spatial dimensions, and its input constraints."""

    target: str
    dims: tuple[int, ...]
    get_arguments: Callable[[Values], dict[str, Any]]
    """Returns its constructor arguments for the resolved values of a training config."""
    multiples: tuple[int, ...] = (1,)
    """The patch size must be a multiple of these."""
    size: Sequence[int] | None = None
    """The only patch size that it accepts, if there is one."""


def _get_planned_wnet_widths(values: Values) -> list[int] | None:
    return values["widths"] if "strides" in values else None


def _list_wnet_widths(values: Values) -> list[list[int]]:
    """Return the widths of each size that WNet's planner can select."""
    dims = len(values["patch_size"])
    variants = get_variants(WNET, {"spatial_dims": dims})
    return [variants[size.variant]["widths"] for size in fitting.SIZES[dims]]


def _select_size[Size](sizes: Sequence[Size], values: Values) -> Size:
    """Return one of the ascending `sizes`: the last only if the plan has the paper's budget."""
    fraction = 0.0 if values.get("fit_to_machine") else 1.0
    if widths := _get_planned_wnet_widths(values):
        *reduced, _ = sorted({tuple(size) for size in _list_wnet_widths(values)})
        fraction = sum(size < tuple(widths) for size in reduced) / len(reduced)
    return sizes[int(fraction**2 * (len(sizes) - 1))]


def _get_dynunet_arguments(values: Values) -> dict[str, Any]:
    """Return nnU-Net's topology for the patch, with widths of at most twice WNet's."""
    patch = np.array(values["patch_size"])
    spacing = np.array(values.get("spacing") or [1.0] * len(patch))
    strides = [np.ones(len(patch), int)]
    for stride in nnunet.iterate_strides(patch, spacing):
        if (patch % (np.prod(strides, 0) * stride)).any():
            break
        strides.append(stride)
    spacings = spacing * np.cumprod(strides, 0)
    kernels = np.where(np.logical_or.accumulate(spacings < 2 * spacings.min(1)[:, None]), 3, 1)
    filters = nnunet.get_level_widths(len(strides), len(patch))
    if wnet_widths := _get_planned_wnet_widths(values):
        filters = np.minimum(filters, 2 * np.take(wnet_widths, range(len(strides)), mode="clip"))
    return {
        "kernel_size": kernels.tolist(),
        "strides": np.array(strides).tolist(),
        "upsample_kernel_size": np.array(strides[1:]).tolist(),
        "filters": filters.tolist(),
        "deep_supervision": len(strides) > 3,
        "deep_supr_num": max(len(strides) - 3, 1),  # nnU-Net gives its coarsest head no weight.
        "deep_supr_output": "list",
    }


def _get_wnet_arguments(values: Values) -> dict[str, Any]:
    return {"widths": _select_size(_list_wnet_widths(values), values)}


def _get_cotr_arguments(values: Values) -> dict[str, Any]:
    variant = get_variants(COTR, {})[_select_size(cotr.SIZES, values).variant]
    return {"widths": variant["widths"], "layers": variant["layers"], "dropout": 0.0}


def _get_hybrid_unet_arguments(values: Values) -> dict[str, Any]:
    if widths := _get_planned_wnet_widths(values):
        return {"widths": widths, "strides": values["strides"]}
    return _get_wnet_arguments(values)


def _select_unet_widths(values: Values) -> list[int]:
    """Return the widths of five levels. The largest size is the original U-Net's."""
    return [_select_size((16, 32, 64), values) * 2**level for level in range(5)]


def _get_unet_arguments(values: Values) -> dict[str, Any]:
    widths = _select_unet_widths(values)
    return {"features": [*widths, widths[0]], "act": "relu", "norm": "batch"}


def _get_attention_unet_arguments(values: Values) -> dict[str, Any]:
    return {"channels": _select_unet_widths(values), "strides": [2] * 4}


def _get_unetr_arguments(values: Values) -> dict[str, Any]:
    heads = _select_size((3, 6, 12), values)  # ViT-Ti, ViT-S and the paper's ViT-B.
    return {"num_heads": heads, "hidden_size": 64 * heads, "mlp_dim": 256 * heads}


def _get_transunet_arguments(values: Values) -> dict[str, Any]:
    """Return as many layers as DouTransNet has in all branches."""
    if values.get("layers") and "patches" in values:
        return {"layers": values["layers"] * len(values["patches"])}
    return {"layers": 2 * _select_size(doutransnet.SIZES, values).layers}


def _build_smp_spec(architecture: str, encoder: str) -> NetworkSpec:
    arguments = {"architecture": architecture, "encoder": encoder}
    return NetworkSpec(
        "hybridseg.networks.smp_network.SMPNetwork", (2,), lambda _: arguments, (32,)
    )


# As in their bundles' default recipes, they train without dropout.
NETWORK_SPECS = {
    "dynunet": NetworkSpec("monai.networks.nets.DynUNet", (2, 3), _get_dynunet_arguments),
    "nnwnet": NetworkSpec(WNET, (2, 3), _get_wnet_arguments, (16,)),
    "pda_unet": NetworkSpec(
        "hybridseg.networks.pda_unet.PDAUNet", (2,), lambda values: {"keep_prob": 1.0}, (8,)
    ),
    "swin_link": NetworkSpec(
        SWIN_LINK,
        (2,),
        lambda values: get_variants(SWIN_LINK, {})[_select_size(("T", "S"), values)],
        size=swin_link.PAPER_SIZE,
    ),
    "doutransnet": NetworkSpec(
        "hybridseg.networks.doutransnet.DouTransNet",
        (2,),
        lambda values: {"layers": _select_size(doutransnet.SIZES, values).layers, "dropout": 0.0},
        (8,),
    ),
    "cotr": NetworkSpec(COTR, (3,), _get_cotr_arguments, MULTIPLES),
    # The papers' baselines.
    "hybrid_unet": NetworkSpec(HYBRID_UNET, (2, 3), _get_hybrid_unet_arguments, (16,)),
    "unet": NetworkSpec("monai.networks.nets.BasicUNet", (2, 3), _get_unet_arguments, (16,)),
    "attention_unet": NetworkSpec(
        "monai.networks.nets.AttentionUnet", (2, 3), _get_attention_unet_arguments, (16,)
    ),
    "vnet": NetworkSpec(
        "monai.networks.nets.VNet",
        (2, 3),
        lambda values: {"dropout_dim": len(values["patch_size"])},
        (16,),
    ),
    "unetr": NetworkSpec("monai.networks.nets.UNETR", (2, 3), _get_unetr_arguments, (16,)),
    "transunet": NetworkSpec(
        "hybridseg.networks.transunet.TransUNet", (2,), _get_transunet_arguments, (16,)
    ),
    "r50_unet": _build_smp_spec("Unet", "resnet50"),
    "linknet": _build_smp_spec("Linknet", "resnet18"),
    "pspnet": _build_smp_spec("PSPNet", "resnet50"),
    "deeplabv3plus": _build_smp_spec("DeepLabV3Plus", "xception"),
}


def find_shared_patch(targets: Sequence[str], plan: Values) -> dict[str, Any]:
    """Return the changes to `plan` after which all networks in `targets` accept its patch size."""
    patch = np.array(plan["patch_size"])
    specs = [
        NETWORK_SPECS[name]
        for name in targets
        if name in NETWORK_SPECS and len(patch) in NETWORK_SPECS[name].dims
    ]
    multiples = np.prod(plan.get("strides", [[1]]), 0)
    for spec in specs:
        if spec.target in (WNET, HYBRID_UNET) and "strides" in plan:
            continue
        multiples = np.lcm(multiples, spec.multiples)
    shared_patch = next(
        (np.array(spec.size) for spec in specs if spec.size), -(-patch // multiples) * multiples
    )
    if (shared_patch == patch).all():
        return {}
    pixels = plan["batch_size"] * patch.prod()
    changes = {
        "patch_size": shared_patch.tolist(),
        "batch_size": max(2, round(pixels / shared_patch.prod())),
    }
    return changes | ({"photo_size": shared_patch.tolist()} if plan.get("photo_size") else {})
