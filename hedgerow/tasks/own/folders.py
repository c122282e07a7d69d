"""Which of a folder's pictures belong to which class, split and person."""

import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from hedgerow.common.errors import InputError, excerpt

from .splitting import PERSON

log = logging.getLogger(__name__)

Level = Literal["outer", "inner"]
Parts = tuple[str, ...]

_SUFFIXES = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".ppm", ".pgm"}
_HIDDEN = (".", "__MACOSX")
_UNREADABLE = {".heic", ".heif", ".avif", ".jxl", ".dng", ".cr2", ".nef", ".arw", ".dcm"}
_SPLITS = {
    "train": "train|training|trn|trainval",
    "test": "test|testing|tst|eval|evaluation|holdout|heldout",
    "val": "val|valid|validation|validate|validating|dev",
}
_FILLER = "set|data|dataset|images?|imgs?|pictures|pics|photos|split|files|folder|dir"
_PERSON = re.compile(rf"(?<![a-z])(?:{PERSON}|subj?|user)[_ -]?(?:id)?[_ -]?0*(\d+)")


class Picture(NamedTuple):
    label: str
    path: Path
    held_out: bool
    person: str
    """Its own path, if nothing says whose it is."""
    name: str = ""
    """Its class, as the folder spells it."""


def files_in(root: Path, suffixes: Collection[str] = _SUFFIXES) -> list[Path]:
    """The pictures, however deep. Hidden files and folders are passed over."""
    paths = []
    for top, folders, names in os.walk(root, followlinks=True):
        folders[:], folder = [name for name in folders if not name.startswith(_HIDDEN)], Path(top)
        paths += [folder / name for name in names if not name.startswith(_HIDDEN)]
    return [path for path in paths if path.suffix.lower() in suffixes]


def warn_of_strays(root: Path, used: Collection[Path]) -> None:
    for kind, strays in (
        ("are in no class's folder, or in a split that is not used", [p for p in files_in(root) if p not in used]),
        ("need converting to JPEG or PNG", files_in(root, _UNREADABLE)),
    ):
        if strays:
            log.warning("%d pictures, such as %s, %s, so they are left out.", len(strays), excerpt(min(strays)), kind)


def pictures_in(
    root: Path, level: Level | None, classes: Collection[str] = (), paths: Sequence[Path] | None = None
) -> list[Picture]:
    """The training pictures by class, and then any test pictures. Known `classes` show which folders are those."""
    files, known = _files(root, files_in(root) if paths is None else paths), {name.casefold() for name in classes}
    # Archives often unpack into one more folder, around the whole or around each split.
    while len(tops := {parts[0] for parts in files}) == 1 and any(len(parts) > 2 for parts in files):
        if (top := tops.pop()).casefold() in known:
            break
        root = root / top
        files = [parts[1:] for parts in files if len(parts) > 2]
    sides = _sides(root, files)
    inner = (level or _level_of(known, sides[0]) or _level(root, sides[0])) == "inner"
    spelt = {names[inner] for names in sides[0].values() if len(names) > inner}
    # Folders such as A/ and a/, side by side, are two classes.
    fold = str.casefold if len({name.casefold() for name in spelt}) == len(spelt) else str
    pictures = []
    for held_out, side in enumerate(sides):
        for parts in (parts for parts, names in side.items() if len(names) <= inner):
            raise InputError(f"{root.joinpath(*parts)} is in no inner folder, so it has no class")
        people = _people(side, inner)
        pictures += sorted(
            Picture(fold(names[inner]), root.joinpath(*parts), bool(held_out), people[parts], names[inner])
            for parts, names in side.items()
        )
    # Two names for one split, such as test_positive and test_negative, are classes.
    splits = set(map(_split_named, labels := {picture.label for picture in pictures}))
    if labels and not labels & known and None not in splits and (len(splits) > 1 or len(labels) == 1):
        raise InputError(f"{root} has the splits {_listed(sorted(labels))}, but no folder for each class in them")
    return pictures


def pictures_as_released(root: Path) -> list[Picture]:
    folders = {folder.name.lower(): folder for folder in root.iterdir() if folder.is_dir()}
    test = [folders[name] for name in ("test", "val") if name in folders and "train" in folders]
    return [
        picture
        for held_out, side in enumerate([folders.get("train", root), *test[:1]])
        for picture in sorted(
            Picture(parts[0].casefold(), side.joinpath(*parts), bool(held_out), "")
            for parts in _files(side, side.glob("*/**/*"))
        )
    ]


def _files(folder: Path, paths: Iterable[Path]) -> list[Parts]:
    """The pictures in its folders. Hidden files, such as those that macOS adds, are passed over."""
    found = (path.relative_to(folder).parts for path in paths if path.suffix.lower() in _SUFFIXES)
    return [p for p in found if len(p) > 1 and not any(part.startswith(_HIDDEN) for part in p)]


def _split_named(name: str) -> str | None:
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words.append("".join(words))
    patterns = ((split, f"(?:{names})(?:{_FILLER})?") for split, names in _SPLITS.items())
    return next((split for split, pattern in patterns if any(re.fullmatch(pattern, word) for word in words)), None)


def _sides(root: Path, files: Sequence[Parts]) -> list[dict[Parts, Parts]]:
    """The training files and the test files, each with the folders that it is in, apart from its split's."""
    # A split holds classes or is in one. Beside car/ and ship/, a folder of pictures named train/ is a class.
    nested = [parts for parts in files if len(parts) > 2]
    for depth in (0, 1):
        splits = {name: _split_named(name) for name in sorted({parts[depth] for parts in nested})}
        if any(splits.values()):
            break
    else:
        return [{parts: parts[:-1] for parts in files}, {}]
    if depth:
        chosen = [{name for name in splits if splits[name] == split} for split in _SPLITS]
        if not chosen[0] or not all(splits.values()):
            return [{parts: parts[:-1] for parts in files}, {}]
        for parts in (parts for parts in files if len(parts) == 2):
            raise InputError(f"{root.joinpath(*parts)} is in none of its class's splits; move it into one")
    else:
        chosen = [_one_folder(root, splits, split) for split in _SPLITS]
        others = {parts[0] for parts in files if not _split_named(parts[0])} & splits.keys()
        if not chosen[0] or (others and not any(chosen[1:])):
            raise InputError(
                f"cannot tell the splits of {root} from its classes, in {_listed(list(splits))}; "
                "put the class folders under train/ and test/"
            )
    return [
        _unwrapped({parts: parts[:depth] + parts[depth + 1 : -1] for parts in nested if parts[depth] in names})
        for names in (chosen[0], chosen[1] or chosen[2])
    ]


def _unwrapped(side: dict[Parts, Parts]) -> dict[Parts, Parts]:
    if len({names[0] for names in side.values()}) == 1 and all(_split_named(names[0]) for names in side.values()):
        return {parts: names[1:] for parts, names in side.items() if len(names) > 1}
    return side


def _one_folder(root: Path, splits: dict[str, str | None], split: str) -> set[str]:
    names = [name for name in splits if splits[name] == split]
    if len(names := [name for name in names if name.lower() == split] or names) > 1:
        raise InputError(f"{root} has several {split} folders, {_listed(names)}; name the one to use {split}/")
    return set(names)


def _level_of(known: set[str], side: dict[Parts, Parts]) -> Level | None:
    levels: tuple[Level, Level] = "outer", "inner"
    named = [
        any(len(names) > depth and names[depth].casefold() in known for names in side.values()) for depth in (0, 1)
    ]
    return levels[named.index(True)] if any(named) else None


def _level(root: Path, side: dict[Parts, Parts]) -> Level:
    """Names that recur in the outer folders may be the classes, and the outer ones sites or unknown splits."""
    inner = Counter(name for _, name in {names[:2] for names in side.values() if len(names) > 1})
    outer = sorted({names[0] for names in side.values()})
    if len(inner) < 2 or max(inner.values()) < 2 or all(_PERSON.search(name.lower()) for name in inner):
        return "outer"
    if all(_PERSON.search(name.lower()) for name in outer):
        return "inner"
    raise InputError(
        f"the classes of {root} may be the outer folders ({_listed(outer)}) or the inner ones "
        f"({_listed(sorted(inner))}); add label=outer or label=inner, or name the splits train/ and test/"
    )


def _people(side: dict[Parts, Parts], inner: bool) -> dict[Parts, str]:
    """A number in the path, as in patient12_left.png; or the other level's folders, if there are enough to split."""
    folders = {names[not inner] for names in side.values() if len(names) > 1}
    classes = {names[inner] for names in side.values()}
    by_folder = len(folders) >= 5 and len({names[:2] for names in side.values() if len(names) > 1}) >= 3 * len(classes)
    people = {}
    for parts, names in side.items():
        # Where the classes are the people, each must be on both sides.
        rest = "/".join([*(name for place, name in enumerate(names) if place != inner), parts[-1]]).lower()
        if (named := _PERSON.search(rest)) and not _PERSON.search(names[inner].lower()):
            people[parts] = f"person {named[1]}"
        elif by_folder and len(names) > 1:
            # The split's name keeps one side's batch 1 apart from the other's.
            people[parts] = f"{parts[0] if parts[0] != names[0] else ''} folder {names[not inner]}"
        else:
            people[parts] = "/".join(parts)
    return people


def _listed(names: Sequence[str]) -> str:
    return excerpt(", ".join(names), 80)
