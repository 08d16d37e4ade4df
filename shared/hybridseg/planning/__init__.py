"""From a data set's fingerprint to a plan for training on it."""

from hybridseg.exports import export_lazily

__getattr__ = export_lazily(
    __name__,
    auto=["AutoPlanner"],
    cotr=["CoTrPlanner"],
    doutransnet=["DouTransNetPlanner"],
    swin_link=["SwinLinkPlanner"],
    wnet=["WNetPlanner"],
)
