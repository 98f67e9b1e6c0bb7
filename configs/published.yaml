# Published figures, by the recipe that reproduces them; a recipe's `paper` key names one entry.
# `percent` maps NFE to the figure. Left out: metric pass@1, 16 seeds, the task's headline rule, early-stop.

gsm8k-b:
  model: ELF-B
  citation: &elf-reg "Li et al., ELF-REG, arXiv:2609.29102v3"
  scores:
    - {task: gsm8k, percent: {64: 37.71}, source: Table 2}
  trajectory:
    nfe: 64
    source: Table 11
    figures:
      {samples: 5276, answer_agreement: 0.8027, response_agreement: 0.0146,
       incorrect_to_correct: 79, correct_to_incorrect: 78}

gsm8k-b-reg:
  model: ELF-REG-B
  citation: *elf-reg
  scores:
    - {task: gsm8k, percent: {4: 11.82, 8: 26.20, 16: 34.42, 32: 37.15, 64: 38.11}, source: Table 6}
    - task: gsm8k
      sampler: &full-span {early_stop: false, grid: logit_normal, renoise: false}
      percent: {4: 7.25, 8: 15.75, 16: 25.27, 32: 30.95, 64: 34.19}
      source: Table 6
  trajectory:
    nfe: 64
    source: Table 11
    figures:
      {samples: 5276, answer_agreement: 0.8711, response_agreement: 0.0861,
       incorrect_to_correct: 70, correct_to_incorrect: 36}

gsm8k-l:
  model: ELF-L
  citation: *elf-reg
  gpu_hours: 347.9
  scores:
    - {task: gsm8k, percent: {64: 51.85}, source: Table 2}

gsm8k-l-reg:
  model: ELF-REG-L
  citation: *elf-reg
  gpu_hours: 333.9
  scores:
    - {task: gsm8k, percent: {16: 52.89, 32: 55.04, 64: 55.96}, source: "Tables 2, 14"}
    - task: gsm8k
      sampler: &renoise {early_stop: true, grid: power, renoise: true}
      percent: {64: 60.37}
      seeds: 4
      source: Table 4
    - task: gsm8k
      sampler: {early_stop: true, grid: power, renoise: false}
      percent: {64: 56.94}
      seeds: 4
      source: Table 30
    - task: gsm8k
      sampler: {early_stop: true, grid: logit_normal, renoise: true}
      percent: {64: 60.01}
      seeds: 4
      source: Table 30
    - {task: gsm8k, metric: pass@4, percent: {64: 72.48}, seeds: 4, source: Table 24}
    - {task: gsm8k, metric: pass@4, sampler: *renoise, percent: {64: 71.11}, seeds: 4, source: Table 24}

math-l:
  model: ELF-L
  citation: *elf-reg
  overrides: &cut [eval.main.cut_prompts_at=256]
  caveat: &math The published scores cut prompts at 256 tokens; ours do so only with cut_prompts_at=256.
    The published GPU-hours are left out, since they include the training on GSM8K.
  scores:
    - {task: math500, percent: {128: 10.55}, source: Table 2}
    - {task: math500, metric: pass@16, percent: {64: 44.00}, source: "Tables 3, 17, 18"}

math-l-reg:
  model: ELF-REG-L
  citation: *elf-reg
  overrides: *cut
  caveat: *math
  scores:
    - {task: math500, percent: {128: 13.39}, source: Table 2}
    - {task: math500, metric: pass@16, percent: {64: 52.20}, source: "Tables 3, 17, 18"}
    - {task: math500, sampler: *renoise, percent: {128: 20.15}, seeds: 4, source: Table 4}

code-l:
  model: ELF-L
  citation: *elf-reg
  gpu_hours: 317.3
  scores:
    - {task: humaneval, percent: {128: 19.66}, source: Table 1}
    - {task: humaneval-plus, percent: {128: 18.75}, source: Table 1}
    - {task: mbpp-378, percent: {128: 26.75}, source: Table 1}
    - {task: mbpp-500, percent: {128: 17.19}, source: Table 1}
    - {task: mbpp-500, metric: pass@10, percent: {128: 40.50}, source: "Tables 3, 17, 18"}

code-l-reg:
  model: ELF-REG-L
  citation: *elf-reg
  gpu_hours: 407.9
  scores:
    - {task: humaneval, percent: {128: 22.56}, source: Table 1}
    - {task: humaneval-plus, percent: {128: 21.46}, source: Table 1}
    - {task: mbpp-378, percent: {128: 28.92}, source: Table 1}
    - {task: mbpp-500, percent: {128: 19.10}, source: Table 1}
    - {task: humaneval, rule: no-alias, percent: {128: 22.26}, source: Table 15}
    - {task: humaneval-plus, rule: no-alias, percent: {128: 21.15}, source: Table 15}
    - {task: mbpp-378, rule: no-alias, percent: {128: 24.21}, source: Table 15}
    - {task: mbpp-500, rule: no-alias, percent: {128: 15.95}, source: Table 15}
    - {task: humaneval, metric: pass@10, percent: {16: 41.21}, source: "Tables 3, 17, 18"}
    - {task: mbpp-378, metric: pass@10, percent: {8: 46.39}, source: "Tables 3, 17, 18"}
    - {task: mbpp-500, metric: pass@10, percent: {128: 39.92}, source: "Tables 3, 17, 18"}
    - {task: humaneval, sampler: *renoise, percent: {128: 33.08}, seeds: 4, source: Table 4}
    - {task: mbpp-378, sampler: *renoise, percent: {128: 38.76}, seeds: 4, source: Table 4}

mmlu-b:
  model: ELF-B
  citation: *elf-reg
  caveat: &mmlu The paper's MMLU corpus and prompt are not published, so this recipe uses its own.
  gpu_hours: 10.9
  scores:
    - {task: mmlu, sampler: *full-span, percent: {64: 45.34}, source: "Tables 21, 22"}

mmlu-b-reg:
  model: ELF-REG-B
  citation: *elf-reg
  caveat: *mmlu
  gpu_hours: 16.7
  scores:
    - {task: mmlu, sampler: *full-span, percent: {64: 46.71}, source: "Tables 21, 22"}
