"""From a file to the network's grid, and back."""

from hybridseg.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    case_transform=["CaseTransform"],
    clean_mask=["CleanMaskd"],
    load=["LoadCased"],
    postprocessing=["Postprocessing"],
    preprocess=["Preprocessd"],
    preprocessing=["Preprocessing"],
    restore=["RestoreMaskd"],
    retina=["DetectFieldOfViewd", "NormalizeRetinad", "ResizeGreenClahed"],
)
