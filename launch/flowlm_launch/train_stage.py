"""The train stage of one rank."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cache

from torch import Tensor

from flowlm.compilation import check_compiler
from flowlm.data.batches import Loader
from flowlm.devices import local_device
from flowlm.digests import fingerprint
from flowlm.evaluation.runner import Evaluation, Weights
from flowlm.evaluation.scoring import headline
from flowlm.methods.interface import Method
from flowlm.model_folder import network_weights, read_spec, write_assets
from flowlm.models.attention import check_attention
from flowlm.storage import write_text
from flowlm.training.job import Evaluator, Job, find_resume_point
from flowlm.training.loop import train
from flowlm.training.optimizer import kind_of
from flowlm.training.ranks import Ranks, join_ranks
from flowlm.training.stepper import Split
from flowlm.training.tracking import WandbMirror
from flowlm_launch.experiment import Experiment
from flowlm_launch.launchers import meet_in
from flowlm_launch.run_weights import export_final
from flowlm_launch.starting_weights import check_same_model
from flowlm_prep.cache import cache as write_cache


def check_training(experiment: Experiment) -> None:
    """What can be refused once the corpus is prepared, before any feature is computed."""
    recipe, folder = experiment.recipe, experiment.folder
    recipe.train.total_steps(len(experiment.tokens.splits["train"]))
    if status := folder.status():
        folder.refuse_changes(status["settings"], experiment.settings())
    elif recipe.init is not None:
        experiment.earlier()
        check_same_model(recipe.init.assets(folder.path), experiment.spec)
    if recipe.train.eval_every is not None:
        experiment.check_evaluations([recipe.train.eval_name])
        experiment.check_prompts([recipe.train.eval_name])
    if recipe.train.compile:
        check_compiler("train.compile")
    if recipe.train.attention != "auto":
        check_attention("train.attention", recipe.train.attention, local_device(), experiment.precision)


def _evaluator(experiment: Experiment, ranks: Ranks) -> Evaluator | None:
    """Generation during training: the named evaluation's first seed, with no sweep."""
    recipe = experiment.recipe
    if recipe.train.eval_every is None:
        return None
    name = recipe.train.eval_name
    config = recipe.eval[name].model_copy(update={"sweep": [], "seeds": recipe.eval[name].seeds[:1]})
    ema = recipe.optimizer.exported_ema if config.ema is None else config.ema

    def evaluate(step: int, whole: Callable[[str], dict[str, Tensor]]) -> dict[str, float]:
        tensors = network_weights(whole(kind_of(ema)))
        # A step that is repeated after a crash may have other weights, and must not find the old samples.
        identity = fingerprint(
            ranks.first(lambda: [tensor.double().sum().item() for tensor in tensors.values()])
        )
        weights = Weights(identity, {"step": step, "ema": ema}, lambda: tensors)
        out = experiment.folder.path / "eval-during-training" / f"step-{step}"
        evaluation = Evaluation(
            name, config, recipe.sampler, experiment.folder.model_assets, lambda _: weights, out
        )
        ranks.each(lambda: evaluation.generate(ranks.rank, ranks.count))
        figures = ranks.first(lambda: headline(evaluation.score()[""]))
        return {f"eval_{figure}": value for figure, value in figures.items()}

    return evaluate


def _job(experiment: Experiment, ranks: Ranks, mirror: Callable[[dict], None]) -> Job:
    recipe, config = experiment.recipe, experiment.recipe.train

    def initialize(method: Method) -> None:
        if recipe.init is not None:
            recipe.init.load_into(method, experiment.folder.path)

    def splits() -> dict[str, Split]:
        jobs = experiment.cache_jobs()
        if ranks.first(lambda: any(job.shards.missing() for job in jobs)):
            ranks.each(lambda: write_cache(jobs, ranks.rank, ranks.count))
        # The trainer settles the micro-batch.
        layout = config.global_batch, ranks.rank, ranks.count, ranks.device, config.loader_threads
        sources = experiment.feature_sources()
        return {
            name: Split(tokens, Loader(sources[name], *layout))
            for name, tokens in experiment.tokens.splits.items()
        }

    return Job(
        folder=experiment.folder,
        seed=recipe.seed,
        config=config,
        optimizer=recipe.optimizer,
        precision=experiment.precision,
        settings=experiment.settings(),
        rows=len(experiment.tokens.splits["train"]),
        open_splits=splits,
        build_method=experiment.method,
        initialize=initialize,
        evaluate=_evaluator(experiment, ranks),
        mirror=mirror,
        compile_cache=experiment.cache_dir / "compiled" / fingerprint(recipe.model.model_dump()),
    )


def _describe_run(experiment: Experiment) -> None:
    folder, recipe = experiment.folder, experiment.recipe
    resolved = {
        "train": recipe.train.model_copy(update={"precision": experiment.precision}),
        "cache": recipe.cache.model_copy(update={"precision": experiment.frozen_precision}),
    }
    write_text(folder.config, recipe.model_copy(update=resolved).to_yaml())
    # Before the first checkpoint, the encoder or tokenizer may have changed without changing the spec.
    if (
        folder.status() is None
        or not folder.model_assets.exists()
        or read_spec(folder.model_assets)[0] != experiment.spec
    ):
        write_assets(
            folder.model_assets,
            experiment.spec,
            experiment.tokens.tokenizer_folder,
            experiment.builder.bundled,
        )


def train_stage(experiment: Experiment) -> None:
    """Makes whatever the earlier stages have not, trains, and exports OUTPUT/model."""
    recipe, folder = experiment.recipe, experiment.folder
    experiment.prepare()  # on every rank, so that none opens damaged shards while another rebuilds them
    check_training(experiment)
    meet_in(folder.path)
    ranks = join_ranks()
    with ExitStack() as cleanup:
        ranks.first(lambda: cleanup.enter_context(folder.locked()))

        @cache
        def wandb() -> WandbMirror:
            return cleanup.enter_context(closing(WandbMirror(recipe.wandb, folder.path, recipe.model_dump())))

        job = _job(experiment, ranks, lambda record: wandb().write(record) if recipe.wandb.project else None)
        checkpoint = find_resume_point(job, ranks)
        ranks.first(lambda: _describe_run(experiment))
        train(job, ranks, checkpoint)
        ranks.first(lambda: export_final(folder))
