import pytest

from support.deployed import slim
from support.scripts import with_script


@pytest.fixture(scope="session")
def package(tiny_llama, tmp_path_factory):
    return slim(tiny_llama, tmp_path_factory.mktemp("deployed") / "package")


@pytest.fixture(scope="session")
def scripted_package(tiny_llama, tmp_path_factory):
    """The same weights as `package`, with a script."""
    folder = tmp_path_factory.mktemp("scripted")
    source = with_script(folder / "source", "def output_fn(a, b):\n    return a", tiny_llama)
    return slim(source, folder / "package")
