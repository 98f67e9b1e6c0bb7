# LangFlow on OpenWebText, with the zero-shot corpora.
extends: [task/langflow-paper, data/openwebtext, task/zero-shot]
sampler: {nfe: 1024}
eval:
  main:
    task: gen-ppl
    data: {path: Skylion007/openwebtext, split: train, last: 100000}
    sweep: {nfe: [64, 128, 256, 512]}
likelihood:
  validation: {}
