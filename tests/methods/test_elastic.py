import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flowlm
import runs
from flowlm.data.batches import Batch, Step
from flowlm.data.order import rank_positions_by_tokens
from flowlm.data.shards import ShardReader
from flowlm.data.tokens import TokenRows, Vocabulary
from flowlm.errors import FlowlmError
from flowlm.methods.elastic import CanvasLadder, Elastic, ElasticConfig
from flowlm.methods.interface import objective
from flowlm_launch import stages
from flowlm_prep.cache import cache as write_cache

CPU = torch.device("cpu")
ELASTIC = [
    "data.canvas=240",
    "elastic={canvases: [84, 90, 100, 120], loose_steps: 1, fit: 0.3, cut_prob: 0.5}",
]


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    st.lists(st.sampled_from([8, 12, 20, 64]), min_size=1, max_size=80), st.integers(1, 5), st.integers(1, 9)
)
def test_micro_batches_are_filled_by_tokens_and_balanced(canvases, micro_batch, ranks):
    canvases = np.sort(canvases)
    shares = [rank_positions_by_tokens(canvases, 64 * micro_batch, rank, ranks) for rank in range(ranks)]
    pieces = [piece for share in shares for piece in share]
    assert np.concatenate(pieces).tolist() == list(range(len(canvases)))
    assert len({len(share) for share in shares}) == 1
    assert all(
        len(set(canvases[piece])) <= 1 and canvases[piece].sum() <= 64 * micro_batch for piece in pieces
    )
    tokens = np.array([sum(canvases[piece].sum() for piece in share) for share in shares])
    assert np.abs(tokens - canvases.sum() / ranks).max() <= canvases.max()


def test_a_canvas_does_not_give_away_the_length_of_a_response_that_fits_the_first():
    rng, config = np.random.default_rng(0), ElasticConfig(canvases=[24, 32, 48, 64])
    prompt_len = rng.choice([4, 20], 40_000)
    total_len = prompt_len + rng.integers(1, 2 * prompt_len + 1)  # longer prompts have longer responses
    rows = TokenRows.pad([[1] * n for n in total_len], prompt_len, 96, Vocabulary(2, 0, []))
    ladder = CanvasLadder.fitted(config, 96, prompt_len, total_len)
    assert ladder.at(ladder.first_rung(np.array([4, 20, 90]))).tolist() in ([24, 48, 96], [24, 64, 96])

    elastic = Elastic(config, ladder)
    canvases, first = elastic.draw_canvases(rows, rng), ladder.at(ladder.first_rung(prompt_len))
    assert (canvases >= first).all()
    assert (canvases <= elastic.longest_canvases(rows)).all()
    fits = (total_len <= first) & (prompt_len == 20)
    assert abs(np.corrcoef(canvases[fits], total_len[fits])[0, 1]) < 0.03
    assert (canvases[total_len <= first] > first[total_len <= first]).mean() == pytest.approx(
        config.loose_prob, abs=0.01
    )


def batch_for(experiment, row_ids, canvas, sources):
    rows = replace(experiment.tokens.splits["train"].read(row_ids), canvases=np.full(len(row_ids), canvas))
    features = {name: source.fetch(row_ids, rows, CPU)() for name, source in sources.items()}
    return Batch(Step(0, 0, row_ids, rows), np.arange(len(row_ids)), features, CPU)


def test_a_short_canvas_is_the_paper_s_step_at_that_length_but_for_the_denominator(tmp_path, cache):
    live = ["encoder.live=true", "teacher.live=true"]
    elastic, fixed = (
        runs.experiment(tmp_path, cache, *live, *ELASTIC),
        runs.experiment(tmp_path, cache, *live, "data.canvas=120"),
    )
    sums, terms = [], []
    for experiment in (elastic, fixed):
        torch.manual_seed(0)
        method, batch = (
            experiment.method(1),
            batch_for(experiment, np.arange(10), 120, experiment.feature_sources()["train"]),
        )
        sums.append(method(batch, method.draw(batch)))
        terms.append(method.terms(batch.step))
    torch.testing.assert_close(*sums)
    assert terms[0]["ce"].scale == 1 / (240 - batch.rows.prompt_len).sum()
    assert terms[0]["repa"] == terms[1]["repa"]
    assert objective(sums[0], terms[0]) < objective(sums[1], terms[1])


@pytest.mark.parametrize("codec", ["compact", "fp32"])
@pytest.mark.parametrize("canvas", [84, 100])  # the first cuts most rows short
def test_the_full_cache_serves_it_reading_only_the_start(tmp_path, cache, codec, canvas):
    write_cache(runs.experiment(tmp_path, cache, f"cache.codec={codec}", ELASTIC[0]).cache_jobs())
    experiment = runs.experiment(tmp_path, cache, f"cache.codec={codec}", *ELASTIC)
    assert not any(job.trim or job.shards.missing() for job in experiment.cache_jobs())
    sources, row_ids = experiment.feature_sources()["train"], np.arange(12)
    whole = batch_for(experiment, row_ids, 240, sources).features["encoder"].view(12, 240, -1)
    part = batch_for(experiment, row_ids, canvas, sources)
    assert torch.equal(part.features["encoder"], whole[:, :canvas].flatten(0, 1))
    for name, feature in experiment.features().items():
        live = feature(part.step.rows)
        assert (part.features[name] - live).norm() < 0.025 * live.norm()
    reader: ShardReader = sources["encoder"]
    assert len(
        reader.record(0, experiment.features()["encoder"].block_sizes(part.step.rows)[0].tolist())
    ) <= 0.76 * len(reader.record(0))


def test_a_cache_made_for_it_is_smaller_and_a_run_keeps_to_it(tmp_path):
    def encoder_job(*overrides):
        return runs.experiment(tmp_path / "run", tmp_path, *overrides).cache_jobs()[0]

    runs.train(tmp_path / "run", tmp_path, *ELASTIC, "train.steps=2")
    full = encoder_job(ELASTIC[0])
    write_cache([full])
    assert encoder_job(*ELASTIC).trim
    assert encoder_job(*ELASTIC).bytes_per_row() < 0.8 * full.bytes_per_row()


@pytest.fixture(scope="module")
def trained(tmp_path_factory, cache):
    return runs.train(tmp_path_factory.mktemp("elastic"), cache, *ELASTIC, "train.steps=2")


def test_it_retries_on_longer_canvases_and_counts_the_cost(trained, cache):
    """Two steps in, the model never writes EOS."""
    model = flowlm.load(trained, precision="fp32")
    batch = model.encode(["a", "b"], [model.prompter.prompt_ids(text) for text in ("Why?", "x" * 70)])
    made = model.sample(batch, model.sampler_config({}), 0)
    assert [each.ended for each in made] == [False, False]
    assert (made[0].calls, made[0].positions) == (4 * 5, 4 * (84 + 90 + 100 + 120 + 240))
    assert made[1].calls == 4 * 2
    assert made[1] == model.sample(batch.rows(np.array([1])), model.sampler_config({}), 0)[0]
    (short, _) = model.sample(batch, model.sampler_config({"canvas": 97, "retry": False}), 0)
    assert (len(short.ids) + batch.lengths[0], short.calls) == (97, 4)

    stages.evaluate(runs.experiment(trained, cache, *ELASTIC, "eval.main.analysis=null"), 1)
    assert (
        json.loads((trained / "eval" / "main" / "scores.json").read_text())["settings"]["cost"]["calls"] > 4
    )


def test_a_canvas_that_was_not_trained_is_refused(trained, unbroken):
    with pytest.raises(FlowlmError, match="up to 240"):
        flowlm.load(trained).generate("Why?", canvas=241)
    with pytest.raises(FlowlmError, match="fixed canvas of 112"):
        flowlm.load(unbroken).generate("Why?", canvas=64)
