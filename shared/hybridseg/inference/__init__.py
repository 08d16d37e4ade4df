"""From a prepared image to class scores."""

from hybridseg.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    case_loader=["CaseLoader"],
    evaluator=["CaseEvaluator", "load_network"],
    input_checks=["CheckedDataset", "InputChecks"],
    metrics_handler=["MetricsHandler"],
    windows=["WindowInferer", "get_mirror_passes"],
)
