"""Whether frozen models can serve a recipe, judged from their configs and tokenizers alone."""

from flowlm.errors import FlowlmError
from flowlm.pretrained import Pretrained


def width_of(model: Pretrained) -> int:
    return model.config().get_text_config().hidden_size


def check_layer(model: Pretrained, key: str, layer: int | None, canvas: int) -> None:
    whole = model.config()
    config = whole.get_text_config()
    if whole.is_encoder_decoder or "t5" in whole.model_type:
        if key != "encoder.layer" or "t5" not in whole.model_type:
            raise FlowlmError(f"{key.split('.')[0]}: '{model.name}' is not a causal language model")
        if layer is not None:
            raise FlowlmError(f"{key}: a T5 encoder is read at its output; set {key}=null")
        return
    if (
        any("MaskedLM" in name for name in whole.architectures or ())
        or getattr(config, "use_bidirectional_attention", None) is True
    ):
        raise FlowlmError(
            f"'{model.name}' attends both ways, so prompts would leak their answers; use a causal model"
        )
    if layer is None or layer > config.num_hidden_layers:
        raise FlowlmError(
            f"{key} is {layer}, and '{model.name}' has the layers 1 to {config.num_hidden_layers}"
        )
    if canvas > (positions := getattr(config, "max_position_embeddings", canvas)):
        raise FlowlmError(f"data.canvas is {canvas}, past the {positions} positions of '{model.name}'")


def check_vocabularies(tokenizer: Pretrained, models: dict[str, Pretrained]) -> None:
    """One set of ids goes to every model. Tokens added after training may be known to only some."""
    ours = tokenizer.tokenizer()
    tokens = ours.get_vocab()
    for role, model in models.items():
        fits = len(ours) <= model.config().get_text_config().vocab_size
        if fits and model != tokenizer and model.has_tokenizer():
            theirs = model.tokenizer()
            added = ours.get_added_vocab().keys() | theirs.get_added_vocab().keys()
            their_tokens = theirs.get_vocab()
            unshared = tokens.keys() ^ their_tokens.keys()
            fits = unshared <= added and all(their_tokens.get(token, i) == i for token, i in tokens.items())
        if not fits:
            raise FlowlmError(
                f"the {role} '{model.name}' has another vocabulary than '{tokenizer.name}', whose ids "
                "it would be given; choose models of one family"
            )
