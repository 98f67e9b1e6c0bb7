# WMT14 German to English for ELF. Its authors did not release their preparation, so the bare templates are
# ours. Long rows are dropped, since a cut sentence no longer says what its translation does.
data:
  train: {path: wmt/wmt14, name: de-en, split: train, prompt: translation.de, response: translation.en}
  tokenizer: google-t5/t5-small
  canvas: 128
  max_prompt_tokens: 64
  prompt_template: "{prompt}"
  response_template: " {response}"
  decontaminate: false
