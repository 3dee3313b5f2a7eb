"""A pytest plug-in that orders and groups the tests for `--dist loadgroup`."""

import pytest

SLOWEST_FILES = ["slurm", "distributed", "gpu_suite", "device", "compilation", "compile", "bench", "doctor"]
"""These start first, so that only short tests remain when the first worker runs out of work."""


def uses_module_fixture(item):
    definitions = item._fixtureinfo.name2fixturedefs.values()
    return any(overrides[-1].scope == "module" for overrides in definitions)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    priorities = {f"test_{name}": index for index, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: priorities.get(item.path.stem, len(priorities)))
    for item in filter(uses_module_fixture, items):  # Every worker would otherwise set that fixture up.
        item.add_marker(pytest.mark.xdist_group(str(item.path)))
