"""An exported prompt in an application. Nothing here imports lm-eval, datasets or torch.

- `prompt`: `load_prompt`, and the object that it returns.
- `prompt_file`: the JSON file that `export --format prompt` writes.
- `rows` reads a new row, `templates` renders it, and `turns` joins it to the examples.
- `pool` retrieves its examples, with the vectors in `pool_encoder`.
"""
