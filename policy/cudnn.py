"""Says which models cuDNN's attention can run. The planner asks too, so this imports no JAX."""

from policy.base.config import Dtype
from policy.families.architecture import Architecture

CUDNN_ALIGNMENT = 8
"""cuDNN gets head sizes and sequence lengths that are multiples of this."""
CUDNN_LARGEST_HEAD = 128


def fits_cudnn(arch: Architecture, dtype: Dtype) -> bool:
    sizes = [attention.head_size for attention in arch.attentions]
    return dtype == "bfloat16" and all(size % CUDNN_ALIGNMENT == 0 and size <= CUDNN_LARGEST_HEAD for size in sizes)
