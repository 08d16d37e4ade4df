"""Batches, losses, optimisers and schedules."""

from hybridseg.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    augment=["RandCameraIntensity", "RandPlanarAffine", "RandTransUNetAffine"],
    body_augment=["RandBodyAffine", "RandClassIntensity", "RandContrastPhase", "RandElastic"],
    dataset=["PreparedDataset"],
    deep_supervision=["DeepSupervisionInferer", "DeepSupervisionLoss"],
    handlers=["ProgressHandler", "ValidationHandler"],
    imagenet=["PretrainedAvailability"],
    layer_rates=["LayerwiseMuon"],
    losses=["CrossEntropyDiceLoss"],
    muon=["Muon"],
    nnunet_augment=["RandNNUNetAffine", "RandNNUNetIntensity"],
    photo_augment=["RandPhotoArtifacts"],
    sampling=["ForegroundPatchSampler", "RandomPatchSampler"],
    schedule=["WarmupPolySchedule"],
    tiles=["TileSampler"],
    trainer=["Trainer"],
)
