# LangFlow's zero-shot perplexities, for a model trained on OpenWebText. As published, nothing separates
# documents. PTB, LM1B, PubMed and arXiv were script datasets, so they come from Parquet copies.
likelihood:
  ptb:
    data:
      path: ptb-text-only/ptb_text_only
      revision: refs/convert/parquet
      split: validation
      text: sentence
      detokenizer: ptb
    separate: false
  wikitext:
    data: {path: Salesforce/wikitext, name: wikitext-2-raw-v1, split: validation, detokenizer: wiki}
    separate: false
  lm1b:
    data: {path: dvruette/lm1b, split: test, detokenizer: lm1b}
    separate: false
  lambada:
    data: {path: EleutherAI/lambada_openai, name: default, split: test, detokenizer: lambada}
    separate: false
  ag-news:
    data: {path: fancyzhx/ag_news, split: test}
    separate: false
  pubmed:
    data: {path: ccdv/pubmed-summarization, name: document, split: validation, text: article, detokenizer: wiki+lm1b}
    separate: false
  arxiv:
    data: {path: ccdv/arxiv-summarization, name: document, split: validation, text: article, detokenizer: wiki+lm1b}
    separate: false
