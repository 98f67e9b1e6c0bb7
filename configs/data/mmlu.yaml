# MMLU's auxiliary training set. ELF-REG's authors released neither their data nor their prompt, so this
# corpus is ours. To train on rationales, set `path` to a copy of the rows with a `rationale` column.
data:
  train:
    - path: cais/mmlu
      name: all
      split: auxiliary_train
      revision: c30699e8356da336a370243923dbaf21066bb9fe
      format: multiple_choice
  tokenizer: Qwen/Qwen3-Embedding-0.6B
  tokenizer_revision: 97b0c614be4d77ee51c0cef4e5f07c00f9eb65b3
  canvas: 1024
  max_prompt_tokens: 896
  prompt_template: "Question: {prompt}\nAnswer:"
  response_template: " {response}"
