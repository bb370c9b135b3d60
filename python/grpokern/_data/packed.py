"""The bytes of a file that may be compressed, and the formats that hold rows but cannot be read."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path, PurePath

File = Path | zipfile.Path

WORKBOOK = "is a spreadsheet workbook: save its sheet as CSV in UTF-8"
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".xltx", ".xltm", ".ods", ".numbers")
_WORKBOOK_PARTS = ("xl/", "content.xml", "Index/Document.iwa")  # inside the zip archive that a workbook is
_OLD_WORKBOOK = b"\xd0\xcf\x11\xe0"
_ARCHIVES = (".tar", ".tgz", ".7z", ".rar")


def _unzstd(data: bytes) -> bytes:
    import pyarrow  # slow to import

    return bytes(pyarrow.input_stream(pyarrow.py_buffer(data), compression="zstd").read())


CODECS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
    ".zst": _unzstd,
    ".zstd": _unzstd,
}


def suffix_of(name: str) -> str:
    return PurePath(name).suffix.lower()


def unpacked_name(name: str) -> str:
    return PurePath(name).stem if suffix_of(name) in (*CODECS, ".zip") else name


def why_unsupported(name: str) -> str | None:
    suffix = suffix_of(unpacked_name(name))
    return WORKBOOK if suffix in _WORKBOOKS else "is an archive: unpack it first" if suffix in _ARCHIVES else None


def read_bytes(path: File) -> bytes:
    if cause := why_unsupported(path.name):
        raise ValueError(f"{path} {cause}")
    try:
        data = path.read_bytes()
    except (zipfile.BadZipFile, zlib.error, RuntimeError) as error:  # the last is for a password
        raise ValueError(f"{path} cannot be unpacked: {error}") from None
    if codec := CODECS.get(suffix := suffix_of(path.name)):
        try:
            data = codec(data)
        except (OSError, EOFError, ValueError, lzma.LZMAError, zlib.error) as error:
            raise ValueError(f"{path} is not a whole {suffix} file: {error}") from None
    if data.startswith(_OLD_WORKBOOK):
        raise ValueError(f"{path} {WORKBOOK}")
    return data


def open_zip(path: File, data: bytes) -> zipfile.Path:
    try:
        archive = zipfile.ZipFile(io.BytesIO(data))
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a whole .zip file: {error}") from None
    if any(name.startswith(_WORKBOOK_PARTS) for name in archive.namelist()):
        raise ValueError(f"{path} {WORKBOOK}")
    archive.filename = str(path)  # which starts the names of its files in messages
    return zipfile.Path(archive)
