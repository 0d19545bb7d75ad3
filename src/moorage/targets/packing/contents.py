"""What goes into a package, before it is written."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from moorage.artifact.package import Manifest

# By path in the package: a file to copy, or the content itself.
Files = dict[str, Path | bytes]


@dataclass(frozen=True, slots=True)
class PackageContents:
    """`manifest.files` is empty until the package is written."""

    files: Files
    manifest: Manifest


def is_archive(output: Path) -> bool:
    return output.name.endswith((".tar.gz", ".tgz"))


def _walk(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Every file but the hidden ones, through links, except those that form a cycle."""
    above = (*above, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in ("__pycache__", "__MACOSX"):
            continue
        if path.is_dir() and path.resolve() not in above:
            yield from _walk(path, above)
        elif path.is_file():
            yield path


def files_in(folder: Path) -> dict[str, Path]:
    return {path.relative_to(folder).as_posix(): path for path in _walk(folder)}


def under(folder: str, files: Mapping[str, Path | bytes]) -> Files:
    return {f"{folder}/{name}": source for name, source in files.items()}


def own_code() -> Files:
    """Moorage's own files, for a folder on `sys.path`, since it is on no package index."""
    number = version("moorage")
    metadata = f"Metadata-Version: 2.1\nName: moorage\nVersion: {number}\n"
    code = under("moorage", files_in(Path(__file__).parents[2]))
    return code | {f"moorage-{number}.dist-info/METADATA": metadata.encode()}
