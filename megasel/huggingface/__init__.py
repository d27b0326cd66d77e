"""Importing Hugging Face models, exporting checkpoints as such models, and sampling from them.

Both directions read the same tables. `families` lists the architectures, `settings` and
`expert_settings` map the keys of a config.json to flags, and `names` maps tensors to weights.
`equivalence` says whether two sets of flags are the same model, and `weight_files` reads and writes
the files of tensors.

An import finds the model's files (`hub`), takes flags from its config.json (`pretrained`), reads
its weights (`load`, `fused_experts`), and records where they came from (`origin`). An export
chooses an architecture (`architectures`), and writes the weights (`export`) and the other files
(`metadata`, `tokenizer`). `sample` generates text from a temporary export.
"""
