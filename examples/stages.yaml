validation: 5%
sources:
  web: short.corpus
  good: {path: good.corpus, max_laps: 2}
  long: long.corpus
  chat: {path: chat, packing: whole}
stages:
  - {name: main, tokens: 51_200, seq_len: 32, batch_tokens: 1024, weights: {web: 1}}
  - {name: anneal, tokens: 51_200, seq_len: 32, batch_tokens: 1024, weights: {web: 1, good: 3}}
  - {name: long, tokens: 51_200, seq_len: 128, batch_tokens: 1024, weights: {web: 1, long: 3}}
  - {name: chat, tokens: 51_200, seq_len: 128, batch_tokens: 1024, weights: {web: 1, chat: 3}}
