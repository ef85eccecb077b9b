"""Multi-head attention for inference, dispatched to the fastest kernel for the device."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from eovsam.runtime.experimental import is_experimental_cuda_enabled

LOGIT_COUNT_PER_THREAD = 2**20  # the number of bf16 logits that fit in a CPU core's cache
KEY_MEAN_SAMPLE_COUNT = 32  # keys from which the mean key is estimated
MAX_LOG_DENOMINATOR = 64  # limit on |ln(softmax denominator)|; bf16 overflows at 88
# cuDNN's kernel is a third faster than the others, but builds a plan for each new shape, which
# takes 60 ms. The experimental path avoids it below this many multiply-adds per batch element.
MIN_CUDNN_MULTIPLY_ADDS = 2**29
NON_CUDNN_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def _allocate_contiguous_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


def _compute_blockwise_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend with unfused matmuls on cache-sized blocks of [heads, tokens, head_width] inputs.

    Subtracting the mean key leaves the softmax unchanged and keeps the logits near 0, so the usual
    subtraction of the maximum is skipped. The division by the softmax denominator is applied to
    the output, which is much smaller than the weights. Heads whose denominator is close to
    overflow or underflow are recomputed with the fused kernel.
    """
    scale = math.log2(math.e) / math.sqrt(queries.shape[-1])
    scaled_queries = torch.mul(queries, scale, out=_allocate_contiguous_like(queries))
    key_sample = keys[:, :: max(keys.shape[1] // KEY_MEAN_SAMPLE_COUNT, 1)]
    mean_key = key_sample.mean(1, keepdim=True)
    centered_keys = torch.sub(keys, mean_key, out=_allocate_contiguous_like(keys))
    values = values.contiguous()
    output = _allocate_contiguous_like(queries)
    denominators = _allocate_contiguous_like(queries[..., :1])
    rows_per_block = max(LOGIT_COUNT_PER_THREAD * torch.get_num_threads() // keys.shape[1], 1)
    heads_per_block = max(rows_per_block // queries.shape[1], 1)
    for head in range(0, len(queries), heads_per_block):
        head_index = slice(head, head + heads_per_block) if heads_per_block > 1 else head
        for row in range(0, queries.shape[1], rows_per_block):
            block = head_index, slice(row, row + rows_per_block)
            weights = (scaled_queries[block] @ centered_keys[head_index].mT).exp2_()
            torch.matmul(weights, values[head_index], out=output[block])
            torch.sum(weights, -1, keepdim=True, out=denominators[block])
    output /= denominators
    is_unstable = denominators.log().abs().amax((1, 2)) > MAX_LOG_DENOMINATOR
    if len(unstable_heads := is_unstable.nonzero()[:, 0]):
        q, k, v = (x[None, unstable_heads] for x in (queries, keys, values))
        output[unstable_heads] = F.scaled_dot_product_attention(q, k, v)[0]
    return output


def compute_attention(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Compute scaled dot-product attention, without a mask or dropout.

    In bf16 on a CPU it uses unfused matmuls, which are twice as fast as PyTorch's fused kernel.
    Under autograd or `torch.compile` it always calls `F.scaled_dot_product_attention`.

    Args:
        queries: [B, query_count, heads, head_width].
        keys: [B, key_count, heads, head_width].
        values: Same shape as `keys`.

    Returns:
        [B, query_count, heads * head_width].
    """
    q, k, v = (x.transpose(1, 2) for x in (queries, keys, values))
    is_traced = torch.compiler.is_compiling() or any(x.requires_grad for x in (q, k, v))
    if q.is_cpu and q.dtype == torch.bfloat16 and not is_traced:
        output = _compute_blockwise_attention(*(x.flatten(0, 1) for x in (q, k, v)))
        output = output.unflatten(0, q.shape[:2])
    elif (
        not is_traced
        and is_experimental_cuda_enabled(q.device)
        and queries[0].numel() * k.shape[2] < MIN_CUDNN_MULTIPLY_ADDS
    ):
        with sdpa_kernel(NON_CUDNN_BACKENDS):
            output = F.scaled_dot_product_attention(q, k, v)
    else:
        output = F.scaled_dot_product_attention(q, k, v)
    return output.transpose(1, 2).flatten(2)
