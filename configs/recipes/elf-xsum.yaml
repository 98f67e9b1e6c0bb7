# The original ELF-B on XSum.
extends: [task/elf-conditional, data/xsum, model/elf-b]
eval:
  main: {task: xsum, cut_prompts_at: 1024}
