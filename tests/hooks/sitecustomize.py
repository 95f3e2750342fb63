"""Python imports this in every process of a test's run, actors included, since the tests put it on PYTHONPATH."""

import gc
import importlib.machinery
import ipaddress
import os
import sys


def refuse_outside_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    try:
        local = ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = host in (None, "", "localhost", os.uname().nodename)
    if not local:
        with open(os.environ["TEST_OUTSIDE_HOSTS"], "a") as record:
            print(host, *sys.argv[:1], file=record)
        raise OSError(f"The tests allow no traffic to {host}.")


class PatchOnImport:
    """Calls the named functions of another hook, once the process has imported `module`."""

    def __init__(self, module, hook, functions):
        self.module, self.hook, self.functions = module, hook, functions

    def find_spec(self, name, path, target=None):
        if name != self.module:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_patch(module):
            execute(module)
            for function in self.functions:
                getattr(importlib.import_module(self.hook), function)()

        spec.loader.exec_module = execute_and_patch
        return spec


class WithoutTorch(importlib.machinery.PathFinder):
    """As after `make install`, which brings neither PyTorch nor vLLM."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in ("torch", "vllm") else super().find_spec(name, path, target)


# These processes live for seconds, and spend a good part of them collecting while they import and trace.
gc.set_threshold(50_000)
if os.environ.get("TEST_OUTSIDE_HOSTS"):
    sys.addaudithook(refuse_outside_hosts)
if os.environ.get("TEST_PATCHES"):
    sys.meta_path.insert(0, PatchOnImport("rollout.sampler", "patches", os.environ["TEST_PATCHES"].split(",")))
    sys.meta_path.insert(0, PatchOnImport("vllm.platforms", "tpu_platform", ["choose"]))
if os.environ.get("TEST_TPU_RECORDS"):
    sys.meta_path.insert(0, PatchOnImport("cluster.hosts.devices", "fake_tpu", ["install"]))
if os.environ.get("TEST_WITHOUT_DASHBOARD") and "--minimal" in sys.orig_argv:
    sys.meta_path.insert(0, PatchOnImport("ray.dashboard.utils", "ray_agent", ["load_no_modules"]))
if "vllm" not in os.environ.get("TEST_PATCHES", ""):
    sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder)] = WithoutTorch
