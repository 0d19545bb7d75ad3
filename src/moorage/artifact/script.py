"""Find the inference script that goes with a model."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_PROGRAM = "inference.py"


@dataclass(frozen=True, slots=True)
class Script:
    # What `model_fn` is given.
    model_dir: Path
    code_dir: Path
    module: str
    path: Path

    @property
    def requirements(self) -> Path:
        return self.code_dir / "requirements.txt"


def module_name(program: str) -> str:
    return program.removesuffix(".py").replace("/", ".")


def module_path(program: str) -> str:
    """Its path below `code/`, without the suffix."""
    return module_name(program).replace(".", "/")


def find_script(top: Path, program: str) -> Script | None:
    """Look in `code/`, at the top of the model or in the one folder that wraps it."""
    module, stem = module_name(program), module_path(program)
    wrapped = [] if (top / "config.json").is_file() else sorted(top.glob("*/code"))
    for code in (top / "code", *(wrapped if len(wrapped) == 1 else ())):
        for path in (code / f"{stem}.py", code / stem / "__init__.py"):
            # code/code/ is a mistake, not a wrapping folder.
            if path.is_file() and code.parent != top / "code":
                return Script(code.parent, code, module, path)
    return None
