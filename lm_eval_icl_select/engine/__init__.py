"""The inference engine behind `--model hf-shared`, which computes each shared prefix once.

A call goes through these modules:

- `backend`: the lm-eval model class. It falls back to `stock`, which is `hf` with a batch size.
- `trial`: the choice of a method, tested on the model and on its `twin`. `support` reads the
  model's config, and `subclasses` the overrides of `HFLM`.
- `encoding` and `tokens`: tokenisation, with a cache for shared prefixes and repeated choices.
- `sizing`: the number of tokens in a batch.
- The tree method: `plan` packs the requests' prefix tree into batches, in plain integers. `forward`
  runs them, with `cache` (the KV cache) and `attention`.
- The copy method: `copy_plan` and `copying` do the same two jobs.
- Generation: `generation` lists its modules.

`vllm_plan` plans the requests of the vLLM backends, which are in `backends/`.
"""
