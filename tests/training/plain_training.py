"""Training in plain PyTorch, with the optimizer written from its equations: no DeepSpeed, no shards."""

import numpy as np
import torch

from flowlm.data.batches import Batch, Step
from flowlm.data.order import step_rows
from flowlm.methods.interface import objective
from flowlm.randomness import derive_seed

CPU = torch.device("cpu")


def orthogonalized(update):
    x = update / (update.norm() + 1e-8)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x * max(1, update.shape[0] / update.shape[1]) ** 0.5


def muon_or_adam(gradient, first, second, s):
    beta = 0.95 if gradient.ndim == 2 else 0.9
    first.copy_(beta * first + (1 - beta) * gradient)
    second.copy_(0.999 * second + 0.001 * gradient**2)
    nesterov = beta * first / (1 - beta ** (s + 1)) + (1 - beta) * gradient / (1 - beta**s)
    if gradient.ndim == 2:
        return orthogonalized(nesterov)
    return nesterov / ((second / (1 - 0.999**s)).sqrt() + 1e-8)


def train_plainly(experiment):
    """The initial weights, and the final weights and EMAs by kind."""
    recipe, tokens = experiment.recipe, experiment.tokens.splits["train"]
    config = recipe.optimizer
    torch.manual_seed(derive_seed(recipe.seed, "init"))
    method = experiment.method(recipe.train.steps)
    weights = dict(method.named_parameters())
    start = {name: weight.detach().clone() for name, weight in weights.items()}
    emas = {decay: dict(start) for decay in config.ema}
    moments = {name: torch.zeros(2, *weight.shape) for name, weight in weights.items()}
    features = experiment.features()
    adamw = torch.optim.AdamW(weights.values(), weight_decay=0)

    for number in range(recipe.train.steps):
        row_ids = step_rows(recipe.seed, number, recipe.train.global_batch, len(tokens))
        step = method.augment(Step(recipe.seed, number, row_ids, tokens.read(row_ids)))
        method.zero_grad()
        for canvas in set(step.rows.canvas_len):
            positions = np.flatnonzero(step.rows.canvas_len == canvas)
            batch = Batch(
                step, positions, {name: f(step.rows[positions]) for name, f in features.items()}, CPU
            )
            objective(method(batch, method.draw(batch)), method.terms(step)).backward()
        if config.clip:
            torch.nn.utils.clip_grad_norm_(weights.values(), config.clip)
        lr = config.lr * min(1, number / config.warmup_steps)
        if config.kind == "adamw":
            adamw.param_groups[0]["lr"] = lr
            adamw.step()
        with torch.no_grad():
            for name, weight in weights.items():
                if config.kind == "muon":
                    weight -= lr * muon_or_adam(weight.grad, *moments[name], number + 1)
                for decay, ema in emas.items():
                    if config.ema_warmup == "count":
                        decay = min(decay, (number + 2) / (number + 11))
                    ema[name] = decay * ema[name] + (1 - decay) * weight
    final = {name: weight.detach() for name, weight in weights.items()}
    return start, {"weights": final, **{f"ema-{decay}": ema for decay, ema in emas.items()}}
