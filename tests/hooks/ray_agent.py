"""Even without the dashboard, Ray's agent imports all of the dashboard's modules. That is half of its cost."""


def load_no_modules():
    from ray.dashboard import utils

    utils.get_all_modules = lambda kind: []
