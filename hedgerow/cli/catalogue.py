"""`hedgerow list`."""

import inspect
import textwrap
from importlib.metadata import entry_points
from pathlib import Path

from hedgerow.common.user_code import ENTRY_POINTS, load_installed_plugins, load_plugins

from .experiments import Plugins

BUILT_IN = Path(__file__).with_suffix(".txt")
"""What `print_catalogue` prints without plugins, kept by .ci/write_catalogue.py, since it has to import PyTorch."""


def list_everything(plugins: Plugins = None) -> None:
    """Show every rule, attack, algorithm, data set, partition, optimiser, observer and preset, with its parameters."""
    if plugins or entry_points(group=ENTRY_POINTS):
        print_catalogue(plugins)
    else:
        print(BUILT_IN.read_text(encoding="utf-8"), end="")


def print_catalogue(plugins: Plugins = None) -> None:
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
