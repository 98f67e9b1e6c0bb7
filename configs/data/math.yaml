# ELF-REG's MATH corpus.
data:
  train:
    - path: nvidia/OpenMathInstruct-2
      split: train_5M
      revision: 469216e3f46f4dacf476b382e192485ea51a143e
      where: {problem_source: [math, augmented_math]}
      format: boxed
      prompt: problem
      response: generated_solution
      answer: expected_answer
  tokenizer: Qwen/Qwen3-Embedding-0.6B
  tokenizer_revision: 97b0c614be4d77ee51c0cef4e5f07c00f9eb65b3
  canvas: 1024
  max_prompt_tokens: 256
  prompt_template: "Question: {prompt}\nStep-by-Step Answer:"
  response_template: " {response}"
  validation: {fraction: 0.1, max_rows: 1024}
