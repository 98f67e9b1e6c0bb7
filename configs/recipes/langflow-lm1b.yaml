# LangFlow on One Billion Words.
extends: [task/langflow-paper, data/lm1b]
sampler: {nfe: 128}
eval:
  main:
    task: gen-ppl
    data: {path: dvruette/lm1b, split: test, detokenizer: lm1b}
    real_tokenizer: google-bert/bert-base-uncased
    sweep: {nfe: [16, 32, 64]}
likelihood:
  validation: {batch: 64}
