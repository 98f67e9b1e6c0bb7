extends: [task/elf-reg-paper, data/code]
train: {epochs: 12}
sampler: {nfe: 128, guidance: 2}
eval:
  main: {task: humaneval, seeds: &seeds [42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57], sweep: {nfe: [16]}}
  humaneval-plus: {task: humaneval-plus, seeds: *seeds}
  mbpp-378: {task: mbpp-378, seeds: *seeds, sweep: {nfe: [8]}}
  mbpp-500: {task: mbpp-500, seeds: *seeds}
