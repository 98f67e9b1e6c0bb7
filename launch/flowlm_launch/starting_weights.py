"""The recipe's `init` section: starting from another run's weights, or from an exported model."""

from contextlib import suppress
from pathlib import Path
from typing import Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from flowlm.config import Section, flatten
from flowlm.errors import FlowlmError
from flowlm.methods.generator import ModelSpec
from flowlm.model_folder import find_model, read_method_weights, read_spec
from flowlm.models.fitting import check_fit
from flowlm.progress import say
from flowlm.run_folder import RunFolder
from flowlm.training.checkpoints import Checkpoint, saved_steps
from flowlm.training.optimizer import kind_of


class InitConfig(Section):
    model: str | None = None  # an exported or imported folder, or a Hub id
    run: str | None = None  # another run's output
    recipe: str | None = None  # the recipe of that run, which is then trained first
    overrides: list[str] = []  # of that recipe
    epoch: PositiveFloat | None = None  # with neither epoch nor step: where the run ends
    step: PositiveInt | None = None
    ema: float = Field(default=0.0, ge=0, lt=1)  # 0: the raw weights

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.model is None) == (self.run is None and self.recipe is None):
            raise ValueError("set either model, or run and/or recipe")
        if self.model and (self.epoch or self.step or self.ema):
            raise ValueError("a model holds one set of weights; epoch, step and ema go with a run")
        if self.epoch and self.step:
            raise ValueError("set epoch or step, not both")
        return self

    def describe(self) -> str:
        """By name and not by path, so that moving a folder does not block a resume."""
        source = Path(self.model or self.recipe or self.run or "").name
        return f"{source}, {self._moment or 'end'}, ema {self.ema}"

    @property
    def _moment(self) -> str | None:
        return f"epoch-{self.epoch}" if self.epoch else f"step-{self.step}" if self.step else None

    def run_folder(self, output: Path) -> RunFolder:
        """By default the earlier run lies beside this one."""
        return RunFolder(
            Path(self.run).expanduser() if self.run else output.parent / Path(self.recipe or "").stem
        )

    def pin(self, output: Path) -> None:
        """Have the earlier run save the checkpoint, and never prune it."""
        run = self.run_folder(output)
        if self.model is None and (self.recipe or run.path.is_dir()):
            final = self.find_checkpoint(output) if self._moment is None else None
            with suppress(PermissionError):  # another user's run
                if moment := self._moment or (final and final.folder.name):
                    run.pin(moment, f"{output} starts from it")

    def find_checkpoint(self, output: Path) -> Checkpoint | None:
        run = self.run_folder(output)
        if (status := run.status()) is None:
            return None
        step = self.step or (int(self.epoch * status["steps_per_epoch"]) if self.epoch else status["steps"])
        return Checkpoint(run.checkpoints / f"step-{step}") if step in saved_steps(run.checkpoints) else None

    def _checkpoint(self, output: Path) -> Checkpoint:
        if (checkpoint := self.find_checkpoint(output)) is None:
            run = self.run_folder(output)
            raise FlowlmError(
                f"init: {run.path} has no checkpoint at {self._moment or 'its end'}; "
                f"it has the steps {saved_steps(run.checkpoints)}"
            )
        checkpoint.check_kind(kind_of(self.ema))
        return checkpoint

    def assets(self, output: Path) -> Path:
        """The folder that describes the weights. Raises if they are not there."""
        if self.model:
            return find_model(self.model)
        self._checkpoint(output)
        return self.run_folder(output).model_assets

    def _weights(self, output: Path) -> dict[str, Tensor]:
        if self.model:
            return read_method_weights(find_model(self.model))
        checkpoint = self._checkpoint(output)
        checkpoint.check()
        return checkpoint.whole(kind_of(self.ema))

    def load_into(self, method: nn.Module, output: Path) -> None:
        """Parts that only training uses may be missing on either side; the network must fit exactly."""
        weights, own = self._weights(output), method.state_dict()
        fresh = {
            name: t for name, t in own.items() if name not in weights and not name.startswith("network.")
        }
        if fresh:
            say(f"init: the weights have no '{next(iter(fresh)).split('.')[0]}' part, so it starts at random")
        weights = {
            name: t for name, t in weights.items() if name in own or name.startswith("network.")
        } | fresh
        check_fit(method, weights)
        method.load_state_dict(weights)


def check_same_model(source: Path, spec: ModelSpec) -> None:
    """Some differences change what the weights mean and leave their shapes alone."""
    theirs, ours = (
        flatten({"method": s.method, **s.meaning_of_weights()}) for s in (read_spec(source)[0], spec)
    )
    if changes := [
        f"{key} ({theirs.get(key)} there, {value} here)"
        for key, value in ours.items()
        if theirs.get(key) != value
    ]:
        raise FlowlmError(f"init: the model in {source} differs in {', '.join(changes)}")
