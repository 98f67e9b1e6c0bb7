# XSum for ELF. Its authors did not release their preparation, so the bare templates are ours.
data:
  train: {path: EdinburghNLP/xsum, split: train, prompt: document, response: summary}
  tokenizer: google-t5/t5-small
  canvas: 1088
  max_prompt_tokens: 1024
  cut_prompts: true
  prompt_template: "{prompt}"
  response_template: " {response}"
  decontaminate: false
