"""Small models of many kinds, and a loop that notes every number that training produces."""

import contextlib
import warnings
from collections import Counter
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import megasel
from megasel.recompute.capture.values import Rebuilder

AUTOCAST = partial(torch.autocast, "cpu", torch.bfloat16)
TEXT = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 96,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "attention_dropout": 0.1,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
IMAGE = {"image_size": 32, "num_labels": 5}
FAMILIES = {
    "llama": TEXT,
    "gpt2": {k: v for k, v in TEXT.items() if k not in ("head_dim", "num_key_value_heads")},
    "gpt_neox": {k: v for k, v in TEXT.items() if k != "head_dim"} | {"hidden_dropout": 0.1},
    "qwen3": TEXT,
    "gemma3_text": TEXT
    | {
        "sliding_window": 8,
        "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
    },
    "opt": {k: v for k, v in TEXT.items() if k != "head_dim"}
    | {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "mixtral": TEXT | {"num_local_experts": 4, "experts_implementation": "eager"},
    "bert": {k: v for k, v in TEXT.items() if k not in ("head_dim", "num_key_value_heads")},
    "t5": {
        "vocab_size": 96,
        "d_model": 32,
        "d_kv": 8,
        "d_ff": 96,
        "num_layers": 2,
        "num_heads": 4,
        "decoder_start_token_id": 0,
    },
    "vit": IMAGE
    | {
        "patch_size": 8,
        "hidden_size": 32,
        "intermediate_size": 96,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "hidden_dropout_prob": 0.1,
    },
    "resnet": IMAGE | {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 2]},
    "convnext": IMAGE
    | {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [2, 2], "drop_path_rate": 0.2},
}
LOADERS = {"bert": transformers.AutoModelForMaskedLM, "t5": transformers.AutoModelForSeq2SeqLM}


def family(name, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **FAMILIES[name] | changes)
    loader = LOADERS.get(name, transformers.AutoModelForCausalLM)
    if "image_size" in FAMILIES[name]:
        loader = transformers.AutoModelForImageClassification
    return loader.from_config(config).train()


def family_loss(model, length=24, rows=2, padded=False):
    config = getattr(model, "module", model).config
    if hasattr(config, "image_size"):
        return model(torch.randn(4, 3, 32, 32), labels=torch.randint(5, (4,))).loss
    tokens = torch.randint(3, config.vocab_size, (rows, length))
    mask = torch.ones_like(tokens)
    mask[0, length - 3 * padded :] = 0
    return model(input_ids=tokens, attention_mask=mask, labels=tokens).loss


class Block(nn.Module):
    """An MLP whose middle is `inner(block, hidden)`."""

    def __init__(self, inner):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)
        self.inner, self.calls, self.history = inner, 0, []
        self.register_buffer("mean", torch.zeros(64))
        self.frozen = nn.Parameter(torch.zeros(64), requires_grad=False)
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        self.calls += 1
        self.history.append(len(x))
        return x + self.down(F.gelu(self.inner(self, self.up(self.norm(x)))))


def stack(inner=lambda _, h: F.dropout(h.tanh(), 0.1), kind=Block):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 16), *(kind(inner) for _ in range(3)))


def stack_loss(model):
    return model(torch.randn(40, 16)).float().square().mean()


@contextlib.contextmanager
def counting_replays():
    """Yield a counter of how often each operator has been replayed, by its name."""
    replayed = Counter()
    replay = Rebuilder._replay

    def counted(rebuilder, op, *more):
        replayed[op.operator.name] += 1
        return replay(rebuilder, op, *more)

    with mock.patch.object(Rebuilder, "_replay", counted):
        yield replayed


@dataclass
class Trained:
    """What a run has produced. Two runs are equal if all their numbers have the same bits."""

    numbers: list
    handle: object
    warnings: list
    # By step: how many ops were replayed.
    replays: list

    def __eq__(self, other):
        pairs = zip(self.numbers, other.numbers, strict=True)
        return all(torch.equal(one, two) for one, two in pairs)

    @property
    def is_planned(self):
        """Whether the latest step had a plan, and really recomputed something unless all fit."""
        report = str(self.handle)
        if "saved" not in report or "first of its kind" in report:
            return False
        if " 0 B saved" in report:
            # Even a memory budget that fits everything recomputes in its first step.
            return "memory_budget" in report and self.replays[0] > 0
        return self.replays[-1] > 0


def train(model, loss_of, options=None, steps=4, step=None, context=contextlib.nullcontext):
    """Train with these `options` for megasel, or without megasel if they are None.

    If `step` is given, `step(model)` replaces the forward and the backward pass.
    """
    handle = None if options is None else megasel.selective_recompute(model, **options)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, 1e-2)
    numbers = []
    replays = []
    torch.manual_seed(1)
    np.random.seed(1)
    with warnings.catch_warnings(record=True) as caught, counting_replays() as replayed:
        warnings.simplefilter("always")
        for _ in range(steps):
            replayed.clear()
            if step:
                loss = step(model)
            else:
                with context():
                    loss = loss_of(model)
                loss.backward()
            replays.append(replayed.total())
            gradients = [weight.grad for weight in weights if weight.grad is not None]
            state = [loss, torch.get_rng_state(), *gradients, *model.buffers()]
            numbers += [getattr(t, "to_local", t.detach)().detach().clone() for t in state]
            optimizer.step()
            optimizer.zero_grad()
    said = [str(each.message) for each in caught if "megasel" in str(each.message)]
    return Trained(numbers, handle, said, replays)


def both(build, loss_of, options=None, **more):
    """Train without megasel and with it, check that the bits agree, and return the second run."""
    plain = train(build(), loss_of, None, **more)
    planned = train(build(), loss_of, {"verify": True, **(options or {})}, **more)
    assert planned == plain
    return planned
