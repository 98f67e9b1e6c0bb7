import json
import subprocess
import sys

import numpy as np
import pytest

from flowlm.errors import FlowlmError
from flowlm.methods import elf
from flowlm_launch.bench import runner
from flowlm_launch.bench.check import measure_check
from flowlm_launch.bench.results import nearest_training_result
from flowlm_launch.bench.sampling import plain_samples
from flowlm_launch.bench.text import result_lines
from flowlm_launch.bench.workload import workload
from flowlm_launch.cli import main

EAGER = "train.compile=false", "train.precision=fp32"


def test_every_part_is_measured_and_shown(options, tmp_path):
    results = runner.measure_here(
        options("tiny", *EAGER), ["check", "plain", "caching", "sampling", "training"]
    )
    assert results["check"]["passed"]
    training = results["training"]
    assert results["plain"]["tflop_per_row"] > 1.5 * training["tflop_per_row"]
    assert training["rows_per_s"] == pytest.approx(training["global_batch"] / training["step_seconds"])
    kinds = ("matrix products", "attention", "elementwise", "head", "optimizer")
    assert all(training["breakdown_seconds"][kind] > 0 for kind in kinds)
    text = "\n".join(result_lines(results))
    assert all(word in text for word in ("passed", "caching", "sampling", "data wait", "communication"))
    assert list(tmp_path.iterdir()) == []


def test_the_command_trains_on_two_ranks_and_leaves_its_figures_for_plan(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(runner, "local_rank_count", int)
    arguments = ["--size=tiny", "--only=training", "--ranks=2", "--json", str(tmp_path / "bench.json")]
    assert main(["bench", *arguments, f"cache.dir={tmp_path}", *EAGER]) == 0
    training = json.loads((tmp_path / "bench.json").read_text())["training"]
    assert training["ranks"] == 2 and training["breakdown_seconds"]["communication"] > 0
    assert nearest_training_result(tmp_path, 1e9, "fp32")["tflops"] == training["tflops_without_optimizer"]
    assert nearest_training_result(tmp_path, 1e9, "bf16") is None
    assert "2 rank(s)" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_the_check_fails_on_a_wrong_kernel(options, monkeypatch, factor):
    noised, calls = elf._noised, []
    monkeypatch.setattr(elf, "_noised", lambda *x: noised(*x) * (factor if calls else calls.append(1) or 1))
    assert not measure_check(options("tiny", *EAGER))["passed"]


def test_the_plain_loop_samples_what_the_generator_does(options):
    with workload(options("tiny", *EAGER), 2) as load:
        load.write_frozen_weights("encoder")
        network, config = load.student().network, load.recipe.sampler
        generator = load.experiment.spec.open(load.folder, network.state_dict(), load.device, "fp32", False)
        prompts = dict(zip("ab", load.tokens.read(np.arange(2)).ids[:, :4].tolist(), strict=True))
        made = generator.sample(generator.encode(list(prompts), list(prompts.values())), config, 3)
        assert plain_samples(generator, network, prompts, config, 3) == [each.ids for each in made]
        assert made[0].ids != made[1].ids


def test_a_wrong_key_is_refused_before_any_part_starts(options):
    with pytest.raises(FlowlmError, match=r"unknown key 'train.zero'"):
        runner.bench(options("tiny", "train.zero=1"), ["check"], None, None, record=False)


def test_help_does_not_import_torch():
    script = "import sys, flowlm_launch.cli; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
