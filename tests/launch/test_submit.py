"""What `flowlm submit` would queue, and what it refuses. None of this needs Slurm."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import runs
from flowlm.errors import FlowlmError
from flowlm_launch import stages
from flowlm_launch.cli import main
from flowlm_launch.cluster import scheduler, supervisor
from flowlm_launch.cluster.jobs import remaining_jobs
from flowlm_launch.cluster.record import Record, Submitted
from flowlm_launch.cluster.settings import load_cluster
from flowlm_launch.recipe_files import shipped


@pytest.fixture
def no_slurm(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))


def site(**values):
    Path("site.yaml").write_text(yaml.safe_dump({"extends": "h200", **values}))
    return "site.yaml"


def dry_run(capsys, *words, cluster="h200"):
    assert main(["submit", "smoke", "--cluster", cluster, "--dry-run", *words]) == 0
    parts = re.split(r"^# ==> .*/runs/(.*)/slurm/(\w+)\.sbatch <==\n", capsys.readouterr().out, flags=re.M)
    return {
        (run, stage): text for run, stage, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True)
    }


def remaining(output, cache, *overrides):
    jobs = remaining_jobs(runs.experiment(output, cache, *overrides), load_cluster("h200"), None)
    return [job.stage for job in jobs]


def test_a_dry_run_prints_both_runs_of_a_chain_and_touches_neither(no_slurm, capsys):
    scripts = dry_run(capsys, "init={recipe: smoke, step: 6}", "output=runs/later", "--nodes=4")
    order = ["prepare", "cache", "train", "eval", "score", "report"]
    assert list(scripts) == [(run, stage) for run in ("smoke", "later") for stage in order]
    for option in ("--nodes=4", "--ntasks-per-node=8", "--gres=gpu:8", "--time=1440", "--requeue"):
        assert f"#SBATCH {option}\n" in scripts["later", "train"]
    assert "--gres" not in scripts["later", "prepare"] and "--gres=gpu:1\n" in scripts["later", "score"]
    assert not Path("runs").exists() and not list(Path("cache").glob("tokens-*"))


def test_the_cluster_file_reaches_the_script(no_slurm, capsys):
    cluster = site(
        account="my lab",
        gpu_type="h200",
        partition="gpu",
        prepare={"partition": "cpu"},
        offline=True,
        setup=["module load cuda"],
        container=["apptainer", "exec", "my image.sif"],
        srun_options=["--cpu-bind=cores"],
        python="python",
    )
    scripts = dry_run(capsys, cluster=cluster)
    train = scripts["smoke", "train"]
    for line in ('#SBATCH --account="my lab"', "#SBATCH --gres=gpu:h200:8", "#SBATCH --partition=gpu"):
        assert line in train.splitlines()
    assert "\nmodule load cuda\nexport HF_HUB_OFFLINE=1\n" in train
    step = shlex.split(train.strip().splitlines()[-1])
    assert step[:5] == ["--cpu-bind=cores", "apptainer", "exec", "my image.sif", "python"]
    assert "#SBATCH --partition=cpu\n" in scripts["smoke", "prepare"]


def test_shipped_and_written_scripts_pass_shellcheck(require, request, capsys):
    require("shellcheck")
    shellcheck = shutil.which("shellcheck")
    request.getfixturevalue("no_slurm")
    written = dry_run(capsys, 'output=runs/it\'s "a" run')
    for (_, stage), text in written.items():
        Path(f"{stage}.sbatch").write_text(text)
    scripts = [*Path().glob("*.sbatch"), *shipped("slurm").iterdir()]
    assert len(scripts) == 10
    subprocess.run([shellcheck, *scripts], check=True)


@pytest.mark.parametrize(
    ("values", "words", "message"),
    [
        ({"partiton": "gpu"}, [], "unknown key 'partiton'; did you mean 'partition'"),
        ({"train": {"hours": 0.05}}, [], "train.hours: 0.05 leaves no time"),
        ({"cache": {"gpus": 9}}, [], "cache.gpus is 9"),
        ({"env": {"A; rm": "1"}}, [], "cannot name an environment variable"),
        ({"sbatch_options": ["--qos high"]}, [], "one option in each item"),
        ({"account": "lab\ntouch x"}, [], "control character"),
        ({}, ["output=a\\b"], "backslash"),
        ({}, ["--nodes=0"], "--nodes must be at least 1"),
        ({}, ["data.train=missing.jsonl"], "no such file"),
        ({}, ["init.run=nowhere"], "has no checkpoint"),
    ],
)
def test_bad_input_is_refused_in_one_line(values, words, message, no_slurm, cache, capsys):
    assert (
        main(["submit", "smoke", "--dry-run", "--cluster", site(**values), f"cache.dir={cache}", *words]) == 1
    )
    out, err = capsys.readouterr()
    assert message in err.splitlines()[-1] and not out


def test_submitting_without_slurm_says_so(no_slurm, capsys):
    assert main(["submit", "smoke", "--cluster", "h200"]) == 1
    assert "run this on a Slurm login node" in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_finished_stages_are_skipped_and_changed_ones_are_not(unbroken, cache, tmp_path):
    evaluation = ["eval", "score", "report"]
    assert remaining(tmp_path / "new", cache) == ["train", *evaluation]
    output = shutil.copytree(unbroken, tmp_path / "copy")
    assert remaining(output, cache) == evaluation
    stages.evaluate(runs.experiment(output, cache), 1)
    assert remaining(output, cache) == ["report"]
    for change in ("eval.main.seeds=[5, 6]", "eval.main.limit=9", "eval.main.ema=0.99"):
        assert remaining(output, cache, change) == evaluation
    assert remaining(output, cache, "train.steps=13") == ["train", *evaluation]
    shutil.rmtree(output / "model")
    assert remaining(output, cache) == ["train", *evaluation]


def test_a_cache_found_under_auto_precision_is_not_trusted(unbroken, cache, tmp_path, monkeypatch):
    monkeypatch.setattr("flowlm_launch.experiment.resolve_precision", lambda _: "fp32")
    jobs = runs.experiment(tmp_path, cache, "cache.precision=auto").cache_jobs()
    assert not any(job.shards.missing() for job in jobs)
    assert remaining(tmp_path, cache, "cache.precision=auto")[0] == "cache"


def test_live_features_need_no_cache_job(tmp_path):
    live = ["encoder.live=true", "teacher.live=true", "eval=null"]
    assert remaining(tmp_path, tmp_path / "cache", *live) == ["prepare", "train", "report"]


@pytest.mark.parametrize(
    ("config", "limit"),
    [
        ("MaxArraySize            = 1001\nSchedulerParameters     = (null)", 1001),
        ("MaxArraySize            = 1001\nSchedulerParameters     = bf_continue,max_array_tasks=100", 100),
        ("MaxArraySize            = 0", 0),
    ],
)
def test_arrays_fit_the_sites_limit(config, limit, no_slurm, monkeypatch):
    monkeypatch.setattr(scheduler, "_call", lambda *_: config)
    cluster = load_cluster(site(cache={"tasks": 5000}))
    jobs = remaining_jobs(runs.experiment("run", "cache"), cluster, scheduler.array_limit())
    assert [job.tasks for job in jobs if job.stage == "cache"] == [max(1, limit)]


def test_slurms_own_requeues_count_towards_the_cap(no_slurm, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "3")
    with pytest.raises(FlowlmError, match="cap of 2 requeues"):
        supervisor.supervise(["true"], 2, None)


def test_status_works_without_slurm(no_slurm, unbroken, capsys):
    assert main(["status", "."]) == 1
    assert "not the output folder" in capsys.readouterr().err
    output = shutil.copytree(unbroken, Path("run"))
    with (output / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 13, "lo')
    Record(output).write([Submitted("prepare", "4", "a", 1), Submitted("train", "5", "b", 1)], None)
    (output / "slurm/prepare-4.log").write_text(f"{supervisor.FINISHED}\nthe site's epilog\n")
    assert main(["status", "run"]) == 0
    progress, prepare, train = capsys.readouterr().out.splitlines()
    assert "step 12 of 12" in progress and prepare.endswith(" finished") and train.endswith(" unfinished")


def test_help_status_and_the_batch_script_import_no_torch():
    modules = "flowlm_launch.cli, flowlm_launch.cluster.status, flowlm_launch.cluster.supervisor"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )
