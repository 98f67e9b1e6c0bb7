import pytest
import torch

import runs
from flowlm.data.tokens import TokenRows, Vocabulary
from flowlm_launch.cli import main


def grid(tmp_path, *words):
    small = ["train.steps=2", "eval.main.analysis=null", "eval.main.limit=2"]
    return main(
        ["grid", "smoke", f"output={tmp_path / 'grid'}", f"cache.dir={tmp_path / 'cache'}", *small, *words]
    )


def test_cases_values_and_seeds_run_over_one_cache_and_are_compared(tmp_path):
    token = ["--case", "token", "reg.enabled=false", "model.learnable_tokens=1"]
    assert grid(tmp_path, "--case", "reg", *token, "--vary", "repa.depth", "1", "2", "--seeds", "7") == 0
    names = [f"{case},repa.depth={depth},seed=7" for case in ("reg", "token") for depth in (1, 2)]
    page = (tmp_path / "grid" / "report.html").read_text()
    assert all(name in page for name in names)
    assert len({runs.metrics(tmp_path / "grid" / name)[-1]["loss"] for name in names}) == 4
    assert len(list(tmp_path.glob("cache/encoder-*"))) == 1
    assert runs.saved(tmp_path / "grid" / names[-1])["momentum"][
        "network.conditioning.learnable_tokens"
    ].any()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--vary", "repa.teacher_layer", "2", "9"], "repa.teacher_layer is 9"),
        (["--vary", "repa.deph", "1"], "did you mean 'depth'"),
        (["--vary", "repa.depth=1"], "a key and then its values"),
        (["--seeds", "1", "1"], "both be named"),
    ],
)
def test_a_mistake_anywhere_stops_the_grid_before_it_starts(tmp_path, words, message, capsys):
    assert grid(tmp_path, *words) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "grid").exists()


def test_a_grid_goes_through_slurm(tmp_path, capsys):
    assert grid(tmp_path, "--seeds", "1", "2", "--cluster=h200", "--dry-run") == 0
    assert capsys.readouterr().out.count("train.sbatch <==") == 2


def test_a_shifted_repa_target_is_the_teacher_s_state_one_token_earlier(tmp_path, cache):
    ids, vocabulary = [[5, 6, 7, 8, 9, 256]], Vocabulary(258, 256, [256])
    plain, shifted = (
        runs.experiment(tmp_path, cache, f"repa.shift={n}").features()["teacher"] for n in (0, 1)
    )
    from_position_1, from_position_2 = (TokenRows.pad(ids, [length], 8, vocabulary) for length in (1, 2))
    torch.testing.assert_close(shifted(from_position_2), plain(from_position_1)[:-1])
