"""Fast forms of CoTr and its layers."""

import torch
from torch import Tensor

from hybridseg.acceleration.deformable_sampling import sample_with_embedding_bag
from hybridseg.acceleration.interpolation import build_resize_matrix
from hybridseg.networks.blocks.detrans import DeformableAttention
from hybridseg.networks.blocks.norms import InstanceNorm
from hybridseg.networks.cotr import CoTr


class FastCoTr(CoTr):
    """Upsamples after the head, a 1×1×1 convolution, as there are fewer classes than features."""

    def _classify(self, x: Tensor) -> Tensor:
        logits = self.head(x).contiguous()
        row_matrix, column_matrix = [
            build_resize_matrix(size, 2 * size, x.device).to(logits.dtype) for size in x.shape[3:]
        ]
        return row_matrix @ (logits @ column_matrix.T)


class FastDeformableAttention(DeformableAttention):
    """Samples with `embedding_bag`, except on a GPU, where its backward pass would synchronize."""

    def _sample(self, values: Tensor, locations: Tensor, weights: Tensor) -> Tensor:
        if values.is_cuda:
            return super()._sample(values, locations, weights)
        return sample_with_embedding_bag(values, locations, weights)


class FastInstanceNorm(InstanceNorm):
    """BatchNorm of each sample separately, which keeps the batch channels-last.

    On a CPU, `instance_norm` copies a channels-last batch twice. GroupNorm does not, but its
    backward pass takes twenty times as long in bf16.
    """

    def forward(self, x: Tensor) -> Tensor:
        samples = [
            torch.batch_norm(sample, self.weight, self.bias, None, None, True, 0.0, self.eps, True)
            for sample in (x.split(1) if len(x) > 1 else [x])
        ]
        return torch.cat(samples) if len(samples) > 1 else samples[0]
