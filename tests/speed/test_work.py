"""What the step asks of a GPU, seen without one: waits, operand widths and operations."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import runs
from flowlm.data.batches import Batch
from flowlm.methods.interface import objective
from flowlm.training.engine import Engine
from flowlm.training.optimizer import ShardedOptimizer
from flowlm.training.orthogonalize import newton_schulz
from flowlm.training.ranks import join_ranks
from flowlm_launch.bench.flop_count import counted_flops
from flowlm_launch.bench.workload import workload
from flowlm_launch.plan.dry_run import dry_run, training_step

aten = torch.ops.aten


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.calls.append((operation, args))
        return operation(*args, **(kwargs or {}))


class Functions(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.names.add(function.__name__)
        return function(*args, **(kwargs or {}))


def host_waits(work):
    """What reads a value, makes a shape that depends on values, or copies unpinned memory."""
    with Operations() as operations, Functions() as functions:
        work()
    waits = functions.names & {"tolist", "numpy", "cpu", "tensor", "as_tensor", "new_tensor"}
    for operation, args in operations.calls:
        if operation.overloadpacket in (aten.index, aten.index_put, aten.index_put_):
            is_wait = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            is_wait = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
        if is_wait:
            waits.add(str(operation))
    return waits


@pytest.mark.parametrize(
    "work", [lambda x: bool(x.sum()), lambda x: x[x > 0], lambda x: x.tolist(), lambda x: x.nonzero()]
)
def test_host_waits_are_seen(work):
    assert host_waits(lambda: work(torch.ones(3)))


@pytest.mark.parametrize("recipe", ["smoke", "langflow-smoke"])
def test_forward_and_backward_never_wait_for_the_device(tmp_path, cache, unbroken, recipe):
    experiment, cpu = runs.experiment(tmp_path, cache, recipe=recipe), torch.device("cpu")
    method, step = experiment.method(1), training_step(experiment, 0, 5)
    fetched = {
        n: s.fetch(step.row_ids, step.rows, cpu) for n, s in experiment.feature_sources()["train"].items()
    }

    def micro_step():
        batch = Batch(step, np.arange(5), {name: decode() for name, decode in fetched.items()}, cpu)
        objective(method(batch, method.draw(batch)), method.terms(step)).backward()

    assert host_waits(micro_step) == set()


def test_every_matrix_product_of_elf_l_has_aligned_widths(options):
    with workload(options("l", "model.depth=1", "repa.depth=1", "train.precision=bf16"), 8) as load:
        with torch.device("meta"):
            shapes = {p.shape for p in load.experiment.method(1).parameters() if p.ndim == 2}
        with dry_run(load.experiment) as run, Operations() as operations:
            run(7)
            for shape in shapes:
                newton_schulz(torch.empty(2, *shape), 1, torch.float32)
    assert {(6826, 1280), (151_669, 1024)} <= shapes
    products = [
        args[-2:]
        for op, args in operations.calls
        if op.overloadpacket in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm)
    ]
    assert len(products) > 60
    for left, right in products:
        # Tensor cores need each operand's rows or columns, and the result's rows, 16 bytes apart.
        widths = [max(left.stride()[-2:]), max(right.stride()[-2:]), right.shape[-1]]
        assert all(width % 8 == 0 for width in widths), (left.shape, right.shape)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_every_weight_starts_on_a_16_byte_boundary(tmp_path, cache, stage):
    experiment = runs.experiment(tmp_path, cache)
    method = experiment.method(1)
    assert sum(parameter.numel() % 4 != 0 for parameter in method.parameters()) > 1
    optimizer = ShardedOptimizer(method.parameters(), experiment.recipe.optimizer, "fp32")
    engine = Engine(method, optimizer, stage, join_ranks())
    assert [name for name, parameter in method.named_parameters() if parameter.data_ptr() % 16] == []
    engine.close()


def counted_and_stated(experiment, rows):
    with dry_run(experiment) as run:
        counted = counted_flops(lambda: run(rows))
    with torch.device("meta"):
        return counted / rows, experiment.method(1).flops(training_step(experiment, 0, rows)) / rows


def test_elf_reg_b_takes_at_most_1_05_tflop_a_row_as_the_method_states(options):
    with workload(options("b"), 5) as load:
        counted, stated = counted_and_stated(load.experiment, 5)
    assert counted <= 1.05e12
    assert stated == pytest.approx(counted, rel=0.005)


def test_langflow_states_its_work(tmp_path, cache):
    sizes = "model.width=256", "data.canvas=64"
    counted, stated = counted_and_stated(runs.experiment(tmp_path, cache, *sizes, recipe="langflow-smoke"), 8)
    assert stated == pytest.approx(counted, rel=0.01)
