"""`check` on a 70B model's headers and on an archive, and `explain` on a large log.

Usage: PYTHONPATH=tests python benchmarks/checking.py
"""

import compileall
import sys
import tempfile
from pathlib import Path

from harness import MOORAGE, measured, verdict, write_weights

import moorage
from support.headers import sparse_llama

SEVENTY_B = {"layers": 80, "hidden": 8192, "intermediate": 28672, "heads": 64, "kv_heads": 8}
HALF_GB = {"layers": 6, "hidden": 1536, "intermediate": 4096, "heads": 12, "kv_heads": 12}
LINE = "2026-01-05T10:00:{:02},123 [INFO ] W-9000-model ACCESS_LOG /10.0.0.2:{} GET /ping 200 1\n"


def main(folder: Path) -> None:
    # As pip does, but not for an editable install.
    compileall.compile_dir(Path(moorage.__file__).parent, quiet=1)
    sparse_llama(folder / "70b", **SEVENTY_B, shards=30)
    seconds, memory = measured(
        *MOORAGE, "check", folder / "70b", "--instance", "ml.p4d.24xlarge", rounds=5
    )
    bare, _ = measured(sys.executable, "-c", "import typer", rounds=5)
    print(
        f"70B folder: {seconds:.2f} s ({seconds / bare:.1f}x an import of Typer), "
        f"{memory / 1e6:.0f} MB; targets 1 s {verdict(seconds < 1)}, "
        f"150 MB {verdict(memory < 150e6)}"
    )

    sparse_llama(folder / "small", **HALF_GB)
    write_weights(folder / "small")
    measured(
        "tar", "-I", "gzip -1", "-cf", archive := folder / "m.tar.gz", "-C", folder / "small", "."
    )
    ours, peer = (
        measured(*MOORAGE, "check", archive, rounds=3),
        measured("gzip", "-t", archive, rounds=3),
    )
    print(f"archive: {ours[0]:.1f} s, {ours[0] / peer[0]:.2f}x gzip -t; {ours[1] / 1e6:.0f} MB")

    with (log := folder / "large.log").open("w") as file:
        while file.tell() < 100e6:
            file.writelines(LINE.format(n % 60, 40_000 + n) for n in range(10_000))
        file.write("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB\n")
    ours, peer = (
        measured(*MOORAGE, "explain", log, rounds=3),
        measured("gzip", "-1c", log, rounds=3),
    )
    print(
        f"100 MB log: {ours[0]:.1f} s ({ours[0] / peer[0]:.1f}x gzip -1), {ours[1] / 1e6:.0f} MB; "
        f"target 10 s {verdict(ours[0] < 10)}"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
