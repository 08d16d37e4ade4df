"""MONAI's transforms, losses, schedulers, handlers and networks, through the commands."""

import numpy as np
import pytest
import torch
from monai import losses
from monai.bundle import ConfigParser
from monai.transforms import LoadImage
from scipy import ndimage

from hybridseg import Segmenter
from hybridseg.errors import UserError
from hybridseg.training import CrossEntropyDiceLoss, DeepSupervisionLoss
from hybridseg.training.learning_rate import LearningRateControl
from hybridseg.training.random_transforms import RandomTransforms
from support import (
    BUNDLE,
    TINY,
    TINY_WNET,
    WNET_2D,
    WNET_3D,
    are_tensors_equal,
    compute_dice,
    list_pairs,
    read_json,
    read_trainer_state,
    read_weights,
    run,
)
from user_components import SEEN

SMALL = TINY_WNET | {"patch_size": [32, 32], "batch_size": 4}
LEARNING = SMALL | {"steps_per_epoch": 60, "learning_rate": 0.02}
BOTH = ["image", "label"]
RECORD_RATES = {"_target_": "user_components.RecordRates"}
STEP_LR = {"_target_": "torch.optim.lr_scheduler.StepLR", "optimizer": "@optimizer", "step_size": 1}


def read_validation_dice(trained):
    return read_json(trained / "configs/metadata.json")["eval_metrics"]["val_dice"]


def test_postprocessing_overlay_changes_the_saved_mask(phantoms, trained, tmp_path):
    image = phantoms / "images/eye00.png"
    step = {"_target_": "KeepLargestConnectedComponentd", "keys": "pred", "connectivity": 1}
    counts = []
    for overlay in ({}, {"+postprocessing#transforms": [step]}):
        masks = run("inference", trained, image, tmp_path / "masks", overlay=overlay)
        counts.append(ndimage.label(load_png(masks / "eye00_seg.png"))[1])
    assert counts[0] > counts[1] == 1


def load_png(path):
    return np.asarray(LoadImage(reader="PILReader")(path))


@pytest.mark.parametrize("index", [1, 2, 3])
def test_flip_in_preprocessing_gives_no_mirrored_mask(phantoms, trained, index):
    image = phantoms / "images/eye00.png"
    steps = read_json(trained / "configs/inference.json")["preprocessing"]["transforms"]
    steps.insert(index, {"_target_": "Flipd", "keys": "image", "spatial_axis": 0})
    flipped = Segmenter(
        trained, preprocessing="@mine", mine={"_target_": "Compose", "transforms": steps}
    )
    assert compute_dice(flipped.case(image)["pred"], Segmenter(trained).case(image)["pred"]) > 0.9


def test_training_with_monai_components_learns_and_the_run_keeps_them(lesions, tmp_path):
    overlay = {
        "+preprocessing#transforms": [{"_target_": "Rotate90d", "keys": "image"}],
        "loss": {"_target_": "DiceFocalLoss", "to_onehot_y": True, "softmax": True},
        "optimizer": {
            "_target_": "torch.optim.AdamW",
            "params": "$@network.parameters()",
            "lr": "@learning_rate",
        },
        "train#random_transforms": [
            {"_target_": "RandFlipd", "keys": BOTH, "prob": 0.5},
            {"_target_": "RandGaussianNoised", "keys": "image"},
        ],
    }
    trained = run("training", WNET_2D, lesions, tmp_path / "run", overlay=overlay, **LEARNING)
    assert read_validation_dice(trained) > 0.7
    assert "Rotate90d" in (trained / "configs/inference.json").read_text()
    scores = run("evaluation", trained, lesions, tmp_path / "scores")
    assert read_json(scores / "metrics.json")["mean"]["dice"] > 0.7


def test_monai_network_trains_and_must_fit_the_classes(lesions, tmp_path):
    network = {"_target_": "UNet", "spatial_dims": 2, "in_channels": "@in_channels"}
    network |= {"out_channels": "$len(@labels)", "channels": [8, 16], "strides": [2]}
    flags = {key: value for key, value in LEARNING.items() if key != "widths"}
    trained = run(
        "training", WNET_2D, lesions, tmp_path / "run", overlay={"network_def": network}, **flags
    )
    assert read_validation_dice(trained) > 0.5
    assert Segmenter(trained).case(list_pairs(lesions)[0]["image"])["pred"].any()
    with pytest.raises(UserError, match="has 7 outputs"):
        run(
            "training",
            WNET_2D,
            lesions,
            tmp_path / "bad",
            network_def=network | {"out_channels": 7},
            **flags,
        )


@pytest.mark.parametrize("channel_count", [1, 2, 3])
@pytest.mark.parametrize("is_soft", [False, True])
def test_monai_losses_get_the_target_that_they_expect(channel_count, is_soft):
    class_count = max(channel_count, 2)
    indices = torch.randint(class_count, (2, 1, 8, 8), dtype=torch.uint8)
    one_hot = (indices == torch.arange(class_count).view(-1, 1, 1)).float()
    logits = torch.randn(2, channel_count, 8, 8)
    padded = torch.cat([0 * logits, logits], 1) if channel_count == 1 else logits
    expected = losses.DiceFocalLoss(softmax=True)(padded, one_hot)
    for to_onehot_y in (False, True):
        loss = DeepSupervisionLoss(
            losses.DiceFocalLoss(to_onehot_y=to_onehot_y, softmax=True), True
        )
        torch.testing.assert_close(loss([logits], one_hot if is_soft else indices), expected)
    assert loss([logits, logits[..., ::2, ::2]], indices) != expected


@pytest.mark.parametrize(
    "overlay",
    [
        {"schedule": STEP_LR, "+train#handlers": [RECORD_RATES]},
        {
            "lr_scheduler": STEP_LR,
            "+train#handlers": [
                RECORD_RATES,
                {"_target_": "LrScheduleHandler", "lr_scheduler": "@lr_scheduler"},
            ],
        },
    ],
    ids=["schedule", "handler"],
)
def test_scheduler_and_random_transforms_resume_exactly(overlay, lesions, tmp_path, monkeypatch):
    overlay = overlay | {
        "train#random_transforms": [
            {"_target_": "RandAffined", "keys": BOTH, "prob": 1, "rotate_range": 1}
        ]
    }
    flags = SMALL | {"epochs": 3, "learning_rate": 0.01, "overlay": overlay}
    SEEN.clear()
    unbroken = run("training", WNET_2D, lesions, tmp_path / "unbroken", **flags)
    assert pytest.approx([1e-2, 1e-2, 1e-3, 1e-3, 1e-4, 1e-4]) == SEEN

    transform = RandomTransforms.__call__

    def fail_in_second_epoch(self, images, target, seed):
        if seed[1] == 4:
            raise UserError("interrupted")
        return transform(self, images, target, seed)

    with monkeypatch.context() as patch:
        patch.setattr(RandomTransforms, "__call__", fail_in_second_epoch)
        with pytest.raises(UserError, match="interrupted"):
            run("training", WNET_2D, lesions, tmp_path / "run", **flags)
    resumed = run("training", WNET_2D, lesions, tmp_path / "run", **flags)
    assert are_tensors_equal(read_weights(resumed), read_weights(unbroken))
    assert "StepLR" in (resumed / "configs/train.json").read_text()


def test_handler_that_stops_the_training_leaves_a_finished_run(phantoms, tmp_path):
    overlay = {"+train#handlers": [{"_target_": "user_components.StopAfter", "step": 2}]}
    trained = run("training", BUNDLE, phantoms, tmp_path / "run", overlay=overlay, **TINY)
    assert [record["step"] for record in read_trainer_state(trained)["history"]] == [2]
    assert read_json(trained / "configs/metadata.json")["training_finished"]
    assert read_weights(trained)


def test_early_stopping_and_logging_handlers_work_in_validation(phantoms, tmp_path):
    stop = {"_target_": "EarlyStopHandler", "patience": 1, "min_delta": 2.0}
    stop["score_function"] = "$lambda engine: engine.state.metrics['dice']"
    saver = {"_target_": "CheckpointSaver", "save_dir": "$@output_dir + '/best'"}
    saver |= {"save_dict": {"model": "@network"}, "save_key_metric": True}
    overlay = {
        "+validate#handlers": [stop, saver, {"_target_": "StatsHandler", "iteration_log": False}]
    }
    trained = run(
        "training", BUNDLE, phantoms, tmp_path / "run", overlay=overlay, **TINY | {"epochs": 9}
    )
    assert len(read_trainer_state(trained)["history"]) == 2
    assert len(list(trained.glob("best/*.pt"))) == 1
    scores = run(
        "evaluation",
        trained,
        phantoms,
        tmp_path / "scores",
        handlers=[{"_target_": "StatsHandler"}],
    )
    assert read_json(scores / "metrics.json")["cases"] == 2


def test_handler_that_sets_the_learning_rate_turns_the_schedule_off():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], 1.0)
    control = LearningRateControl(optimizer, lambda progress: 1 - progress, [])
    control.start_step(0.5)
    assert optimizer.param_groups[0]["lr"] == 0.5
    optimizer.param_groups[0]["lr"] = 0.2
    (resumed := LearningRateControl(optimizer, control.schedule, [])).load_state_dict(
        control.state_dict()
    )
    resumed.start_step(0.9)
    assert optimizer.param_groups[0]["lr"] == 0.2


@pytest.mark.parametrize("channel_count", [1, 3])
def test_pytorch_losses_get_the_target_that_they_expect(channel_count):
    indices = torch.randint(max(channel_count, 2), (2, 1, 8, 8), dtype=torch.uint8)
    logits = torch.randn(2, channel_count, 8, 8)
    expected = CrossEntropyDiceLoss(dice=0)(logits, indices)
    torch.testing.assert_close(
        DeepSupervisionLoss(torch.nn.CrossEntropyLoss())(logits, indices), expected
    )
    binary = DeepSupervisionLoss(torch.nn.BCEWithLogitsLoss())(logits, indices)
    assert torch.isclose(binary, expected) == (channel_count == 1)
    with pytest.raises(UserError, match="NLLLoss cannot take"):
        DeepSupervisionLoss(torch.nn.NLLLoss())(logits, indices)


def test_transform_that_permutes_axes_adds_no_flip_of_left_and_right(trained_3d, scans, tmp_path):
    overlay = {
        "+preprocessing#transforms": [{"_target_": "Orientationd", "keys": BOTH, "axcodes": "RAS"}]
    }
    trained = run("training", WNET_3D, scans, tmp_path / "run", overlay=overlay, **TINY_WNET)
    assert [read_json(path / "plan.json")["mirror_axes"] for path in (trained_3d, trained)] == [
        [0],
        [],
    ]


@pytest.mark.parametrize(
    ("overlay", "message"),
    [
        (
            {"validate#postprocessing": {"_target_": "Compose", "transforms": []}},
            "Set postprocessing",
        ),
        ({"network": {"_target_": "torch.nn.Identity"}}, "Set network_def"),
        (
            {"+train#handlers": [{"_target_": "CheckpointLoader", "load_path": "a.pt"}]},
            "--init_from",
        ),
        ({"+initialize": ["$@network.eval()"]}, "initialize refers to @network"),
        ({"network_def#in_channels": "@missing"}, "missing"),
        (
            {
                "+preprocessing#transforms": [
                    {"_target_": "CropForegroundd", "keys": BOTH, "source_key": "label"}
                ]
            },
            "CropForegroundd .* reads the label",
        ),
    ],
)
def test_overlay_that_no_run_could_honor_is_refused(overlay, message, phantoms, tmp_path):
    with pytest.raises(UserError, match=message):
        run("training", BUNDLE, phantoms, tmp_path / "run", overlay=overlay, **TINY)


def test_run_predicts_with_the_keys_that_its_overlay_refers_to(phantoms, tmp_path):
    step = {"_target_": "RemoveSmallObjectsd", "keys": "pred", "min_size": "@batch_size"}
    handlers = read_json(BUNDLE / "configs/train.json")["train"]["handlers"]
    overlay = {
        "+postprocessing#transforms": [step],
        "handlers": handlers,
        "train#handlers": "@handlers",
    }
    trained = run("training", BUNDLE, phantoms, tmp_path / "run", overlay=overlay, **TINY)
    assert (
        read_json(run("evaluation", trained, phantoms, tmp_path / "scores") / "metrics.json")[
            "cases"
        ]
        == 2
    )


def test_mixup_gives_soft_targets_that_match_the_images():
    indices = torch.arange(4, dtype=torch.uint8).remainder(3).view(4, 1, 1, 1).expand(4, 1, 8, 8)
    mixup = build_random_transforms({"_target_": "MixUpd", "keys": BOTH, "batch_size": 4})
    images, target = mixup(indices.float(), indices, [0, 1])
    assert not images.equal(indices.float())
    torch.testing.assert_close(images[:, 0], torch.einsum("bcxy,c->bxy", target, torch.arange(3.0)))


def test_random_transform_that_changes_only_the_image_depth_is_refused():
    crop = build_random_transforms(
        {"_target_": "Lambdad", "keys": "image", "func": "$lambda x: x[:, 2:]"}
    )
    indices = torch.zeros(1, 1, 8, 8, 8, dtype=torch.uint8)
    with pytest.raises(UserError, match="different sizes"):
        crop(indices.float(), indices, [0, 1])


def build_random_transforms(*steps):
    parser = ConfigParser({"steps": list(steps)})
    return RandomTransforms(parser.get_parsed_content("steps"), 3)


@pytest.mark.parametrize(
    "step",
    [
        {"_target_": "RandAffined", "prob": 1, "rotate_range": 1},
        {"_target_": "RandZoomd", "prob": 1},
        {"_target_": "RandRotate90d", "prob": 1},
        {"_target_": "Rand2DElasticd", "prob": 1, "spacing": [8, 8], "magnitude_range": [0, 1]},
        {
            "_target_": "RandCropByPosNegLabeld",
            "label_key": "label",
            "spatial_size": [16, 16],
            "num_samples": 2,
        },
    ],
    ids=lambda step: step["_target_"],
)
def test_random_transforms_keep_labels_on_images_and_invent_no_class(step):
    indices = torch.zeros(2, 1, 32, 24, dtype=torch.uint8)
    indices[..., 6:20, 4:16] = 2
    transforms = build_random_transforms(step | {"keys": BOTH})
    images, target = transforms(indices.float(), indices, [0, 1])
    assert images.shape == target.shape == (2 * step.get("num_samples", 1), 1, 32, 24)
    assert target.unique().tolist() == [0, 2]
    assert compute_dice(images > 1, target) > 0.98
    assert transforms(indices.float(), indices, [0, 1])[0].equal(images)
    with pytest.raises(UserError, match=f"{step['_target_']} .* off its label"):
        build_random_transforms(step | {"keys": "image"})
