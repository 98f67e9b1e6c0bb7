"""Muon with Adam, or AdamW alone, and the EMAs, all on one rank's flat shard."""

import math
from collections.abc import Callable, Iterable
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from flowlm.config import Section
from flowlm.devices import Precision
from flowlm.training.orthogonalize import Orthogonalizer
from flowlm.training.partition import Partition, Piece

Decay = Annotated[float, Field(gt=0, lt=1)]

WEIGHTS = "weights"


def kind_of(ema: float) -> str:
    """The name of a set of weights: an EMA by its decay, or the raw weights for 0."""
    return f"ema-{ema}" if ema else WEIGHTS


class OptimizerConfig(Section):
    kind: Literal["muon", "adamw"] = "muon"  # muon: Muon for matrices, and Nesterov Adam for the rest
    lr: PositiveFloat = 0.002
    weight_decay: NonNegativeFloat = 0.0
    warmup_steps: NonNegativeInt | None = None  # if set, it replaces warmup_epochs
    warmup_epochs: NonNegativeFloat = 0.5
    decay_fraction: float = Field(
        default=0.0, ge=0, le=1
    )  # the last part of the run, over which lr falls linearly
    final_lr_fraction: float = Field(default=0.02, gt=0, le=1)
    clip: PositiveFloat | None = 1.0
    muon_momentum: Decay = 0.95
    newton_schulz_steps: PositiveInt = 5
    newton_schulz_in_bf16: bool = False  # where train.precision is bf16
    adam_beta1: Decay = 0.9
    adam_beta2: Decay = 0.999
    adam_eps: PositiveFloat = 1e-8
    ema: list[Decay] = Field(default=[0.9999, 0.999])
    # half_life: the half-life grows linearly over ema_warmup_updates. count: at most (1 + n) / (10 + n).
    ema_warmup: Literal["half_life", "count"] = "half_life"
    ema_warmup_updates: NonNegativeInt = 1000

    @model_validator(mode="after")
    def _emas_differ(self) -> Self:
        if len(set(self.ema)) < len(self.ema):
            raise ValueError("ema lists a decay twice")
        return self

    def learning_rate(self, step: int, steps_per_epoch: float, planned_steps: int) -> float:
        """For step 0, 1, ...; a run extended past its plan stays at the rate where the plan ended."""
        warmup = int(self.warmup_epochs * steps_per_epoch) if self.warmup_steps is None else self.warmup_steps
        rise = min(1.0, step / warmup) if warmup else 1.0
        decay_steps = self.decay_fraction * planned_steps
        left = min(1.0, max(0, planned_steps - step) / decay_steps) if decay_steps else 1.0
        return self.lr * rise * (left + (1 - left) * self.final_lr_fraction)

    @property
    def exported_ema(self) -> float:
        return self.ema[0] if self.ema else 0.0

    def takes_muon(self, shape: tuple[int, ...]) -> bool:
        return self.kind == "muon" and len(shape) == 2

    def ema_decay(self, decay: float, update: int) -> float:
        if self.ema_warmup == "count":
            return min(decay, (1 + update) / (10 + update))
        return decay ** max(1, self.ema_warmup_updates / update)


def _nesterov_(gradient: Tensor, momentum: Tensor, beta: float, update: int) -> None:
    """Advance the momentum, and turn the gradient into Optax's bias-corrected Nesterov estimate."""
    momentum.lerp_(gradient, 1 - beta)
    gradient.mul_((1 - beta) / (1 - beta**update)).add_(momentum, alpha=beta / (1 - beta ** (update + 1)))


class ShardedOptimizer(torch.optim.Optimizer):
    """ZeRO hands over the reduced and clipped gradient of its shard, where matrices come first.

    The class name must not contain "muon": DeepSpeed would add its own, which clips after orthogonalising.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], config: OptimizerConfig, precision: Precision
    ) -> None:
        super().__init__(sorted(parameters, key=lambda p: not config.takes_muon(p.shape)), {"lr": 0.0})
        self.config = config
        self.lr = 0.0
        self.updates = 0
        in_bf16 = config.newton_schulz_in_bf16 and precision == "bf16"
        self._newton_schulz_dtype = torch.bfloat16 if in_bf16 else torch.float32

    def attach(self, partition: Partition, weights: Tensor, gradient: Callable[[], Tensor | None]) -> None:
        """`gradient` gives the shard's gradient, which the step overwrites, or None to skip the step."""
        config = self.config
        self.partition, self._gradient = partition, gradient
        matrices = [name for name, shape in partition.shapes.items() if config.takes_muon(shape)]
        self._orthogonalize = Orthogonalizer(
            partition, matrices, config.newton_schulz_steps, self._newton_schulz_dtype
        )
        self._adam_pieces = [p for p in partition.pieces if not config.takes_muon(partition.shapes[p.name])]
        self._adam_start = min((piece.offset for piece in self._adam_pieces), default=len(weights))
        weights = weights.detach()
        self.shards = {
            WEIGHTS: weights,
            "momentum": torch.zeros_like(weights),
            "second_moment": torch.zeros_like(weights[self._adam_start :]),
            **{kind_of(decay): weights.clone() for decay in config.ema},
        }

    def pieces_of(self, kind: str) -> list[Piece]:
        """Where each parameter lies in `shards[kind]`."""
        if kind != "second_moment":
            return self.partition.pieces
        return [piece._replace(offset=piece.offset - self._adam_start) for piece in self._adam_pieces]

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if (direction := self._gradient()) is None:
            return
        self.updates += 1
        config, update, split = self.config, self.updates, self._adam_start
        weights, momentum, second = (self.shards[kind] for kind in (WEIGHTS, "momentum", "second_moment"))

        _nesterov_(direction[:split], momentum[:split], config.muon_momentum, update)
        self._orthogonalize(direction)

        adam = direction[split:]
        second.mul_(config.adam_beta2).addcmul_(adam, adam, value=1 - config.adam_beta2)
        if config.kind == "muon":
            _nesterov_(adam, momentum[split:], config.adam_beta1, update)
        else:
            torch.div(
                momentum[split:].lerp_(adam, 1 - config.adam_beta1), 1 - config.adam_beta1**update, out=adam
            )
        adam.div_(second.sqrt().div_(math.sqrt(1 - config.adam_beta2**update)).add_(config.adam_eps))

        if config.weight_decay:
            weights.mul_(1 - self.lr * config.weight_decay)
        weights.add_(direction, alpha=-self.lr)
        for decay in config.ema:
            self.shards[kind_of(decay)].lerp_(weights, 1 - config.ema_decay(decay, update))
