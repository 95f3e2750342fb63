"""The environment variables that keep every library on this machine. Set them before any library is imported."""

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "JAX_PLATFORMS": "cpu",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray's API server reports once that its statistics are off, unless this is no URL.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # OpenEnv imports both.
    "GRADIO_ANALYTICS_ENABLED": "False",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "NO_GCE_CHECK": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
    "TPU_SKIP_MDS_QUERY": "1",
    # tpu-inference and Ray ask the cloud's metadata server for each of these that is unset.
    "TPU_ACCELERATOR_TYPE": "v6e-1",
    "TPU_NAME": "test",
    "TPU_WORKER_ID": "0",
    "TPU_TOPOLOGY": "1x1",
    "TPU_WORKER_HOSTNAMES": "localhost",
}
