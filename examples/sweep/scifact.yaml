# yaml-language-server: $schema=../../docs/sweep.schema.json
# Elsewhere, pass `--dataset beir/scifact`, which downloads it.
dataset: ../../../shared/data/scifact
metrics: [ndcg@10, recall@10, recall@100]

stages:
  # The first four are set up as in the published figures: rank-bm25, and the text without its title.
  okapi: {type: bm25, library: rank-bm25, fields: text}
  dense: {type: dense, model: sentence-transformers/all-MiniLM-L6-v2, fields: text}
  rrf: {type: rrf}
  rerank: {type: cross_encoder, model: cross-encoder/ms-marco-MiniLM-L6-v2, fields: text, depth: 100}
  bm25: {type: bm25}

pipelines:
  - [okapi]
  - [dense]
  - [[okapi, dense], rrf]
  - [okapi, rerank]
  - [bm25]
  - [[bm25, dense], rrf]
