"""The inference engine behind `--model hf-shared`, which computes each shared prefix once.

A call goes through these modules:

- `backend`: the lm-eval model class, which falls back to `hf` if `support` rejects the model.
- `tokens`: tokenisation, with a cache for shared prefixes.
- `plan`: the scheduler, which packs the requests' prefix tree into batches, in plain integers.
- `sizing`: the number of tokens in a batch.
- `forward`: the model runner, which uses `cache` (the KV cache) and `attention`.
"""
