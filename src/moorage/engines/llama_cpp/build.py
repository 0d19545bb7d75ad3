"""Find a build of llama-server, and see that this machine can run it."""

import ctypes
import platform
import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

from moorage.catalog.problems.files import PATH_NOT_FOUND
from moorage.catalog.problems.gguf import CPU_LACKS_INSTRUCTIONS, MISSING_SYSTEM_LIBRARY
from moorage.catalog.problems.loading import MISSING_EXTRA
from moorage.core.findings import Finding, MoorageError

# Its fields follow llama.cpp's C++, and change with it.
WHEEL = "xllamacpp==2026.10.11549"
_INSTRUCTIONS = ("avx", "avx2", "fma", "f16c", "bmi2")
_OPENMP = "libgomp.so.1"


def server_command(named: str | None, python: str = sys.executable) -> list[str]:
    if named:
        # `Path` drops a leading ./, and a bare name is looked up on the PATH.
        path = Path(named).absolute() if named.startswith(".") else Path(named).expanduser()
        if found := shutil.which(path / "llama-server" if path.is_dir() else path):
            return [str(Path(found).absolute())]
        hint = "Give --llama-server the path of an executable llama-server."
        raise PATH_NOT_FOUND.error(what=f"A program '{named}'", hint=hint)
    if find_spec("xllamacpp") is None:
        raise MISSING_EXTRA.error(feature="A GGUF model", package=WHEEL)
    if sys.platform == "linux":
        if platform.machine() == "x86_64":
            require_instructions(Path("/proc/cpuinfo").read_text())
        try:
            ctypes.CDLL(_OPENMP)
        except OSError:
            raise MoorageError(missing_library(_OPENMP)) from None
    return [python, "-P", "-m", "moorage.engines.llama_cpp.embedded"]


def require_instructions(cpuinfo: str) -> None:
    listed = re.search(r"^flags\s*:(.*)$", cpuinfo, re.MULTILINE)
    if listed and (lacking := [name for name in _INSTRUCTIONS if name not in listed[1].split()]):
        raise CPU_LACKS_INSTRUCTIONS.error(names=", ".join(lacking).upper())


def missing_library(name: str) -> Finding:
    hint = "Install it, or name another build with --llama-server."
    if name.startswith("libgomp"):
        hint = "apt-get install libgomp1, or dnf install libgomp."
    return MISSING_SYSTEM_LIBRARY.finding(name=name, hint=hint)
