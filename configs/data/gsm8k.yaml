# ELF-REG's GSM8K corpus. GSM8K's own training split is not a source.
data:
  train:
    - path: nvidia/OpenMathInstruct-2
      split: train
      revision: 469216e3f46f4dacf476b382e192485ea51a143e
      where: {problem_source: [gsm8k, augmented_gsm8k]}
      format: numeric
      prompt: problem
      response: generated_solution
      answer: expected_answer
    - path: meta-math/MetaMathQA
      split: train
      revision: aa4f34d3d2d3231299b5b03d9b3e5a20da45aa18
      where: {type: GSM*}
      format: numeric
      prompt: query
      response: response
      origin: original_question
  tokenizer: Qwen/Qwen3-Embedding-0.6B
  tokenizer_revision: 97b0c614be4d77ee51c0cef4e5f07c00f9eb65b3
  canvas: 1024
  max_prompt_tokens: 256
  prompt_template: "Question: {prompt}\nAnswer:"
  response_template: " {response}"
  validation: {fraction: 0.1, max_rows: 1024}
