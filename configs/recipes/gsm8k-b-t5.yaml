# The encoder comparison: gsm8k-b over T5-small, which also brings its own tokenizer.
extends: gsm8k-b
paper: null
encoder: {model: google-t5/t5-small, layer: null, latent_std: 0.2}
data: {tokenizer: null, tokenizer_revision: null}
