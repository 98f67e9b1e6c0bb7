"""`flowlm submit`, `flowlm status` and the scripts in slurm/, on a real two-node cluster."""

import json
import sys
from pathlib import Path

import pytest
import yaml

import runs
from flowlm_launch.cli import main
from flowlm_launch.cluster.record import Record
from flowlm_launch.recipe_files import shipped

pytestmark = pytest.mark.slurm

SCRIPTS = shipped("slurm")
HOSTILE = "a b'c\"d $HOME $(touch pwned) `touch pwned` %j 100% #x;é"
# The cluster's GPUs are only names, so the jobs must not find real ones under them.
ON_CPU = ["env", "CUDA_VISIBLE_DEVICES="]
SMALL = ["--cpus-per-task=1", "--gres=none", "--ntasks-per-node=1"]


def submit(*words, **cluster):
    Path("site.yaml").write_text(yaml.safe_dump({"gpus_per_node": 0, "cpus_per_gpu": 1, **cluster}))
    return main(["submit", "smoke", "--cluster", "site.yaml", *words])


def jobs_of(output="runs/smoke"):
    return {job.stage: job.id for job in Record(Path(output)).jobs()}


def status(capsys, output="runs/smoke"):
    capsys.readouterr()
    assert main(["status", str(output)]) == 0
    return capsys.readouterr().out


def line_of(stage, text):
    return next(line for line in text.splitlines() if line.startswith(f"  {stage} "))


def in_place_of_flowlm(script):
    """For tests of the batch script alone: a container prefix that never starts the command."""
    return ["bash", "-c", script, "--"]


@pytest.fixture
def only_training(cache, unbroken):
    return [f"cache.dir={cache}", "eval=null"]


def test_the_whole_chain_survives_a_warning_and_a_lost_node(slurm, assert_as_unbroken, capsys, monkeypatch):
    Path(HOSTILE).mkdir()
    monkeypatch.chdir(HOSTILE)
    output = Path(HOSTILE).absolute()
    words = [f"output={HOSTILE}", f"wandb.name={HOSTILE}", "train.save_every=1", "--nodes=2"]
    site = {
        "container": [*ON_CPU, sys.executable, str(Path(__file__).with_name("held_rank.py"))],
        "gpus_per_node": 1,
        "cache": {"tasks": 5000},
        "eval": {"tasks": 2},
    }
    Path("hold-0").touch()
    Path("hold-1").touch()
    assert submit(*words, **site) == 0
    jobs = jobs_of(output)
    assert list(jobs) == ["prepare", "cache", "train", "eval", "score", "report"]
    assert f"cache is job {jobs['cache']}, an array of 2\n" in capsys.readouterr().out

    slurm.wait_until(Path("held-0").exists)
    shown = status(capsys, output)
    assert line_of("cache", shown).endswith("2 finished")
    assert line_of("train", shown).endswith("running")
    assert line_of("eval", shown).endswith("2 pending (Dependency)")
    slurm.call("scancel", "--batch", "--signal=USR1", jobs["train"])

    slurm.wait_until(Path("held-1").exists)
    assert " of 12, loss " in (shown := status(capsys, output)) and "ETA" in shown
    slurm.call("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
    slurm.call("scontrol", "update", "NodeName=n2", "State=RESUME")
    slurm.wait()

    log = (output / f"slurm/train-{jobs['train']}.log").read_text()
    assert "stopped at step 3 of 12" in log and "Resuming from step 3" in log
    assert log.count("Resuming from step") == 2 and "attempt 3, on n[1-2]" in log
    assert "cache:" not in log  # the array left no shard for training to make
    assert_as_unbroken(output)
    assert 0 <= json.loads((output / "eval/main/scores.json").read_text())["pass@1"] <= 1
    assert len((output / "eval/main/samples.jsonl").read_text().splitlines()) == 8
    assert yaml.safe_load((output / "config.yaml").read_text())["wandb"]["name"] == HOSTILE
    assert (output / "report.html").exists()
    assert not list(Path().rglob("pwned"))
    shown = status(capsys, output)
    assert all(line_of(stage, shown).endswith("finished") for stage in jobs)

    assert submit(*words, **site) == 0
    assert "every stage is finished" in capsys.readouterr().err
    assert not slurm.queue()


def test_one_submission_trains_the_run_to_start_from(slurm, only_training, cache, tmp_path):
    later = ["init={recipe: smoke, step: 6, ema: 0.9, overrides: [eval=null]}", "train.steps=2"]
    assert submit(*only_training, *later, "output=runs/later", container=ON_CPU) == 0
    assert f"afterok:{jobs_of()['train']}" in slurm.field(jobs_of("runs/later")["train"], "Dependency")
    slurm.wait()
    local = runs.train(tmp_path / "runs/local", cache, *later)
    runs.assert_identical("runs/later", local)


def test_a_queued_run_is_awaited_and_never_queued_twice(slurm, only_training, capsys):
    assert submit(*only_training, partition="closed") == 0
    first, before = jobs_of()["train"], slurm.queue()
    assert submit(*only_training, "seed=1") == 1
    assert f"already in the queue: train (job {first})" in capsys.readouterr().err
    assert slurm.queue() == before
    assert "seed: 42" in Path("runs/smoke/slurm/recipe.yaml").read_text()

    assert submit(*only_training, "init.recipe=smoke", "output=runs/later") == 0
    assert jobs_of()["train"] == first
    assert f"afterok:{first}" in slurm.field(jobs_of("runs/later")["train"], "Dependency")
    assert f"job {first} " in status(capsys, "runs/later")

    slurm.call("scancel", first)
    slurm.wait()
    assert submit(*only_training, partition="closed") == 0


def test_offline_nodes_get_a_hub_corpus_prepared_at_submission(slurm, monkeypatch):
    monkeypatch.setattr("flowlm_launch.cluster.submission.is_on_hub", lambda _: True)
    assert submit(offline=True, partition="closed") == 0
    assert list(jobs_of()) == ["cache", "train", "eval", "report"]
    assert len(list(Path("cache").glob("tokens-*"))) == 1


def test_a_refusal_names_what_is_already_queued(slurm, capsys):
    assert submit(partition="nowhere") == 1
    assert "nothing was queued" in capsys.readouterr().err
    assert submit(partition="closed", train={"partition": "nowhere"}) == 1
    (error,) = capsys.readouterr().err.splitlines()
    jobs = jobs_of()
    assert list(jobs) == ["prepare", "cache"] and sorted(slurm.queue()) == sorted(jobs.values())
    assert "train.sbatch" in error and "Invalid partition" in error
    assert f"scancel {jobs['prepare']} {jobs['cache']}" in error


def test_a_failure_ends_the_chain_and_status_shows_its_log(slurm, capsys):
    Path("pairs.jsonl").write_text('{"prompt": "a", "response": "b"}\n')
    assert submit("data.train=pairs.jsonl", setup=["rm pairs.jsonl"], container=ON_CPU) == 0
    slurm.wait()
    assert slurm.field(jobs_of()["prepare"], "RestartCnt") == "0"
    shown = status(capsys)
    assert line_of("prepare", shown).endswith("failed")
    assert line_of("train", shown).endswith("never started")
    assert "no such file or folder: pairs.jsonl" in shown


def test_requeues_end_at_the_cap(slurm, only_training, capsys):
    container = in_place_of_flowlm('echo "$SLURM_JOB_END_TIME" >> attempts; exit 75')
    assert submit(*only_training, max_requeues=1, container=container, train={"hours": 2.0}) == 0
    slurm.wait()
    ends = Path("attempts").read_text().split()
    assert len(ends) == 2
    assert int(ends[-1]) > Path("attempts").stat().st_mtime + 3600
    shown = status(capsys)
    assert line_of("train", shown).endswith("failed") and "the cap of 1 requeues" in shown


def test_a_crash_is_retried_only_after_progress(slurm, only_training, unbroken):
    container = [*in_place_of_flowlm('cp "$1" runs/smoke; exit 1'), str(unbroken / "run.json")]
    assert submit(*only_training, container=container) == 0
    slurm.wait()
    assert slurm.field(jobs_of()["train"], "RestartCnt") == "1"
    assert slurm.field(jobs_of()["train"], "State") == "FAILED"


def test_a_cancelled_job_saves_and_stays_cancelled(slurm, only_training):
    script = "trap '' TERM USR1; trap 'sleep 1; touch saved; exit 75' TERM; touch started; "
    assert submit(*only_training, container=in_place_of_flowlm(script + "while :; do sleep 0.1; done")) == 0
    slurm.wait_until(Path("started").exists)
    slurm.call("scancel", jobs_of()["train"])
    slurm.wait()
    assert Path("saved").exists()
    assert slurm.field(jobs_of()["train"], "State") == "CANCELLED"


def test_a_preempted_array_task_requeues_itself_alone(slurm):
    # Task 1 has the array's own id. With a grace time, preemption sends TERM to the steps only.
    script = """
    [[ $* == *--task=* ]] || exit 0
    echo "$SLURM_ARRAY_TASK_ID" >> started
    if [[ $SLURM_ARRAY_TASK_ID == 1 && -z $SLURM_RESTART_COUNT ]]; then exec sleep 600; fi
    """
    assert submit("eval=null", cache={"tasks": 2}, container=in_place_of_flowlm(script)) == 0
    slurm.wait_until(lambda: Path("started").exists() and "1" in Path("started").read_text())
    slurm.wait_until(lambda: slurm.field(f"{jobs_of()['cache']}_0", "State") == "COMPLETED")
    slurm.sbatch("--partition=urgent", "--nodes=2", "--cpus-per-task=32", "--wrap=true")
    slurm.wait()
    assert sorted(Path("started").read_text().split()) == ["0", "1", "1"]
    assert slurm.field(jobs_of()["train"], "State") == "COMPLETED"


def test_ranks_see_exactly_the_allocated_gpus(slurm, only_training, monkeypatch):
    monkeypatch.setenv("SLURM_GRES", "gpu:1")  # as when submitting from an interactive job
    other = slurm.sbatch("--nodelist=n1", "--gres=gpu:4", "--wrap=sleep 600")
    slurm.wait_until(lambda: slurm.field(other, "State") == "RUNNING")
    probe = (
        "import os; from flowlm_launch.launchers import adopt_launcher_environment as adopt; adopt()\n"
        "names = 'WORLD_SIZE', 'LOCAL_RANK', 'CUDA_VISIBLE_DEVICES', 'NOTE'\n"
        "open('rank-' + os.environ['RANK'], 'w').write('|'.join(os.environ[name] for name in names))"
    )
    site = {"gpus_per_node": 4, "sbatch_options": ["--nodelist=n1"], "env": {"NOTE": HOSTILE}}
    assert submit(*only_training, container=[sys.executable, "-c", probe], **site) == 0
    slurm.wait_until(lambda: slurm.queue() == [other])
    assert [Path(f"rank-{r}").read_text() for r in range(4)] == [f"4|{r}|4,5,6,7|{HOSTILE}" for r in range(4)]


def test_plain_sbatch_with_two_jobs_on_the_same_nodes(slurm, assert_as_unbroken, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", "17001")  # taken by a slurmd
    python = Path("python on cpu").absolute()
    python.write_text(f'#!/bin/sh\nCUDA_VISIBLE_DEVICES= exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    monkeypatch.setenv("FLOWLM_PYTHON", str(python))

    def sbatch(stage, after, *options, output=HOSTILE):
        dependency = [f"--dependency=afterok:{after}", "--kill-on-invalid-dep=yes"] if after else []
        script = SCRIPTS / f"{stage}.sbatch"
        return slurm.sbatch(*SMALL, *dependency, *options, script, "smoke", f"output={output}")

    cached = sbatch("cache", sbatch("prepare", None), "--array=0-1")
    trainings = [sbatch("train", cached, "--nodes=2", output=output) for output in (HOSTILE, "second")]
    sbatch("eval", trainings[0])
    slurm.wait_until(lambda: all(slurm.field(job, "State") == "RUNNING" for job in trainings))
    slurm.wait()
    assert_as_unbroken(HOSTILE)
    assert_as_unbroken("second")
    assert Path(HOSTILE, "eval/main/scores.json").exists()
    assert not Path("pwned").exists()
