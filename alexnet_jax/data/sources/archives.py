"""The files in a zip or a tar, read where they lie. Nothing is unpacked."""

import io
import lzma
import posixpath
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import IO, Any

from alexnet_jax.data.images import is_picture
from alexnet_jax.data.sources.listing import File, Unclear
from alexnet_jax.data.sources.tables import TABLE
from alexnet_jax.data.tree import is_junk

ARCHIVE = re.compile(r"\.(zip|tgz|tar(\.gz|\.bz2|\.xz)?)$", re.IGNORECASE)
CLASS_TAR = re.compile(r"(^|/)n\d{8}\.tar$")  # ImageNet's training archive holds one for each class
MEMBER_LIMIT = 2**28  # bytes: a larger member counts as unreadable, and is not read to find out
ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
DAMAGE = (
    *(tarfile.TarError, zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, ValueError),
    OSError,  # from gzip and bzip2. That of a failing disk is a UserError by now
    *(OverflowError, RecursionError, NotImplementedError),  # what a false header leads to
)


def archive_files(archive: File, prefix: str = "") -> list[File]:
    """An archive's files in the order in which they lie, which is the only quick one if it is compressed."""
    with _explained(archive.name):
        source = archive.open()
        members = _zip_files if source.read(4) in (b"PK\3\4", b"PK\5\6") else _tar_files
        source.seek(0)
        return list(members(source, archive.name, prefix))


@contextmanager
def _explained(archive: str) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        reason = getattr(error, "strerror", None) or str(error).partition("\n")[0].rstrip(":") or "it is damaged"
        raise Unclear(
            f"Cannot read {archive} as a zip or a tar ({reason}). If it is cut short, fetch it again."
        ) from error


def _inside(name: str, archive: str) -> str | None:
    """A member's tidy name, or None for junk."""
    name = posixpath.normpath(name.replace("\\", "/"))
    if re.match(r"/|\.\.(/|$)|[A-Za-z]:/", name):
        raise Unclear(f"{archive} holds {name}, a path that leaves its folder. Make it with relative paths.")
    return None if any(map(is_junk, name.split("/"))) else name


def _zip_files(source: IO[bytes], archive: str, prefix: str) -> Iterator[File]:
    try:
        zipped = zipfile.ZipFile(source, metadata_encoding="utf-8")  # macOS writes it without saying so
    except UnicodeDecodeError:
        zipped = zipfile.ZipFile(source)
        _check_legible([name for name in zipped.namelist() if _inside(name, archive)], zipped, archive)

    def read(member: zipfile.ZipInfo) -> bytes:
        with suppress(*DAMAGE), zipped.open(member) as file:  # members are damaged one at a time
            return file.read(member.file_size) if member.file_size <= MEMBER_LIMIT else b""
        return b""

    members = {_inside(m.filename, archive): m for m in zipped.infolist() if m.filename[-1:] not in "/\\"}
    for name, member in members.items():
        if member.flag_bits & 1 or member.compress_type not in ZIP_METHODS:
            raise Unclear(f"{archive} has a password or an unusual compression. Unpack it, and give the folder.")
        if name:
            picture = is_picture(name, partial(zipped.open, member))
            yield File(prefix + name, partial(read, member), member.file_size, picture)


def _check_legible(names: list[str], zipped: zipfile.ZipFile, archive: str) -> None:
    """Names that are not UTF-8 are read as code page 437, as the format says. Refuse nonsense where it matters."""
    names = [name for name in names if not zipped.getinfo(name).flag_bits & 0x800]  # which marks a name as UTF-8
    wrapper = posixpath.commonprefix(zipped.namelist()).rpartition("/")[0]
    has_table = any(map(TABLE.search, zipped.namelist()))
    for name in names:
        for word in re.findall(r"[^\0-@[-`]+", (name if has_table else posixpath.dirname(name)).removeprefix(wrapper)):
            accented = sum(not letter.isascii() for letter in word)
            in_utf8 = name != zipped.getinfo(name).orig_filename  # from an extra field
            if accented and not in_utf8 and not (word.isalpha() and 2 * accented < len(word)):
                raise Unclear(
                    f"The names in {archive} are not UTF-8 but in some local encoding, so one reads {word}. Unpack it "
                    "with `python -m zipfile --metadata-encoding gbk -e ZIP FOLDER`, and give the folder. "
                    "gbk is for Chinese; Japanese is cp932, Korean cp949 and Russian cp866."
                )


class _Member(tarfile.TarInfo):
    def _proc_member(self, tar: tarfile.TarFile) -> Any:  # tarfile's hook for subclasses
        # With a negative size tarfile would go round in circles, and it reads extended headers whole.
        if self.size < 0 or (self.size > MEMBER_LIMIT and not self.isfile()):
            raise ValueError("a header is damaged")
        return super()._proc_member(tar)  # type: ignore[misc]


def _tar_files(source: IO[bytes], archive: str, prefix: str) -> Iterator[File]:
    tar = tarfile.open(fileobj=source, tarinfo=_Member)  # noqa: SIM115 (the files' readers keep it open)

    def read(offset: int, size: int) -> bytes:
        with _explained(archive):
            tar.fileobj.seek(offset)
            return tar.fileobj.read(size) if size <= MEMBER_LIMIT else b""

    for name, (offset, size, picture) in sorted(_places(tar, archive).items(), key=lambda item: item[1]):
        yield File(prefix + name, partial(read, offset, size), size, picture)


def _places(tar: tarfile.TarFile, archive: str, nested: bool = False) -> dict[str, tuple[int, int, bool]]:
    """Each file's offset and size, and whether it is a picture. Links are followed within the archive."""
    places, links = {}, {}
    while member := tar.next():
        tar.members.clear()  # type: ignore[attr-defined]  # or tarfile keeps half a kilobyte for each
        if member.size < 0:  # from an extended header
            raise ValueError("a header is damaged")
        if not (name := _inside(member.name, archive)):
            continue
        if member.isfile() and CLASS_TAR.search(name) and not nested:
            inner = _places(tarfile.TarFile(fileobj=tar.extractfile(member), tarinfo=_Member), archive, nested=True)
            for inner_name, (offset, size, picture) in inner.items():
                places[f"{name.removesuffix('.tar')}/{inner_name}"] = (member.offset_data + offset, size, picture)
        elif member.isfile():
            places[name] = member.offset_data, member.size, is_picture(name, partial(tar.extractfile, member))
        elif member.issym() or member.islnk():
            folder = posixpath.dirname(name) if member.issym() else ""
            links[name] = posixpath.normpath(posixpath.join(folder, member.linkname))
    # tarfile takes a header that is cut off or damaged for the end, where a whole tar has a block of zeros.
    tar.fileobj.seek(tar.offset)
    if tar.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
        raise EOFError("it ends early")
    while tar.fileobj.read(2**20):  # gzip checks its checksum at the very end
        pass

    linked = {}
    for name, target in links.items():
        if target in places or is_picture(name, io.BytesIO):
            linked[name] = places.get(target, (0, 0, True))  # one that leads out of the archive is unreadable
        elif not name.startswith(f"{target}/"):
            linked |= {name + n[len(target) :]: p for n, p in places.items() if n.startswith(f"{target}/")}
    return places | linked
