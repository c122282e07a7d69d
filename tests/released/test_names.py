"""Every module path of a release still imports, with the names that it defined."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest


@pytest.mark.parametrize("listing", sorted(Path(__file__).parent.glob("names-*.txt")), ids=lambda path: path.stem)
def test_every_released_name_imports(listing):
    modules = [line.split() for line in listing.read_text().splitlines()]
    lost = [f"{path}.{name}" for path, *names in modules for name in names if not hasattr(import_module(path), name)]
    assert len(modules) > 100 and not lost


def test_an_old_path_is_the_same_module_as_the_new_one():
    from hedgerow.numerics import columns
    from hedgerow.strategies import columns as old

    assert old is columns is import_module("hedgerow.strategies.columns")
    assert columns.__name__ == columns.__spec__.name == "hedgerow.numerics.columns"


def test_a_moved_module_is_still_an_attribute_of_its_old_package():
    script = "import hedgerow.strategies as s; print(s.geometry.__name__, s.Krum.__name__)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "hedgerow.numerics.geometry Krum\n"


def test_a_name_that_never_existed_is_still_an_error():
    with pytest.raises(AttributeError, match="no attribute 'Invigilator'"):
        _ = import_module("hedgerow.server.examiner").Invigilator
    with pytest.raises(ModuleNotFoundError):
        import_module("hedgerow.server.invigilator")


def test_the_package_can_be_imported_afresh():
    """Tools that reload an app drop its modules and import them again."""
    script = """
import sys, hedgerow
for name in [name for name in sys.modules if name.startswith("hedgerow")]:
    del sys.modules[name]
import hedgerow.strategies as s
print(s.geometry.__name__, s.Krum.__name__)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "hedgerow.numerics.geometry Krum\n"
