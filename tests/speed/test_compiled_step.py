"""Compiled functions are whole graphs (a break raises), are few, and change no gradient."""

import itertools

import pytest
import torch

import runs
from flowlm.compilation import compiled
from flowlm.compile_cache import CompileCache
from flowlm.data.batches import Loader
from flowlm.methods.interface import objective
from flowlm.models import logits
from flowlm.training.stepper import Split
from flowlm_launch.bench.check import measure_check

CPU = torch.device("cpu")
LAYOUTS = list(itertools.product((1, 3), (False, True)))


@pytest.fixture(scope="module")
def outputs(tmp_path_factory, cache, unbroken):
    root = tmp_path_factory.mktemp("compiled")
    options = "train.zero_stage={} train.activation_checkpointing={} train.steps=4"
    runs.on_ranks(
        2,
        [
            ["speed.compiled_runs", "train", root / str(each), cache, *options.format(*each).split()]
            for each in LAYOUTS
        ],
    )
    return root


@pytest.mark.skipif(torch.cuda.is_available(), reason="the reference must draw a CPU's noise")
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_compiled_gradients_equal_eager_ones_under_zero(outputs, unbroken, layout):
    # The momentum is a weighted sum of the four steps' gradients.
    actual, expected = (runs.saved(output, 4)["momentum"] for output in (outputs / str(layout), unbroken))
    runs.assert_same_update(actual, expected, dict.fromkeys(expected, 0))


def test_inductor_gives_the_eager_losses_and_gradients(options):
    torch.compiler.reset()
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    result = measure_check(options("tiny", "train.precision=fp32", "reg.enabled=false"))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > before
    assert result["passed"], result


@pytest.mark.parametrize(
    ("recipe", "global_batch", "micro_batch"), [("smoke", 10, 5), ("smoke", 13, 7), ("langflow-smoke", 13, 7)]
)
def test_nothing_is_compiled_after_warm_up(tmp_path, cache, unbroken, recipe, global_batch, micro_batch):
    experiment = runs.experiment(tmp_path, cache, recipe=recipe)
    method, sources = experiment.method(40), experiment.feature_sources()["train"]
    split = Split(experiment.tokens.splits["train"], Loader(sources, micro_batch, 0, 1, CPU, 1))
    compiled_at = []

    def backend(graph, inputs):
        compiled_at.append((batch.step.number, "scaled_dot_product_attention" in graph.code))
        return graph.forward

    torch.compiler.reset()
    with compiled(True, backend):
        for batch in split.training_batches(method, 0, range(40), global_batch):
            objective(method(batch, method.draw(batch)), method.terms(batch.step)).backward()
    assert max(step for step, _ in compiled_at) < 8
    # All blocks share them: two sizes of micro-batch, and two counts of self-conditioned rows.
    assert 2 <= sum(is_block for _, is_block in compiled_at) <= (2 if global_batch == 10 else 4)


def test_the_head_is_compiled_once_for_any_number_of_positions(monkeypatch):
    monkeypatch.setattr(logits, "CHUNK_LOGITS", {"cpu": 0})
    layer, graphs = logits.OutputLayer(torch.randn(40, 8), torch.zeros(40), "fp32"), []
    torch.compiler.reset()
    with compiled(True, lambda graph, _: graphs.append(graph) or graph.forward):
        for positions in (700, 100, layer.chunk + 1, 2 * layer.chunk + 1):
            layer.cross_entropy(torch.randn(positions, 8), torch.zeros(positions, dtype=torch.long))
    assert len(graphs) == 1


def test_a_job_on_a_fresh_node_finds_the_compiled_graphs(tmp_path):
    from torch._inductor.utils import fresh_cache
    from torch.compiler._cache import CacheArtifactManager

    def job_misses():
        torch.compiler.reset()
        counts = torch._dynamo.utils.counters["inductor"]
        before = counts["fxgraph_cache_miss"]
        with fresh_cache(), CacheArtifactManager.with_fresh_cache():
            cache = CompileCache(tmp_path, CPU)
            cache.load()
            torch.compile(lambda a, b: a @ b)(torch.ones(16, 16), torch.ones(16, 16))
            cache.save()
        return counts["fxgraph_cache_miss"] - before

    assert [job_misses(), job_misses()] == [1, 0]
    (archive,) = tmp_path.glob("*/*.bin")
    archive.write_bytes(archive.read_bytes()[:-9])
    assert [job_misses(), job_misses()] == [1, 0]
