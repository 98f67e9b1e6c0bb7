import math

import pytest

import runs
from flowlm.errors import FlowlmError
from flowlm.training import micro_batch
from flowlm.training.micro_batch import largest_fitting
from flowlm.training.ranks import Ranks
from flowlm_launch.plan.dry_run import PeakBytes


@pytest.mark.parametrize("share", [1, 2, 7, 64, 171, 512])
@pytest.mark.parametrize("room", [10, 21, 24, 40, 130, 5000])
@pytest.mark.parametrize("fails_from", [math.inf, 3, 30])
def test_the_search_finds_the_fewest_micro_batches_in_few_tries(share, room, fails_from):
    def peak(rows):
        return 18 + 1.7 * rows if rows < fails_from else math.inf

    tried = []
    found = largest_fitting(lambda rows: tried.append(rows) or peak(rows), 18, room, share)
    best = max((rows for rows in range(1, share + 1) if peak(rows) <= room), default=0)
    assert (found == best == 0) or (
        peak(found) <= room and math.ceil(share / found) == math.ceil(share / best)
    )
    assert len(tried) <= (3 if fails_from == math.inf else 9)


@pytest.fixture
def device_memory(monkeypatch):
    """Stands in for a GPU's allocator, with the bytes that the real step's tensors hold."""

    def peak_bytes(work, device):
        with PeakBytes() as memory:
            work()
        return memory.peak

    monkeypatch.setattr(micro_batch, "gpu_peak_bytes", peak_bytes)
    return lambda megabytes: monkeypatch.setattr(micro_batch, "_gpu_room", lambda _: megabytes * 1e6)


def test_a_resume_keeps_the_micro_batch_unless_the_layout_changes(
    tmp_path, cache, unbroken, device_memory, capsys
):
    def train(megabytes, *overrides):
        device_memory(megabytes)
        runs.train(tmp_path, cache, "train.micro_batch=auto", *overrides)
        return int(capsys.readouterr().err.split("Micro-batch: ")[1].split()[0])

    assert train(9, "train.steps=3") == 5
    assert train(1000) == 5
    runs.assert_identical(tmp_path, unbroken)  # so the search left no trace
    assert train(1000, "train.steps=13", "train.zero_stage=2") == 10


def test_the_rank_with_the_least_room_decides(tmp_path, cache, device_memory, monkeypatch, capsys):
    each = Ranks.each
    monkeypatch.setattr(Ranks, "each", lambda self, f: each(self, f) + [2] * (f.__name__ == "search"))
    device_memory(1000)
    runs.train(tmp_path, cache, "train.micro_batch=auto", "train.steps=1")
    assert "Micro-batch: 2 rows" in capsys.readouterr().err


def test_no_room_for_one_row_is_explained(tmp_path, cache, device_memory):
    device_memory(1)
    with pytest.raises(FlowlmError, match=r"not even one row fits.*activation_checkpointing"):
        runs.train(tmp_path, cache, "train.micro_batch=auto")


@pytest.mark.parametrize("value", ["0", "large", "2.5", "true"])
def test_a_bad_micro_batch_is_refused(tmp_path, value):
    with pytest.raises(FlowlmError, match=r"^train.micro_batch: should be auto or a number"):
        runs.experiment(tmp_path, tmp_path, f"train.micro_batch={value}")
