"""What a process must do before it imports JAX, if it is to run vLLM."""

import os


def prepare_for_vllm() -> None:
    # The weight swap needs the runner in this process.
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    # On import it sets libtpu flags that its kernels need, and loads libraries that must come before jaxlib.
    import tpu_inference  # noqa: F401
