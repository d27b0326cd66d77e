"""Train a GPT: `torchrun pretrain_gpt.py FLAGS`. `--help` lists the flags."""

import sys

from megasel.pretrain import main

if __name__ == "__main__":
    sys.exit(main())
