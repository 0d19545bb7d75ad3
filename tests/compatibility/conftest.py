import pytest
from compatibility import models, stored


@pytest.fixture(params=sorted(stored.RELEASES.iterdir()), ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture
def generated(tmp_path):
    """A folder with the models that the releases packed and ran."""
    return models.write(tmp_path, models.files())
