# ELF-REG's Python corpus. As published, a judge's scores select the rows, and unit-test results do not.
data:
  train:
    - path: nvidia/OpenCodeInstruct
      name: train
      split: train
      revision: 8f3ba5bafe4d6e8db46082cf7ae6741bc370604d
      at_least:
        llm_judgement.requirement_conformance: 4
        llm_judgement.logical_correctness: 4
        llm_judgement.edge_case_consideration: 4
      format: python
      prompt: input
      response: output
  tokenizer: Qwen/Qwen3-Embedding-0.6B
  tokenizer_revision: 97b0c614be4d77ee51c0cef4e5f07c00f9eb65b3
  canvas: 1024
  max_prompt_tokens: 512
  prompt_template: "Write a complete Python solution. Return only code.\n\n{prompt}\n\nPython solution:\n"
  response_template: "{response}"
  group_similar: false
  deduplicate: true
