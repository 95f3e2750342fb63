import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("chip", "extra"), [("v6e", "tpu"), ("gpu", "cuda")])
def test_an_actor_that_cannot_open_its_chips_does_not_fall_back_to_the_cpu(chip, extra):
    program = f"""
import sys
sys.modules.update(libtpu=None, jax_plugins=None)
from cluster.chips import CHIPS
from cluster.placement import open_devices
open_devices(CHIPS["{chip}"], 1)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert f"PacelineError: An actor was given 1 {chip} chips, but JAX cannot open them" in result.stderr
    assert f"the {extra} extra" in result.stderr


def test_a_driver_that_has_imported_jax_is_kept_off_the_chips_too():
    program = "import jax, cluster.placement as p; p.keep_off_accelerators(); print(jax.config.jax_platforms)"
    environment = os.environ | {"JAX_PLATFORMS": "tpu"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "cpu\n"
