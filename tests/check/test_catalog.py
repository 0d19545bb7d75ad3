"""The facts that the rules read agree with each other, and with the server."""

import pytest

from moorage.catalog.containers import TOOLKIT_IMAGES, find_container, image_tag
from moorage.catalog.features import RESTORED_NAMES
from moorage.catalog.instances import INSTANCES
from moorage.catalog.servers import FOREIGN_PARAMETERS, GENERATE_PARAMETERS
from moorage.handlers import transformers_v4
from moorage.planning.fit import Footprint, LoadConfig, cheapest_that_fits, memory_needed
from moorage.tasks.parameters import TextParameters


@pytest.mark.parametrize("billions", [0.1, 3, 13, 70])
def test_nothing_cheaper_fits(billions):
    model, load = Footprint(int(billions * 1e9), "bfloat16"), LoadConfig()
    chosen = cheapest_that_fits(model, load, "sagemaker")
    fitting = [i for i in INSTANCES.values() if i.price and memory_needed(model, load, i).fits]
    assert chosen.price == min(instance.price for instance in fitting)


@pytest.mark.parametrize("processor", ["cpu", "gpu"])
def test_each_tag_leads_back_to_its_image(processor):
    for image in TOOLKIT_IMAGES:
        assert find_container(f"host/repository:{image_tag(image, processor)}") == image


def test_the_restored_names_are_those_that_scripts_get():
    assert set(RESTORED_NAMES) == {*transformers_v4._RENAMED, *transformers_v4._PIPELINE_TASKS}


def test_the_catalog_has_the_parameters_that_the_server_takes():
    assert set(TextParameters.model_fields) == GENERATE_PARAMETERS | FOREIGN_PARAMETERS
