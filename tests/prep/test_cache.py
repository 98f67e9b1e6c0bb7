import errno
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import webdataset

import runs
from flowlm.data.shards import ShardReader
from flowlm.errors import FlowlmError
from flowlm_launch import stages
from flowlm_prep import cache as cache_stage
from flowlm_prep.cache import bad_shards, cache

CPU = torch.device("cpu")


@pytest.fixture
def experiment(tmp_path):
    return runs.experiment(tmp_path / "run", tmp_path / "cache")


def read_all(job):
    row_ids = np.arange(len(job.tokens))
    return ShardReader(job.shards).fetch(row_ids, job.tokens.read(row_ids), CPU)()


def test_cached_features_equal_live_ones_within_the_bounds(experiment):
    jobs = experiment.cache_jobs()
    assert cache(jobs) == 6
    for job in jobs:
        rows = job.tokens.read(np.arange(len(job.tokens)))
        sizes = job.feature.block_sizes(rows).flatten().tolist()
        bounds = list(job.feature.BLOCKS.values()) * len(rows)
        for stored, live, bound in zip(
            read_all(job).split(sizes), job.feature(rows).split(sizes), bounds, strict=True
        ):
            assert (stored - live).norm() <= bound * live.norm()


def test_live_training_equals_training_on_an_exact_cache(tmp_path, cache):
    cached = runs.train(tmp_path / "cached", cache, "cache.codec=fp32")
    live = runs.train(tmp_path / "live", tmp_path / "empty", "encoder.live=true", "teacher.live=true")
    assert not list((tmp_path / "empty").rglob("*.tar"))
    assert [row["loss"] for row in runs.metrics(live)] == pytest.approx(
        [row["loss"] for row in runs.metrics(cached)], rel=1e-4
    )


def test_stock_webdataset_reads_the_shards(tmp_path):
    job = runs.experiment(tmp_path, tmp_path, "cache.codec=fp32").cache_jobs()[0]
    cache([job])
    urls = [str(job.shards.tar_path(shard)) for shard in range(len(job.shards))]
    samples = {
        int(s["__key__"]): safetensors.torch.load(s["safetensors"])
        for s in webdataset.WebDataset(urls, shardshuffle=False)
    }
    assert sorted(samples) == list(range(96))
    joined = torch.cat(
        [samples[row][f"{block}.values"] for row in range(96) for block in ("content", "tail")]
    )
    assert torch.equal(joined, read_all(job))


@pytest.mark.parametrize("tasks", [2, 5, 9])
def test_array_tasks_do_each_shard_once(experiment, tasks):
    written = [cache(experiment.cache_jobs(), task, tasks) for task in reversed(range(tasks))]
    assert sum(written) == 6
    assert max(written) - min(written) <= 1
    assert cache(experiment.cache_jobs()) == 0


def test_racing_tasks_write_each_shard_once(experiment):
    rivals = [experiment.cache_jobs() for _ in range(3)]
    for job in (job for jobs in rivals for job in jobs):
        job.feature(job.tokens.read(np.arange(1)))  # transformers cannot load in several threads at once
    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(cache, rivals)) == 6
    assert not bad_shards(rivals[0])


def flip(path, place):
    status, data = path.stat(), bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "damage",
    [
        lambda tar: flip(tar, 2000),
        lambda tar: tar.write_bytes(tar.read_bytes()[:5000]),
        lambda tar: tar.unlink(),
        lambda tar: flip(tar.with_suffix(".index.npy"), 130),
        lambda tar: tar.with_suffix(".index.npy").write_bytes(b""),
    ],
    ids=["flipped", "cut", "deleted", "index flipped", "index empty"],
)
def test_a_bad_shard_is_refused_named_and_alone_rebuilt(experiment, damage, capsys):
    jobs = experiment.cache_jobs()
    cache(jobs)
    before, tar = read_all(jobs[0]), jobs[0].shards.tar_path(1)
    damage(tar)
    with pytest.raises(FlowlmError, match="flowlm cache"):
        read_all(jobs[0])
    with pytest.raises(FlowlmError, match="1 bad shard;"):
        stages.verify(experiment, None)
    assert str(tar) in capsys.readouterr().out
    assert cache(jobs) == 1
    assert torch.equal(read_all(jobs[0]), before)


def test_a_full_disk_leaves_nothing_that_a_reader_accepts(experiment, monkeypatch):
    jobs, write, calls = experiment.cache_jobs(), webdataset.TarWriter.write, iter(range(10**6))

    def fill_up(self, sample):
        if next(calls) >= 40:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(self, sample)

    with monkeypatch.context() as patch:
        patch.setattr(webdataset.TarWriter, "write", fill_up)
        with pytest.raises(FlowlmError, match="No space left"):
            cache(jobs)
    assert jobs[0].shards.missing() == [1, 2]
    assert not list(jobs[0].shards.folder.glob(".*.partial"))
    assert cache(jobs) == 5


def test_caching_does_not_start_without_room(experiment, monkeypatch):
    monkeypatch.setattr(cache_stage, "free_bytes", lambda _: 100_000)
    with pytest.raises(FlowlmError, match="the cache needs"):
        cache(experiment.cache_jobs())
    assert not list(experiment.cache_dir.rglob("*.tar"))


def test_the_fingerprint_covers_what_features_depend_on_and_no_more(tmp_path):
    def folders(*overrides):
        return [job.shards.folder for job in runs.experiment(tmp_path, tmp_path, *overrides).cache_jobs()]

    encoder, teacher = folders()
    assert folders("repa.enabled=false", "reg.enabled=false", "seed=1", "model.width=64") == [encoder]
    assert folders("reg.teacher_layer=4")[0] == encoder
    assert folders("reg.teacher_layer=4")[1] != teacher
    for change in [
        "encoder.layer=1",
        "data.canvas=120",
        "data.train.limit=90",
        "cache.codec=bf16",
        "cache.precision=bf16",
    ]:
        assert folders(change)[0] != encoder, change
    flip(tmp_path / "models" / "qwen3-encoder" / "model.safetensors", -9)
    assert folders()[0] != encoder
