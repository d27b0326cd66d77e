"""The way from the user's files to the samples that a trainer reads. Nothing here imports torch.

`corpus` is the entry point. It takes these steps:

1. `sources` works out what the data flags name, with `files` to find and read raw text.
2. `preprocess` tokenizes raw text into the `cache`, in the format of `indexed`.
3. `splits` divides the datasets into training, validation and test data. `held_out` keeps the
   three apart, by the digests that `passages` computes.
4. `sampling` cuts each split into samples and puts them in order.

Under --sft, `chat` reads and tokenizes conversations in steps 1 and 2, and packs them in step 4.

The package uses these terms:

- A *run* is one training from its first step to its last. It is made up of *jobs*, each of which
  resumes from the checkpoint of an earlier one.
- A *document* is one text. An indexed dataset stores it as one or more *sequences* of tokens.
- A *sample* is what the model trains on: seq_length + 1 tokens, cut from sequences end to end.
- A *blend* is the paths and weights that one data flag names.
- A *mix* is the training blend as a checkpoint records it, with how far each dataset has been read.
- The *earlier rules* are how megasel found and read raw text before checkpoint format 3.
"""
