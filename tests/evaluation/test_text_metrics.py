import json
import math
import random

import numpy as np
import pytest
import torch
import transformers

from flowlm.errors import FlowlmError
from flowlm.evaluation import perplexity
from flowlm.evaluation.metrics import repetition_rate, unigram_entropy
from flowlm.evaluation.scoring import Sample, headline, score, summary_line
from flowlm.evaluation.tasks import TaskConfig, check_task, load_task
from flowlm.models.tiny import tiny_tokenizer
from flowlm.pretrained import Pretrained
from flowlm_launch.cli import main

TINY = "synthetic:qwen3-teacher"


def scores_of(*seeds, **options):
    task = load_task(TaskConfig(limit=len(seeds[0]), **options))
    return score(
        task, [Sample(str(n), t, seed) for seed, texts in enumerate(seeds) for n, t in enumerate(texts)]
    )


def transformers_perplexity(folder, texts, context=1024):
    """One text at a time, by the model's own loss."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    rows = [row[:context] for row in transformers.AutoTokenizer.from_pretrained(folder)(texts).input_ids]
    with torch.no_grad():
        total = sum(
            model(ids, labels=ids).loss.item() * (ids.shape[1] - 1)
            for ids in map(torch.tensor, ([r] for r in rows))
        )
    return math.exp(total / sum(len(row) - 1 for row in rows))


def letters(rng, count):
    return "".join(rng.choices("abcdefgh", k=count))


@pytest.fixture
def real(tmp_path):
    path = tmp_path / "real.txt"
    rng = random.Random(str(tmp_path.name))
    path.write_text("".join(letters(rng, 20) + "\n" for _ in range(200)))
    return path


def saved(model, folder):
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


@pytest.fixture
def small_scorer(tmp_path):
    """GPT-2's architecture over bytes, with a context of 32."""
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        vocab_size=258, n_positions=32, n_embd=16, n_layer=1, n_head=2, initializer_range=0.5
    )
    return saved(transformers.GPT2LMHeadModel(config), tmp_path / "scorer")


def test_perplexity_is_that_of_gpt2s_own_loss(real):
    try:
        folder = Pretrained.find("openai-community/gpt2").folder(weights=True)
    except FlowlmError as error:
        pytest.skip(str(error))
    texts = ["The cat sat on the mat.\n\nIt rained.", "Zwölf green ideas"]
    scores = scores_of(texts, task="gen-ppl", data=str(real), scorer="openai-community/gpt2")
    assert scores["metrics"]["gen_ppl"] == pytest.approx(transformers_perplexity(folder, texts), rel=1e-4)


@pytest.mark.parametrize(("batch_tokens", "chunk"), [(1, 1), (70, 7), (4096, 4096)])
def test_samples_and_real_text_whatever_the_batches(real, small_scorer, monkeypatch, batch_tokens, chunk):
    monkeypatch.setitem(perplexity._BATCH_TOKENS, "cpu", batch_tokens)
    monkeypatch.setitem(perplexity._CHUNK_LOGITS, "cpu", chunk * 258)
    lengths = [5, 40, 2, 17, 31, 17]
    texts = [letters(random.Random(length), length) for length in lengths]
    metrics = scores_of(texts, task="gen-ppl", data=str(real), scorer=small_scorer)["metrics"]
    joined = real.read_text().replace("\n", "\n\n")
    passages = [joined[32 * n : 32 * n + length] for n, length in enumerate(lengths)]
    for name, expected in (("gen_ppl", texts), ("real_gen_ppl", passages)):
        assert metrics[name] == pytest.approx(transformers_perplexity(small_scorer, expected, 32), rel=1e-4)


def test_real_text_is_scored_once_for_a_sweep(real, monkeypatch):
    labels, token_losses = [], perplexity.Scorer.token_losses
    monkeypatch.setattr(
        perplexity.Scorer, "token_losses", lambda *given: labels.append(given[2]) or token_losses(*given)
    )
    variants = [["a" * 40, "b" * 30], ["a" * 20, "b" * 44], ["a" * 40, "b" * 30]]
    figures = [scores_of(v, task="gen-ppl", data=str(real), scorer=TINY)["metrics"] for v in variants]
    assert labels.count("scoring real text") == 1
    assert figures[0] == figures[2]
    assert figures[0]["real_gen_ppl"] != figures[1]["real_gen_ppl"]


def test_entropy_and_repetition():
    assert unigram_entropy([1, 1, 2, 3]) == pytest.approx(1.5 * math.log(2))
    assert repetition_rate([1, 2, 1, 2, 1, 3], 2) == pytest.approx(2 / 5)
    assert (unigram_entropy([]), repetition_rate([1], 2)) == (None, None)


def test_empty_samples_are_counted_and_left_out(real):
    options = {"task": "gen-ppl", "data": str(real), "scorer": TINY}
    scores = scores_of(["abababab", " \n", "abcd"], ["", "", ""], ["aaaaaaa", "a", ""], **options)
    assert scores["empty"] == 5
    assert scores["metrics_by_seed"]["entropy"] == [pytest.approx(1.5 * math.log(2)), None, 0]
    assert scores["metrics_by_seed"]["repetition"] == [pytest.approx(0.3), None, 0.75]
    assert scores["metrics"]["repetition"] == pytest.approx(0.525)
    assert scores["metrics_sd"]["repetition"] == pytest.approx(np.std([0.3, 0.75], ddof=1))
    assert "repetition 0.525 +- 0.318, " in summary_line(scores)
    assert summary_line(scores).endswith("5 empty; 3 problems x 3 seeds")
    assert headline(scores_of(["", ""], **options)) == {}


def test_real_text_can_lose_what_the_generator_cannot_write(tmp_path):
    from tokenizers import normalizers

    uncased = tiny_tokenizer()
    uncased.backend_tokenizer.normalizer = normalizers.Lowercase()
    uncased.save_pretrained(tmp_path / "uncased")
    transformers.PretrainedConfig().save_pretrained(tmp_path / "uncased")
    (tmp_path / "real.txt").write_text("Some MIXED Case")
    options = {
        "data": str(tmp_path / "real.txt"),
        "scorer": TINY,
        "real_tokenizer": str(tmp_path / "uncased"),
    }
    metrics = scores_of(["some mixed case"], task="gen-ppl", **options)["metrics"]
    assert metrics["real_gen_ppl"] == pytest.approx(metrics["gen_ppl"])


def test_loading_needs_neither_scorer_nor_text():
    task = load_task(TaskConfig(task="gen-ppl", data="absent.txt", scorer="synthetic:absent"))
    assert [(p.id, p.question) for p in task.problems] == [(str(n), "") for n in range(1024)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": None}, "needs data: real text"),
        ({"data": "absent.txt"}, "no such file"),
        ({"scorer": "synthetic:qwen3-teachr"}, "unknown model .*qwen3-teacher"),
        ({"rule": "strict"}, "gen-ppl has no rules"),
        ({"answer_column": "a"}, "does not read `answer_column`"),
        ({"task": "gsm8k"}, "'gsm8k' does not read `scorer`"),
    ],
)
def test_mistakes_are_found_before_generating(real, options, message):
    with pytest.raises(FlowlmError, match=message):
        check_task(TaskConfig(**{"task": "gen-ppl", "data": str(real), "scorer": TINY, **options}))


def test_unfit_scorers_are_refused(real, tmp_path, small_scorer):
    size = {"vocab_size": 258, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    masked = saved(transformers.BertForMaskedLM(transformers.BertConfig(**size)), tmp_path / "bert")
    (tmp_path / "scorer" / "model.safetensors").rename(tmp_path / "scorer" / "pytorch_model.bin")
    for scorer, message in ((masked, "cannot be the scorer"), (small_scorer, "cannot load .*safetensors")):
        with pytest.raises(FlowlmError, match=message):
            scores_of(["abc"], task="gen-ppl", data=str(real), scorer=scorer)


def test_rouge_of_a_users_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "news.csv").write_text("Story,Gist\nlong,The cats jumped high\nlonger,Rain\n")
    (tmp_path / "samples.jsonl").write_text(
        '{"id": 0, "response": "jumping high,\\nthe cat"}\n{"id": 1, "response": ""}\n'
    )
    columns = ["--question-column", "story", "--answer-column", "gist"]
    assert main(["score", "xsum", "samples.jsonl", "--data", "news.csv", "--out", "out", *columns]) == 0
    # Stemmed, the first shares all 4 words, 2 of 3 pairs, and a subsequence of 2 (4 if lines were split).
    line = "xsum: rouge1 50.00, rouge2 33.33, rougeL 25.00, 1 empty; 2 problems x 1 seed\n"
    assert capsys.readouterr().out == line
    first = json.loads((tmp_path / "out/verdicts.jsonl").read_text().splitlines()[0])
    assert (first["correct"], first["rouge1"], first["rougeL"]) == (None, 100, 50)
    assert "pass@1" not in json.loads((tmp_path / "out/scores.json").read_text())


def test_bleu_is_pooled_over_the_corpus_and_ignores_case(tmp_path):
    references = ["The cat sat on the mat", "It rains"]
    path = tmp_path / "pairs.jsonl"
    path.write_text("".join(json.dumps({"translation": {"de": "x", "en": en}}) + "\n" for en in references))
    scores = scores_of(["the CAT sat on a", "it rains"], references, task="wmt14-de-en", data=str(path))
    expected = 100 * math.exp(1 - 8 / 7) * (6 / 7 * 4 / 5 * 2 / 3 * 1 / 2) ** (1 / 4)
    assert scores["metrics_by_seed"]["bleu"] == pytest.approx([expected, 100])
    assert headline(scores) == pytest.approx({"bleu": (expected + 100) / 2})


def test_the_headline_of_a_task_with_answers(tmp_path):
    (tmp_path / "sums.csv").write_text("question,answer\n1+1,2\n2+2,4\n")
    assert headline(scores_of(["2", "5"], task="numeric", data=str(tmp_path / "sums.csv"))) == {"pass@1": 0.5}
