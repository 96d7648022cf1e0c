"""The functions of torch's that this package serves."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from pyhybrid._functions.neural import attention, class_losses, losses, multi_head, normalisation, norms
from pyhybrid._runtime import private

#: For each function, the operation with the same signature.
NEURAL_OPERATIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.mse_loss: losses.mse_loss,
    F.l1_loss: losses.l1_loss,
    F.huber_loss: losses.huber_loss,
    F.smooth_l1_loss: losses.smooth_l1_loss,
    F.binary_cross_entropy: losses.binary_cross_entropy,
    F.binary_cross_entropy_with_logits: losses.binary_cross_entropy_with_logits,
    F.cross_entropy: class_losses.cross_entropy,
    F.nll_loss: class_losses.nll_loss,
    torch.norm: norms.norm,
    torch.linalg.norm: norms.linalg_norm,
    torch.linalg.vector_norm: norms.vector_norm,
    torch.linalg.matrix_norm: norms.matrix_norm,
    F.normalize: norms.normalize,
    F.cosine_similarity: norms.cosine_similarity,
    F.layer_norm: normalisation.layer_norm,
    torch.layer_norm: normalisation.layer_norm,
    F.rms_norm: normalisation.rms_norm,
    torch.rms_norm: normalisation.rms_norm,
    F.batch_norm: normalisation.batch_norm,
    F.scaled_dot_product_attention: attention.scaled_dot_product_attention,
    F.multi_head_attention_forward: multi_head.multi_head_attention_forward,
    private.can_be_nested: multi_head.can_be_nested,
}
