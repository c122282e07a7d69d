"""Which of the user's code a run's settings draw on, and the hash of each part."""

import hashlib
import logging
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hedgerow.common import source_files
from hedgerow.common.definitions import Definition
from hedgerow.common.errors import InputError
from hedgerow.common.spec import REGISTRIES, parse_spec
from hedgerow.common.user_code import look_in_working_folder, plugin_module, resolve
from hedgerow.experiment.config import Config

log = logging.getLogger(__name__)

# A name in a spec, such as each of those in `nnm+krum:f=3`. A parameter's key is not one.
_NAME = re.compile(r"(?<![\w.-])[a-z][a-z0-9_-]*(?![\w.=-])")


def hashes_of(config: Config) -> dict[str, str]:
    """SHA-256 by name. The plugins must be loaded already; a model or data factory in a file is not run."""
    look_in_working_folder()
    modules, hashes = {plugin_module(plugin) for plugin in config.plugins}, {}
    objects = dict(own_components(config))
    for setting, name in factories_of(config):
        if name.startswith(("__main__", "hedgerow.")):
            objects[f"the {setting}" + f" {name}" * (setting == "metric")] = resolve(setting, name)
        else:
            modules.add(name.partition(":")[0])
    if hasattr(objects.get("the loss"), "state_dict"):
        objects["the loss"] = _with_options(objects["the loss"])
    for name, value in objects.items():
        definition = Definition(value)
        modules |= definition.modules
        hashes |= {} if definition.is_in_files else {name: definition.digest}
    # A library that the code merely calls is not the user's code; one that the settings name is.
    named = {getattr(value, "__module__", "") for value in objects.values() if isinstance(value, type)}
    named |= {*config.plugins, *(name.partition(":")[0] for _, name in factories_of(config))}
    for module in modules:
        hashes |= source_files.digests(module, installed=module in named)
    _report_outdated({name for module in modules for name in source_files.outdated(module)}, config)
    return dict(sorted((hashes | _trusted_file(config)).items()))


def _trusted_file(config: Config) -> dict[str, str]:
    """Its samples decide the rule's every step, so they count as its code. Earlier releases stored no hash of them."""
    if not config.trusted_data or config.data_version == 1:
        return {}
    paths = (Path(name).expanduser() for name in (config.trusted_data, config.trusted_data.rpartition(":")[0]))
    files = [path for path in paths if path.is_file()][:1]
    return {f"trusted_data {config.trusted_data}": hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def _with_options(loss: Any) -> tuple[object, ...]:
    """Unlike a network, a loss module does not print its options, and its tensors are not trained."""
    options = {key: value for key, value in vars(loss).items() if not key.startswith("_") and key != "training"}
    return loss, repr(options), repr({key: tensor.tolist() for key, tensor in loss.state_dict().items()})


def factories_of(config: Config) -> Iterator[tuple[str, str]]:
    if config.model != Config.model_fields["model"].default:
        yield "model", config.model
    yield from ((setting, name) for name, setting in config.own_functions.items())
    if config.dataset.startswith("torch:") and (factory := parse_spec(config.dataset)[1].get("factory")):
        yield "data factory", factory


def own_components(config: Config) -> Iterator[tuple[str, object]]:
    """The user's own among the rules, attacks and so on that the settings name."""
    texts = config.model_dump(
        exclude={"plugins", "observers", "users", "model", "dataset", "start_from", "trusted_data", "loss", "metrics"}
    ).values()
    for name in set(_NAME.findall(repr([config.dataset.partition(":")[0], *texts]))):
        for registry in REGISTRIES:
            if name in registry and not registry[name].__module__.startswith("hedgerow."):
                yield f"the {registry.kind} {name}", registry[name]


def _report_outdated(names: set[str], config: Config) -> None:
    if not names:
        return
    problem = f"{', '.join(sorted(names))} changed after Python loaded it"
    advice = "restart Python, or use importlib.reload"
    if config.engine != "local":
        raise InputError(f"{problem}, so the clients would run other code than the server; {advice}")
    log.warning("%s. This run uses and records the earlier code; to use the new, %s.", problem, advice)
