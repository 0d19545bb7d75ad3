"""Checking and loading read a model through the same code, and pack reads it once."""

import os
import shutil
from collections import Counter

import pytest

import moorage
from moorage.artifact import archive, snapshot
from moorage.artifact.cache import cache_root
from moorage.artifact.reader import ModelReader
from support.checking import faults
from support.headers import sparse_llama
from support.rules import TINY
from support.running import plan_for, refusal

INDEX, SHARD = "model.safetensors.index.json", "model-00001-of-00002.safetensors"
LFS = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MOORAGE_CACHE", str(tmp_path / "cache"))
    return sparse_llama(tmp_path / "llama", shards=2, **TINY)


def archived(folder):
    return shutil.make_archive(folder, "gztar", folder)


@pytest.fixture
def reads(monkeypatch):
    """Counts the headers that are parsed and the passes through an archive."""
    counts = Counter()
    read_tensors, read_members = snapshot.read_tensors, archive._MemberReader.read

    def counted_tensors(file, size, where):
        counts[where.rpartition("/")[2]] += 1
        return read_tensors(file, size, where)

    def counted_members(self, tar):
        counts["archive"] += 1
        return read_members(self, tar)

    monkeypatch.setattr(snapshot, "read_tensors", counted_tensors)
    monkeypatch.setattr(archive._MemberReader, "read", counted_members)
    return counts


@pytest.mark.parametrize("form", [str, archived])
@pytest.mark.parametrize(
    ("name", "content", "code"),
    [
        (SHARD, None, "missing-shard"),
        (SHARD, "cut off early", "truncated-weights"),
        (SHARD, LFS, "lfs-pointer"),
        (INDEX, "{", "invalid-config"),
        (INDEX, "{}", "invalid-config"),
        (INDEX, '{"weight_map": {}}', "invalid-config"),
        (INDEX, '{"weight_map": {"w": "../elsewhere.safetensors"}}', "invalid-config"),
    ],
)
def test_checking_and_loading_name_the_same_fault(folder, form, name, content, code):
    (folder / name).write_text(content) if content else (folder / name).unlink()
    model = form(folder)
    refused = refusal(plan_for, model)
    assert (refused.code, refused.message) == (code, faults(model)[code].message)


def test_an_archive_that_is_an_lfs_pointer_is_named_by_both(tmp_path):
    (path := tmp_path / "model.tar.gz").write_text(LFS)
    assert [refusal(plan_for, path).code] == list(faults(path)) == ["lfs-pointer"]


@pytest.mark.parametrize(("form", "passes"), [(str, 0), (archived, 1)])
def test_pack_reads_a_model_once(folder, tmp_path, reads, form, passes):
    model = form(folder)
    for output in ("first", "from the cache"):
        reads.clear()
        moorage.pack(model, target="databricks", output=tmp_path / output)
        assert reads == Counter({SHARD: 1, SHARD.replace("1", "2"): 1, "archive": passes})


def test_a_check_alone_unpacks_nothing(folder):
    assert not faults(archived(folder))
    assert not cache_root().exists()


def test_a_damaged_archive_is_reported_and_not_kept_when_unpacked_early(folder):
    os.truncate(path := archived(folder), 300)
    assert [fault.code for fault in ModelReader(unpack=True).snapshot(path).faults] == [
        "broken-archive"
    ]
    assert not any(each.is_dir() for each in (cache_root() / "archives").iterdir())


def test_a_file_that_changed_since_the_check_is_read_again(folder):
    reader = ModelReader()
    reader.snapshot(str(folder))
    (folder / SHARD).write_text("cut off early")
    assert [fault.code for fault in reader.model(str(folder)).weight_faults()] == [
        "truncated-weights"
    ]
