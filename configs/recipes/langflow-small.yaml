# LangFlow on real text at a size that a laptop trains in minutes. For your own text files, set
# data.train=train.txt data.validation=valid.txt eval.main.data=valid.txt.
method: langflow
data:
  train: {path: Salesforce/wikitext, name: wikitext-2-raw-v1, split: train, detokenizer: wiki}
  validation:
    source: {path: Salesforce/wikitext, name: wikitext-2-raw-v1, split: validation, detokenizer: wiki}
    max_rows: 256
  tokenizer: google-bert/bert-base-uncased
  canvas: 32
  packing: {}
model: {width: 96, depth: 3, heads: 4, condition_width: 32, dropout: 0}
objective: {bias_ramp_steps: 100, gumbel_location: 2.6, gumbel_entropy: 6.5}
optimizer:
  {lr: 0.006, warmup_steps: 50, decay_fraction: 0.5, newton_schulz_in_bf16: true, ema: [0.98], ema_warmup: count}
train: {steps: 1000, global_batch: 32, micro_batch: 32, validate_every: 250, loader_threads: 1}
sampler: {nfe: 32}
eval:
  main:
    task: gen-ppl
    data: {path: Salesforce/wikitext, name: wikitext-2-raw-v1, split: validation, detokenizer: wiki}
    real_tokenizer: google-bert/bert-base-uncased
    scorer: openai-community/gpt2
    limit: 64
likelihood:
  validation: {limit: 64, steps: 24}
