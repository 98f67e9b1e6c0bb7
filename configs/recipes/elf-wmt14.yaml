# The original ELF-B on WMT14, German to English.
extends: [task/elf-conditional, data/wmt14-de-en, model/elf-b]
eval:
  main: {task: wmt14-de-en, cut_prompts_at: 64}
