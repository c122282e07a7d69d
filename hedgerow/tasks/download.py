"""Fetching data files, verified by checksum."""

import hashlib
import shutil
import urllib.request
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlsplit

from hedgerow.common.errors import InputError
from hedgerow.common.files import partial_path, write_atomically, writing

_TIMEOUT_SECONDS = 20


@dataclass(frozen=True)
class Remote:
    url: str
    md5: str
    """The digest that the data set's publisher, or another loader of it, lists."""
    fallback: "Remote | None" = None
    """A second source of the same data, tried when this one fails."""

    @property
    def name(self) -> str:
        return urlsplit(self.url).path.rpartition("/")[2]

    @property
    def sources(self) -> list["Remote"]:
        return [self, *(self.fallback.sources if self.fallback else [])]

    def mirrored_in(self, folder_url: str) -> "Remote":
        return replace(self, fallback=Remote(f"{folder_url}/{self.name}", self.md5))


def download(remotes: Sequence[Remote], folder: Path) -> None:
    """Put each file in `folder`. One that is there already is verified and kept."""
    for remote in remotes:
        if source := _present(remote, folder):
            target = folder / source.name
            _verify(target, source, f"{target} is damaged or another file; remove it to fetch it again")
            continue
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
        causes = []
        for source in remote.sources:
            try:
                _fetch(source, folder / source.name)
                break
            except (OSError, HTTPException, InputError) as error:
                causes.append(f"{urlsplit(source.url).netloc}: {error}")
        else:
            missing = (other for other in remotes if not _present(other, folder))
            listing = ["  " + " or ".join(source.url for source in other.sources) for other in missing]
            raise InputError(
                f"cannot download {remote.name} ({'; '.join(causes)}). Fetch these elsewhere and put them in {folder}:",
                *listing,
            )


def download_and_unpack(remote: Remote, folder: Path, members: Mapping[str, str]) -> None:
    """`members` gives the name to save each of a ZIP archive's files under. A fallback may come unpacked."""
    download([remote], folder)
    if (folder / remote.name).exists():
        with zipfile.ZipFile(folder / remote.name) as archive:
            for member, name in members.items():
                write_atomically(folder / name, archive.read(member))


def _present(remote: Remote, folder: Path) -> Remote | None:
    return next((source for source in remote.sources if (folder / source.name).exists()), None)


def _fetch(remote: Remote, target: Path) -> None:
    partial = partial_path(target)
    try:
        _save(remote, partial)
        _verify(partial, remote, "it did not arrive whole")
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def _save(remote: Remote, path: Path) -> None:
    from rich.console import Console
    from rich.progress import wrap_file

    with urllib.request.urlopen(remote.url, timeout=_TIMEOUT_SECONDS) as response, path.open("wb") as file:
        size = int(response.headers.get("Content-Length") or 0)
        with wrap_file(response, size, description=remote.name, console=Console(stderr=True)) as source:
            shutil.copyfileobj(source, file)


def _verify(path: Path, remote: Remote, complaint: str) -> None:
    checksum = hashlib.md5(usedforsecurity=False)
    with path.open("rb") as file:
        while block := file.read(2**20):
            checksum.update(block)
    digest = checksum.hexdigest()
    if digest != remote.md5:
        raise InputError(f"{complaint} (its MD5 is {digest}, not {remote.md5})")
