"""SageMaker's instance types and Databricks' workload types.

Sizes are from botocore's service model, moto's EC2 table and Databricks' "Custom models overview"
for AWS. Prices are estimates in USD an hour for US East, mostly from the pricing.yml of
aws-samples/foundation-model-benchmarking-tool. Drivers are from SageMaker's developer guide.
Compute capabilities and bandwidths are general knowledge.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from moorage.catalog.platforms import DATABRICKS, SAGEMAKER

_MIB, _GIB = 2**20, 2**30


@dataclass(frozen=True, slots=True)
class Accelerator:
    name: str
    memory: int
    capability: float

    @property
    def has_bfloat16(self) -> bool:
        return self.capability >= 8


@dataclass(frozen=True, slots=True)
class Instance:
    name: str
    # A key of `PLATFORMS`.
    platform: str
    # None where the platform does not publish it.
    vcpus: int | None
    ram: int
    gpu: Accelerator | None = None
    gpus: int = 0
    price: float | None = None

    def __str__(self) -> str:
        return self.name

    @property
    def family(self) -> str:
        return self.name.removeprefix("ml.").partition(".")[0]

    @property
    def is_arm(self) -> bool:
        return self.name.startswith("ml.") and self.family[2:3] == "g"

    @property
    def cpu_has_bfloat16(self) -> bool:
        return self.family in ("c7i", "c7g")

    @property
    def has_local_disk(self) -> bool:
        if not self.name.startswith("ml."):
            return False
        return self.family.startswith(("g", "p4", "p5")) or "d" in self.family[2:]

    @property
    def offer(self) -> str:
        return f"{self.name} (about ${self.price:.2f} an hour)" if self.price else self.name


_T4 = Accelerator("T4", 16_384 * _MIB, 7.5)
_A10G = Accelerator("A10G", 22_888 * _MIB, 8.6)
_L40S = Accelerator("L40S", 45_776 * _MIB, 8.9)
_H100 = Accelerator("H100", 81_920 * _MIB, 9.0)
_H200 = Accelerator("H200", 144_384 * _MIB, 9.0)

# A size is the N of Nxlarge, which has 4N vCPUs. Each maps to its count of GPUs.
_G4_SIZES = {1: 1, 2: 1, 4: 1, 8: 1, 12: 4, 16: 1}
_G5_SIZES = _G4_SIZES | {24: 4, 48: 8}
# The GPU, the GiB of RAM for each vCPU, and the sizes.
_GPU_FAMILIES: dict[str, tuple[Accelerator, float, dict[int, int]]] = {
    "p2": (Accelerator("K80", 12_288 * _MIB, 3.7), 15.25, {1: 1, 8: 8, 16: 16}),
    "p3": (Accelerator("V100", 16_384 * _MIB, 7.0), 7.625, {2: 1, 8: 4, 16: 8}),
    "g4dn": (_T4, 4, _G4_SIZES),
    "g5": (_A10G, 4, _G5_SIZES),
    "g6": (Accelerator("L4", 22_888 * _MIB, 8.9), 4, _G5_SIZES),
    "g6e": (_L40S, 8, _G5_SIZES),
    "g7e": (
        Accelerator("RTX PRO 6000", 98_304 * _MIB, 12.0),
        8,
        {2: 1, 4: 1, 8: 1, 12: 2, 24: 4, 48: 8},
    ),
    "p4d": (Accelerator("A100", 40_960 * _MIB, 8.0), 12, {24: 8}),
    "p4de": (Accelerator("A100", 81_920 * _MIB, 8.0), 12, {24: 8}),
    "p5": (_H100, 16, {4: 1, 48: 8}),
    "p5e": (_H200, 16, {48: 8}),
    "p5en": (_H200, 16, {48: 8}),
}
# The GiB of RAM of the instances that do not follow their family's ratio.
_RAM = {"p2.16xlarge": 732, "g7e.12xlarge": 512, "g7e.24xlarge": 1024} | dict.fromkeys(
    ("g7e.48xlarge", "p5.48xlarge", "p5e.48xlarge", "p5en.48xlarge"), 2048
)
# A size of 0.5 is `large`.
_CPU_FAMILIES = {
    "m5": (4, (0.5, 1, 2, 4, 12, 24)),
    "r5": (8, (0.5, 1, 2, 4, 12, 24)),
    "c5": (2, (0.5, 1, 2, 4, 9, 18)),
    "c6i": (2, (0.5, 1, 2, 4, 8, 12, 16, 24, 32)),
    "c7i": (2, (0.5, 1, 2, 4, 8, 12, 16, 24, 48)),
    "c7g": (2, (0.5, 1, 2, 4, 8, 12, 16)),
}
_PRICES: dict[str, dict[float, float]] = {
    "g4dn": {1: 0.7364, 2: 0.94, 4: 1.505, 8: 2.72, 12: 4.89, 16: 5.44},
    "g5": {1: 1.4084, 2: 1.515, 4: 2.03, 8: 3.06, 12: 7.09, 16: 5.12, 24: 10.18, 48: 20.36},
    "g6": {1: 1.127, 2: 1.222, 12: 5.752, 16: 4.246, 24: 8.344, 48: 16.688},
    "g6e": {1: 2.61, 2: 2.80, 12: 13.12, 48: 37.66},
    "p3": {2: 3.825, 8: 14.688, 16: 28.152},
    "p4d": {24: 37.688},
    "p5": {48: 113.068},
    "m5": {0.5: 0.115, 1: 0.23, 2: 0.461},
    "c5": {1: 0.204, 2: 0.408, 4: 0.816},
    "c7i": {1: 0.214},
    "r5": {2: 0.605},
}
# Smallest first. The RAM beside a GPU is not published, so it is taken to be as much as the GPUs'.
_CPU_WORKLOADS = {"CPU": 4, "CPU_MEDIUM": 8, "CPU_LARGE": 16}
_GPU_WORKLOADS = {
    "GPU_SMALL": (_T4, 1),
    "GPU_MEDIUM": (_A10G, 1),
    "GPU_LARGE": (Accelerator("L40", _L40S.memory, 8.9), 1),
    "MULTIGPU_MEDIUM": (_A10G, 4),
    "GPU_XLARGE": (_H100, 1),
    "GPU_MEDIUM_8": (_A10G, 8),
}
# Not documented: this many were seen in one replica's log.
DATABRICKS_WORKERS = 4

# The CUDA of each InferenceAmiVersion's driver, and of the driver that a family has without one.
AMI_CUDA = {
    "al2-ami-sagemaker-inference-gpu-2": 12.2,
    "al2-ami-sagemaker-inference-gpu-2-1": 12.2,
    "al2-ami-sagemaker-inference-gpu-3-1": 12.4,
    "al2023-ami-sagemaker-inference-gpu-4-1": 13.0,
}
DEFAULT_CUDA = dict.fromkeys(("g4dn", "g5", "p4d", "p4de"), 11.4) | {"g6": 12.2, "p5": 12.2}


def _sagemaker(
    family: str, size: float, gib_each: float, gpu: Accelerator | None = None, gpus: int = 0
) -> Instance:
    name = f"{family}.{({0.5: 'large', 1: 'xlarge'}).get(size, f'{size}xlarge')}"
    vcpus = int(4 * size)
    ram = int(_RAM.get(name, gib_each * vcpus) * _GIB)
    price = _PRICES.get(family, {}).get(size)
    return Instance(f"ml.{name}", SAGEMAKER.name, vcpus, ram, gpu, gpus, price)


def _instances() -> Iterator[Instance]:
    for family, (gpu, gib_each, counts) in _GPU_FAMILIES.items():
        yield from (_sagemaker(family, size, gib_each, gpu, n) for size, n in counts.items())
    for family, (gib_each, sizes) in _CPU_FAMILIES.items():
        yield from (_sagemaker(family, size, gib_each) for size in sizes)
    for name, gib in _CPU_WORKLOADS.items():
        yield Instance(name, DATABRICKS.name, None, gib * _GIB)
    for name, (gpu, count) in _GPU_WORKLOADS.items():
        yield Instance(name, DATABRICKS.name, None, count * gpu.memory, gpu, count)


INSTANCES = {instance.name: instance for instance in _instances()}


def find_instance(name: str) -> Instance | None:
    return INSTANCES.get(name) or INSTANCES.get(name.upper())


def serverless(megabytes: int) -> Instance:
    name = f"a serverless endpoint of {megabytes} MB"
    return Instance(name, SAGEMAKER.name, None, megabytes * _MIB)


def ami_for(cuda: float) -> str:
    """The InferenceAmiVersion that AWS tests its own images of that CUDA on."""
    wanted = 13.0 if cuda >= 13 else 12.4
    return next(name for name, version in AMI_CUDA.items() if version == wanted)
