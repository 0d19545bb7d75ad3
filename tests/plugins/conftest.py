import os
from pathlib import Path

import pytest


@pytest.fixture
def install_plugin(tmp_path):
    """Register an entry point as pip would, and return the variables for a process to find it.

    For example: `env = install_plugin("moorage.engines", "echo = toy_engine:SPEC")`.
    """

    def install(group, entry_point):
        name = entry_point.partition(" ")[0].replace(".", "_")
        metadata = tmp_path / "site-packages" / f"moorage_{name}-1.0.dist-info"
        metadata.mkdir(parents=True)
        (metadata / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: moorage-{name}\nVersion: 1.0\n"
        )
        (metadata / "entry_points.txt").write_text(f"[{group}]\n{entry_point}\n")
        return {"PYTHONPATH": os.pathsep.join([str(metadata.parent), str(Path(__file__).parent)])}

    return install
