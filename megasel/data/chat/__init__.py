"""The way from files of conversations to samples with a loss on the assistant's turns.

1. `reader` reads the rows of any file format, and `layouts` makes a `Conversation` of each,
   with `tools` for its tools and `values` for what a table has done to its fields.
2. `template` runs the model's chat template, and `turns` finds the assistant's text in its output.
3. `encoder` tokenizes that text and labels the tokens, and `preprocess` writes the dataset.
4. `packs` puts whole conversations together into samples.

A conversation is one document of the dataset. It is usually one sequence. It is several if the
template rewrites earlier turns, since each answer must follow the prompt that inference gives it.
"""
