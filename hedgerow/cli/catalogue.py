"""`hedgerow list`."""

import hashlib
import inspect
import io
import os
import textwrap
from contextlib import redirect_stdout, suppress
from importlib.metadata import entry_points
from pathlib import Path

from hedgerow.common.errors import HedgerowError
from hedgerow.common.files import write_atomically
from hedgerow.common.user_code import ENTRY_POINTS, load_installed_plugins, load_plugins

from .experiments import Plugins

_PACKAGE = Path(__file__).parents[1]


def list_everything(plugins: Plugins = None) -> None:
    """Show every rule, attack, algorithm, data set, partition, optimiser, observer and preset, with its parameters."""
    if plugins or entry_points(group=ENTRY_POINTS):
        _print_catalogue(plugins)
    else:
        print(_built_in(), end="")


def _built_in() -> str:
    """Asking the components means importing PyTorch, so the answer is kept until a file of Hedgerow changes."""
    import platformdirs

    files = (Path(folder, name) for folder, _, names in os.walk(_PACKAGE, followlinks=True) for name in names)
    stamps = [
        (file, (stat := file.stat()).st_size, stat.st_mtime_ns) for file in files if file.suffix in (".py", ".toml")
    ]
    stamp = hashlib.sha256(repr(sorted(stamps)).encode()).hexdigest() + "\n"
    kept = platformdirs.user_cache_path("hedgerow") / "catalogue.txt"
    with suppress(OSError, ValueError):
        if (text := kept.read_text(encoding="utf-8")).startswith(stamp):
            return text.removeprefix(stamp)
    with redirect_stdout(io.StringIO()) as printed:
        _print_catalogue()
    with suppress(OSError, HedgerowError):
        kept.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(kept, (stamp + printed.getvalue()).encode())
    return printed.getvalue()


def _print_catalogue(plugins: Plugins = None) -> None:
    from hedgerow.aggregation.stages import STAGES
    from hedgerow.algorithms import ALGORITHMS
    from hedgerow.attacks import ATTACKS
    from hedgerow.experiment.sources import preset_names, read_source
    from hedgerow.observers import OBSERVERS
    from hedgerow.strategies import RULES
    from hedgerow.study.sweep.grid import SWEEP_PRESETS
    from hedgerow.tasks import DATASETS, PARTITIONS
    from hedgerow.training.optimisers import OPTIMISERS

    load_installed_plugins()
    load_plugins(plugins or [])
    sections = {"Rules (--strategy)": RULES, "Attacks": ATTACKS, "Algorithms": ALGORITHMS}
    sections |= {"Stages": STAGES} if STAGES else {}
    sections |= {"Data sets": DATASETS, "Partitions": PARTITIONS, "Optimisers": OPTIMISERS, "Observers": OBSERVERS}
    for title, registry in sections.items():
        print(title)
        for name, component in sorted(registry.items()):
            _entry(name, (inspect.getdoc(component) or "").partition("\n")[0])
            defaults = {key.rstrip("_"): value for key, value in component.parameters().items()}
            if getattr(component, "needs_f", False):
                defaults["f"] = "(required)"
            if defaults:
                _entry(
                    "", "parameters: " + ", ".join(k if v in (None, "") else f"{k}={v}" for k, v in defaults.items())
                )
            if mechanisms := getattr(component, "mechanisms", ()):
                _entry("", "mechanisms: " + ", ".join(mechanisms))
        if registry is ATTACKS:
            _entry("none", "Every client is honest.")
        print()
    print("Presets for `hedgerow run`")
    for name in preset_names():
        _entry(name, ", ".join(f"{key}={value}" for key, value in read_source(name).items()))
    print("\nPresets for `hedgerow sweep`")
    for name in preset_names(SWEEP_PRESETS):
        _entry(name, read_source(name, SWEEP_PRESETS)["title"])


def _entry(name: str, text: str) -> None:
    print(textwrap.fill(text, 120, initial_indent=f"  {name:<22}", subsequent_indent=" " * 24))
