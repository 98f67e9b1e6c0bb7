extends: [task/elf-reg-paper, data/gsm8k]
sampler: {nfe: 64, guidance: 3}
eval:
  main:
    task: gsm8k
    seeds: [42, 43, 44, 45, 46, 47, 48, 49, 50, 51, 52, 53, 54, 55, 56, 57]
    sweep: {nfe: [4, 8, 16, 32]}
    analysis: {seeds: [42, 43, 44, 45]} # every problem, to the end of the 512-NFE master grid
