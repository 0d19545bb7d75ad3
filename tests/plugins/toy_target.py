"""A target whose platform is a folder, $TOY_PLATFORM, and which starts a server for each request.

Its package registers it in pyproject.toml:

    [project.entry-points."moorage.targets"]
    toy = "toy_target:TARGET"
"""

import os
import shutil
import sys
from pathlib import Path

import httpx

import moorage
from moorage.catalog.problems.deploying import NO_SUCH_ENDPOINT, REQUEST_FAILED
from moorage.core.findings import StatusError
from moorage.targets.base import Target
from moorage.targets.deployment import DeploymentClient, Status, rollback_on_failure
from moorage.targets.packing.contents import PackageContents
from moorage.targets.packing.requirements import as_file, download_wheels, package_requirements
from moorage.targets.rehearsal.environment import OWN_PYTHON, VirtualEnv
from moorage.targets.rehearsal.launch import LaunchSpec


class ToyTarget(Target):
    name = "toy"
    request_timeout = 300

    def package(self, model, scratch, *, bundle_wheels):
        requirements = as_file(package_requirements(model.manifest, with_torch=True))
        files = model.files | {"requirements.txt": requirements}
        if bundle_wheels:
            files |= download_wheels(requirements, scratch, scratch)
        return PackageContents(files, model.manifest)

    def launch(self, config):
        environment = VirtualEnv(Path(sys.prefix), OWN_PYTHON)
        serve = ["serve", str(config.sandbox.model), "--port", str(config.port)]
        return LaunchSpec(
            "the toy platform",
            environment,
            [environment.python, "-m", "moorage", *serve],
            variables={"PYTHONPATH": os.environ.get("PYTHONPATH", "")},
            visible=[Path(path) for path in sys.path if Path(path).is_dir()],
            differences=["It ran in this Python environment, and not in a clean one."],
            is_moorage=not config.manifest.has_script,
        )

    def client(self, region, profile):
        return ToyClient(Path(os.environ["TOY_PLATFORM"]))


class ToyClient(DeploymentClient):
    def __init__(self, root):
        self.root = root

    def deploy(self, spec, artifact, smoke_test):
        # Each version is a numbered folder, and the highest one answers.
        version = self.root / spec.name / f"{len(self._versions(spec.name)) + 1:04}"
        with rollback_on_failure(lambda: shutil.rmtree(version), spec.name, TARGET.name):
            shutil.copytree(artifact.folder, version)
            smoke_test()
        return True

    def invoke(self, name, body, content_type, stream):
        with moorage.serve(self._live(name), port=0, background=True) as server:
            url, headers = f"{server.url}/invocations", {"Content-Type": content_type}
            response = httpx.post(url, content=body, headers=headers, timeout=None)
        if response.is_error:
            status = response.status_code
            raise StatusError(REQUEST_FAILED.finding(status=status, answer=response.text), status)
        yield response.content

    def status(self, name):
        return Status(name, "Ready", ready=True, version=self._live(name).name)

    def logs(self, name, follow):
        return (f"Deployed version {version.name}" for version in self._versions(name))

    def delete(self, name):
        shutil.rmtree(self._live(name).parent)
        return [f"the endpoint {name}"]

    def _versions(self, name):
        return sorted(self.root.glob(f"{name}/*"))

    def _live(self, name):
        if versions := self._versions(name):
            return versions[-1]
        raise NO_SUCH_ENDPOINT.error(name=name, place=self.root)


TARGET = ToyTarget()
