"""The cluster file: all that is specific to a site."""

from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from flowlm.config import Section, build
from flowlm.errors import FlowlmError
from flowlm_launch.cluster.supervisor import DEFAULT_MAX_REQUEUES
from flowlm_launch.recipe_files import find_config, read_config

_EARLY_SIGNAL_SECONDS = 60  # sbatch(1): a time limit's warning may come this much early


def _long_option(text: str) -> str:
    if not text.startswith("--") or " " in text.partition("=")[0]:
        raise ValueError(f"write one option in each item, as --name or --name=value, not {text!r}")
    return text


Option = Annotated[str, AfterValidator(_long_option)]


class Stage(Section):
    hours: PositiveFloat = 4.0  # of one attempt
    partition: str | None = None
    sbatch_options: list[Option] = []


class PrepareStage(Stage):
    cpus: PositiveInt | None = None  # None: cpus_per_gpu


class ArrayStage(Stage):
    tasks: PositiveInt = 1
    gpus: PositiveInt | None = None  # of each task; None: a whole node's


class TrainStage(Stage):
    nodes: PositiveInt = 1


class Cluster(Section):
    partition: str | None = None
    account: str | None = None
    gpus_per_node: NonNegativeInt  # 0: one CPU rank on each node
    gpu_type: str | None = None
    cpus_per_gpu: PositiveInt = 8
    memory_gb_per_cpu: PositiveFloat | None = None
    sbatch_options: list[Option] = []
    srun_options: list[Option] = []

    setup: list[str] = []  # shell lines; the only text here that is run as code
    env: dict[str, str | int] = {}
    container: list[str] = []  # the words before `python`
    python: str | None = None  # None: the one that submits
    offline: bool = False

    max_requeues: NonNegativeInt = DEFAULT_MAX_REQUEUES
    warning_seconds: int = Field(default=180, gt=0, le=65535)

    prepare: PrepareStage = PrepareStage()
    cache: ArrayStage = ArrayStage()
    train: TrainStage = TrainStage()
    eval: ArrayStage = ArrayStage()

    @field_validator("env")
    @classmethod
    def _names_are_variables(cls, env: dict[str, str | int]) -> dict[str, str | int]:
        for name in env:
            if not (name.isascii() and name.isidentifier()):
                raise ValueError(f"{name!r} cannot name an environment variable")
        return env

    @model_validator(mode="after")
    def _stages_fit(self) -> Self:
        for name, stage in (("cache", self.cache), ("train", self.train), ("eval", self.eval)):
            if stage.hours * 3600 <= self.warning_seconds + _EARLY_SIGNAL_SECONDS:
                raise ValueError(
                    f"{name}.hours: {stage.hours} leaves no time to work before the warning, "
                    f"which comes {self.warning_seconds} s (warning_seconds) before the end"
                )
            if isinstance(stage, ArrayStage) and (stage.gpus or 0) > self.gpus_per_node:
                raise ValueError(f"{name}.gpus is {stage.gpus}, and gpus_per_node only {self.gpus_per_node}")
        return self


def load_cluster(name: str, train_nodes: int | None = None) -> Cluster:
    """`name` is a shipped cluster or a YAML file."""
    if train_nodes is not None and train_nodes < 1:
        raise FlowlmError("--nodes must be at least 1")
    path = find_config(name, "cluster")
    values = read_config(path, "cluster")
    try:
        cluster = build(Cluster, values)
    except FlowlmError as error:
        raise FlowlmError(f"{path}: {error}") from error
    train = cluster.train.model_copy(update={"nodes": train_nodes or cluster.train.nodes})
    return cluster.model_copy(update={"train": train})
