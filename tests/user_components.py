"""Components as users write them, which configs name by their dotted path."""

import torch
from ignite.engine import Events
from monai.transforms import InvertibleTransform, MapTransform

SEEN = []
"""What `RecordInput` was called with, and the learning rates that `RecordRates` saw."""


class RecordInput(MapTransform):
    def __call__(self, data):
        SEEN.extend(data[key] for key in self.keys)
        return data


class RecordRates:
    def attach(self, engine):
        engine.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: SEEN.append(engine.optimizer.param_groups[0]["lr"])
        )


class StopAfter:
    def __init__(self, step):
        self.step = step

    def attach(self, engine):
        engine.add_event_handler(Events.ITERATION_COMPLETED(once=self.step), engine.terminate)


class UntrackedFlipd(MapTransform):
    def __call__(self, data):
        return data | {key: data[key].flip(-1) for key in self.keys}


class InvertibleFlipd(UntrackedFlipd, InvertibleTransform):
    def inverse(self, data):
        return self(data)


class Rolld(MapTransform):
    def __call__(self, data):
        return data | {key: data[key].roll(2, -1) for key in self.keys}


class EdgeMagnituded(MapTransform):
    def __call__(self, data):
        image = data["image"].as_tensor()
        gradients = torch.gradient(image, dim=list(range(1, image.ndim)))
        return data | {"image": sum(gradient.abs() for gradient in gradients)}


class DropClassd:
    """It has no `keys`, and no base class."""

    def __init__(self, key, class_id):
        self.key, self.class_id = key, class_id

    def __call__(self, data):
        data[self.key][data[self.key] == self.class_id] = 0
        return data
