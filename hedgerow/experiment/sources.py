"""Settings in TOML files, presets and KEY=VALUE arguments."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tomli
import tomli_w

from hedgerow.common.errors import InputError, excerpt, unknown
from hedgerow.common.files import write_atomically
from hedgerow.common.limits import MAX_DEPTH, within_limits

from .config import GROUPS, OPERATIONAL, Config
from .groups import flatten
from .migrations import IMPLIED, migrated, recommended_then, respelt
from .recommended import resolved

log = logging.getLogger(__name__)

PRESETS = Path(__file__).parent / "presets"
MAX_FILE_BYTES = 2**20
FORMAT_VERSION = 1
# Of stored settings. In version 1, some names meant something else.
SETTINGS_VERSION = 2
# A file with all of these was written by Hedgerow, which writes every setting that has a value.
_IN_STORED_SETTINGS = {"weight_cap", "round_timeout"}
# What lies beside a run's or an audit's own settings, and not beside a copy that is being edited.
_BESIDE = {"config.toml": "metrics.jsonl", "settings.toml": "options.json"}
_UNSET = {key: None for key, field in Config.model_fields.items() if field.default is None}


def preset_names(folder: Path = PRESETS) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.toml"))


def read_source(source: str, presets: Path = PRESETS) -> dict[str, Any]:
    """The table in a file or a preset."""
    if Path(source).is_file() or source.lower().endswith(".toml") or len(Path(source).parts) > 1:
        return read_toml(Path(source))
    if source.lower() not in preset_names(presets):
        raise unknown("preset", source, preset_names(presets))
    return read_toml(presets / f"{source.lower()}.toml")


def read_toml(path: Path) -> dict[str, Any]:
    """The settings for a new run. A file that an earlier release wrote gives the rule and the attack that it ran."""
    table, version = _read(path)
    if version != 1 or not table.keys() >= _IN_STORED_SETTINGS:
        return table
    meant = respelt(table)
    if path.name in _BESIDE and path.with_name(_BESIDE[path.name]).exists():
        # Only 0.1.0, which had no `same_f`, stored `recommended`. Anywhere else, a person has typed it.
        meant = IMPLIED | meant if "same_f" in table else migrated(table)
    if changed := [f"{key} = {value}" for key, value in meant.items() if table.get(key) != value]:
        log.info("%s is from an earlier Hedgerow, and is read as it was meant: %s.", path, ", ".join(changed))
    return meant


def read_stored(path: Path) -> dict[str, Any]:
    """Every setting of the run or the audit that this file describes, so that no default applies."""
    table, version = _read(path)
    return _UNSET | (migrated(table) if version == 1 else table)


def predates(path: Path) -> bool:
    """Whether these are the stored settings of something that Hedgerow 0.1.0 or 0.2.0 began."""
    return path.exists() and _read(path)[1] == 1


def write_settings(path: Path, config: Config) -> None:
    """What an earlier release began keeps its version, so that its own command goes on resuming it."""
    version = 1 if predates(path) else SETTINGS_VERSION
    write_atomically(path, tomli_w.dumps({"format_version": version} | config.values()).encode())


def continuing(settings: dict[str, Any], stored: Path | None) -> dict[str, Any]:
    """The settings as they are meant by whoever resumes what this file describes, if it exists.

    The command that began it also continues it, so what an earlier release stored stands in for today's defaults.
    """
    if not (stored and predates(stored)):
        return settings
    kept = {key: value for key, value in read_stored(stored).items() if key not in OPERATIONAL}
    return kept | respelt(resolved(settings, recommended_then([kept])))


def _read(path: Path) -> tuple[dict[str, Any], int]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_FILE_BYTES // 2**20} MiB for settings")
        table = normalise_keys(_parse(content.decode("utf-8-sig"), str(path)).items())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (tomli.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from error
    require_version(version := table.pop("format_version", SETTINGS_VERSION), path, SETTINGS_VERSION)
    return table, version


def _parse(text: str, origin: str) -> dict[str, Any]:
    try:
        return within_limits(tomli.loads(text))
    except tomli.TOMLDecodeError:
        raise
    except RecursionError:
        raise InputError(f"{origin}: lists and tables may be nested at most {MAX_DEPTH} deep") from None
    except ValueError:
        # Python itself refuses to read thousands of digits.
        raise InputError(f"{origin}: integers must fit in 64 bits") from None
    except OverflowError as error:
        raise InputError(f"{origin}: {error}") from None


def require_version(found: object, path: Path, newest: int = FORMAT_VERSION) -> None:
    if found not in range(1, newest + 1):
        raise InputError(f"{path} has format version {found}, and this Hedgerow reads {newest}; upgrade it")


def normalise_keys(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Keys are the same in any letter case, with hyphens for underscores, and with or without their group."""
    return flatten(items, GROUPS)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Each value is read as TOML where it is that, and otherwise as text, so specs need no quotes."""
    pairs = []
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"expected KEY=VALUE, found {assignment!r}")
        try:
            pairs.append((key, _parse(f"value = {text}", excerpt(key, 60))["value"]))
        except tomli.TOMLDecodeError:
            pairs.append((key, text))
    return normalise_keys(pairs)
