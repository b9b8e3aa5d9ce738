"""Checksummed, cached downloads of the two PhysioNet challenges. No reader calls these."""

import hashlib
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPException
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen
from xml.etree import ElementTree

from pyro_ehr.datasets.records import set_letters
from pyro_ehr.errors import DataError
from pyro_ehr.files import PathLike, atomic_path

# The publisher lists no checksums for these files. These are the ones that several public projects, tsdm among
# them, recorded for their own downloads.
SHA256_2012 = {
    "set-a.tar.gz": "8cb250f179cd0952b4b9ebcf8954b63d70383131670fac1cfee13deaa13ca920",
    "set-b.tar.gz": "b1637a2a423a8e76f8f087896cfc5fdf28f88519e1f4e874fbda69b2a64dac30",
    "set-c.tar.gz": "a4a56b95bcee4d50a3874fe298bf2998f2ed0dd98a676579573dc10419329ee1",
    "Outcomes-a.txt": "2613ea60ccda29f87571a7d6b09ad130858a8ccd66325bd073365925026883c2",
    "Outcomes-b.txt": "1305f29734da374a809483229a99f33a9230aa8d4fa74b1a2d6ad788136423d5",
    "Outcomes-c.txt": "0b32dcb7753c0f18f2f5fde498a28618b8879c5e527ce0dae8ad120dd7e205c9",
}
CONNECTIONS = 8
TIMEOUT_SECONDS = 60


def download_physionet2012(
    folder: PathLike | None = None,
    sets: str = "a",
    *,
    url: str = "https://physionet.org/files/challenge-2012/1.0.0",
    progress: bool = True,
) -> Path:
    """Fetch the files that are absent, and return the folder for `physionet2012`; by default one in the cache."""
    names = [name for letter in set_letters(sets, "abc") for name in (f"set-{letter}.tar.gz", f"Outcomes-{letter}.txt")]
    target = _folder(folder, "physionet2012")
    _fetch_all(url.rstrip("/") + "/", {name: SHA256_2012[name] for name in names}, "sha256", target, progress)
    return target


def download_physionet2019(
    folder: PathLike | None = None,
    sets: str = "a",
    *,
    url: str = "https://physionet-open.s3.amazonaws.com",
    progress: bool = True,
) -> Path:
    """Fetch the sets that are absent or unfinished, and return the folder for `physionet2019`.

    The challenge is published as one file for each stay. `url` is the publisher's S3 bucket, whose listing gives each
    file's MD5. An interrupted download resumes, and cannot be read until it is whole.
    """
    target = _folder(folder, "physionet2019")
    for name in [f"training_set{letter.upper()}" for letter in set_letters(sets, "ab")]:
        if (target / name).is_dir():
            continue
        bucket, prefix = url.rstrip("/"), f"challenge-2019/1.0.0/training/{name}/"
        unfinished = target / f"{name}.unfinished"
        _fetch_all(f"{bucket}/{prefix}", _listed_records(bucket, prefix), "md5", unfinished, progress)
        unfinished.rename(target / name)
    return target


def _folder(folder: PathLike | None, name: str) -> Path:
    if folder is not None:
        return Path(folder)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pyro_ehr" / name


def _listed_records(bucket: str, prefix: str) -> dict[str, str]:
    """Each record's name and MD5, from all the pages of an S3 listing."""
    checksums, query = {}, {"list-type": "2", "prefix": prefix}
    while True:
        try:
            page = ElementTree.fromstring(_get(f"{bucket}/?{urlencode(query)}"))
        except ElementTree.ParseError as error:
            raise DataError(f"{bucket} did not answer with an S3 listing: {error}") from error
        for entry in page.iterfind("{*}Contents"):
            name = entry.findtext("{*}Key", "").removeprefix(prefix)
            # The name becomes a path, so nothing but a record's name is taken from the server.
            if re.fullmatch(r"p\d+\.psv", name):
                checksums[name] = entry.findtext("{*}ETag", "").strip('"')
        if not (token := page.findtext("{*}NextContinuationToken")):
            break
        query["continuation-token"] = token
    if not checksums:
        raise DataError(f"{bucket} lists no records under {prefix}")
    return checksums


def _fetch_all(base: str, checksums: Mapping[str, str], algorithm: str, folder: Path, progress: bool) -> None:
    # Imported late: in a notebook without widgets the import itself prints a warning.
    from tqdm.auto import tqdm

    def fetch(name: str) -> None:
        path = folder / name
        cached = path.is_file()
        content = path.read_bytes() if cached else _get(base + name)
        found = hashlib.new(algorithm, content, usedforsecurity=False).hexdigest()
        if found != checksums[name]:
            # A file that is already here may be the user's own copy, so it is never overwritten.
            source, advice = (path, "move it away to fetch it afresh") if cached else (base + name, "it was not saved")
            raise DataError(f"{source} has the {algorithm} checksum {found}, not {checksums[name]}; {advice}")
        if not cached:
            with atomic_path(path) as scratch:
                scratch.write_bytes(content)

    pool = ThreadPoolExecutor(CONNECTIONS)
    try:
        fetched = pool.map(fetch, checksums)
        list(tqdm(fetched, folder.name, len(checksums), unit="file", delay=1, disable=None if progress else True))
    finally:
        pool.shutdown(cancel_futures=True)


def _get(url: str) -> bytes:
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response:
            return response.read()
    except (OSError, HTTPException, ValueError) as error:
        raise DataError(f"could not fetch {url}: {error}. Run again to resume") from error
