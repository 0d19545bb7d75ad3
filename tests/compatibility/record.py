"""Pin a release: write what its users can rely on to `releases/NAME`.

    PYTHONPATH=CHECKOUT/src:tests python -m compatibility.record NAME

CHECKOUT holds the release, with its docs. Release 0.1.0 is commit 62580ce. The tests check every
folder in `releases`, and a folder is never changed once it is written.
"""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from compatibility import models, stored, surface

import moorage


def record_surface(folder, scratch):
    pages = (Path(moorage.__file__).parents[2] / "docs").rglob("*.md")
    docs = "".join(page.read_text("utf-8") for page in pages)
    variable_names = re.findall(r"[A-Z_]{5,}", docs)
    codes = sorted(set(re.findall(r"`([a-z0-9-]+)`", docs)))
    for name, description in surface.describe(scratch, variable_names, codes).items():
        lines = (f"  {json.dumps(key)}: {json.dumps(facts)}" for key, facts in description.items())
        (folder / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def record_packages(folder, scratch):
    for target in stored.PACKAGES:
        stored.store_package(stored.pack(scratch, target), folder / target)


def record_journals(folder, scratch):
    def interrupt(progress):
        if progress.done == stored.FINISHED_ROWS:
            raise KeyboardInterrupt

    for kind in stored.JOURNALS:
        with suppress(KeyboardInterrupt):
            stored.run_batch(scratch, kind, on_progress=interrupt)
        stored.store_journal(scratch / f"{kind}.csv.journal", folder / f"journal-{kind}.sql")


if __name__ == "__main__":
    (release := stored.RELEASES / sys.argv[1]).mkdir(parents=True)
    with TemporaryDirectory() as temporary:
        generated = models.write(Path(temporary), models.files())
        for record in (record_surface, record_packages, record_journals):
            record(release, generated)
