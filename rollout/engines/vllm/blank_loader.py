"""Builds vLLM's PyTorch model without weights, since the first snapshot replaces them all.

vLLM's own `dummy` format would fill the whole model with random numbers in the host's memory. It also fails in float32
on a TPU: tpu-inference hands each tensor's memory to NumPy, and then tries to shrink it, which PyTorch refuses.
"""

import torch
from vllm.config import ModelConfig
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

LOAD_FORMAT = "paceline_blank"


@register_model_loader(LOAD_FORMAT)
class BlankLoader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        """There is nothing to download."""

    def load_weights(self, model: torch.nn.Module, model_config: ModelConfig) -> None:
        for parameter in model.parameters():
            # A single zero stands for the whole tensor. tpu-inference makes a copy of one tensor at a time from that.
            parameter.data = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
