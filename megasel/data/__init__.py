"""The way from the user's files to the samples that a trainer reads. Nothing here imports torch.

`corpus` is the entry point. It takes these steps:

1. `sources` works out what the data flags name, with `files` to find and read raw text.
2. `preprocess` tokenizes raw text into the `cache`, in the format of `indexed`.
3. `splits` divides the datasets into training, validation and test data. `held_out` keeps the
   three apart, by the digests that `passages` computes.
4. `sampling` cuts each split into samples and puts them in order.
"""
