"""Optional, faster implementations of the networks' layers and of the training step."""

from hybridseg.exports import export_lazily

__getattr__ = export_lazily(__name__, preparation=["prepare_network"])
