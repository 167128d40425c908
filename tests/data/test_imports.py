import importlib
import subprocess
import sys

import pytest

EACH_MODULE_FIRST = """
import importlib, pkgutil, sys
import noether.data

names = [module.name for module in pkgutil.walk_packages(noether.data.__path__, "noether.data.")]
names.remove("noether.data.datasets")
for name in [*names, "noether.core.factory", "noether.core.schemas.dataset", "noether.core.schemas.normalizers"]:
    for loaded in [loaded for loaded in sys.modules if loaded.partition(".")[0] == "noether"]:
        del sys.modules[loaded]
    importlib.import_module(name)
"""


def test_any_module_can_be_imported_first():
    result = subprocess.run([sys.executable, "-c", EACH_MODULE_FIRST], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", ["noether.modeling.models", "noether.io", "noether.data.datasets.cfd"])
def test_parts_that_are_left_out_say_so(name):
    with pytest.raises(ImportError, match=r"is not provided.*model zoo, I/O tools and CFD datasets"):
        importlib.import_module(name)
