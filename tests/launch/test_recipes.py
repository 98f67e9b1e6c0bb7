import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from flowlm.errors import FlowlmError
from flowlm_launch.recipe import load_recipe
from flowlm_launch.recipe_files import shipped

NAMES = sorted(path.stem for path in (shipped("configs") / "recipes").glob("*.yaml"))


@pytest.mark.parametrize("name", NAMES)
def test_a_shipped_recipe_survives_being_written_out(name, tmp_path):
    recipe = load_recipe(name)
    (tmp_path / "config.yaml").write_text(recipe.to_yaml())
    assert load_recipe(str(tmp_path / "config.yaml")) == recipe


def test_the_paper_s_settings():
    gsm8k, math, code = (load_recipe(f"{task}-l-reg") for task in ("gsm8k", "math", "code"))
    assert (gsm8k.model.mlp_width, gsm8k.repa.depth, gsm8k.train.epochs, gsm8k.sampler.nfe) == (
        3413,
        8,
        12,
        64,
    )
    assert (math.init.recipe, math.init.epoch, math.init.ema) == ("gsm8k-l-reg", 7.5, 0.999)
    assert math.init.epoch in gsm8k.train.keep_epochs
    steps = 12 * 5352
    assert [code.repa.is_on(step, steps) for step in (8 * 5352 - 1, 8 * 5352)] == [True, False]
    assert not any(recipe.model.restrict_vocabulary for recipe in (gsm8k, math, code))


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.text(max_size=12))
def test_text_in_an_override_stays_text(tmp_path_factory, text):
    template = text + "{prompt}" + text
    recipe = load_recipe("smoke", [f"data.prompt_template={template}"])
    path = tmp_path_factory.getbasetemp() / "written.yaml"
    path.write_text(recipe.to_yaml(), encoding="utf-8")
    assert recipe.data.prompt_template == load_recipe(str(path)).data.prompt_template == template


def test_overrides_and_extends(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: smoke\noptimizer: {lr: 1e-3}\n")
    (tmp_path / "mine.yaml").write_bytes(
        "\ufeffextends: [base.yaml, model/elf-b]\r\n\r\ndata:\r\n  train: {path: a.csv}\r\n".encode()
    )
    recipe = load_recipe(str(tmp_path / "mine.yaml"), ["output=007", "eval.main=null", "optimizer.ema=[0.5]"])
    assert (recipe.optimizer.lr, recipe.optimizer.ema, recipe.model.width, recipe.eval) == (
        0.001,
        [0.5],
        768,
        {},
    )
    assert recipe.output.endswith("/007")
    assert recipe.data.train.limit is None  # smoke's limit belonged to smoke's table
    assert load_recipe("gsm8k-b", ["data.train.1.limit=9"]).data.train[1].limit == 9


def test_a_key_drops_the_inherited_one_that_would_overrule_it(tmp_path):
    (tmp_path / "mine.yaml").write_text("extends: smoke\ntrain: {epochs: 3}\n")
    for recipe in (load_recipe(str(tmp_path / "mine.yaml")), load_recipe("smoke", ["train.epochs=3"])):
        assert recipe.train.total_steps(100) == 30
    assert load_recipe("smoke", ["train.steps=5", "train.epochs=3"]).train.total_steps(100) == 5
    assert load_recipe("gsm8k-b", ["data.tokenizer=mine"]).data.tokenizer_revision is None


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: smoke\nseed: 1\nseed: 2\n", "line 3: the key 'seed' appears twice"),
        ("extends: bad.yaml\n", "extends itself"),
        ("extends: smok\n", "did you mean 'smoke'"),
        ("train: [1,\n", "line 2"),
        ("- a list\n", "must hold a mapping"),
        ("seed: !!python/object/apply:os.getpid []\n", "could not determine a constructor"),
        ("train: {steps: 1}\n", "'data' is required"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(FlowlmError, match=message):
        load_recipe(str(tmp_path / "bad.yaml"))
