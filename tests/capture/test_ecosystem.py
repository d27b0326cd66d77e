"""Where people work: Trainer, LoRA, accumulation, evaluation, DDP and FSDP2."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import megasel
from tests.capture.models import both, family, family_loss
from tests.ranks import on_ranks


def trainer_run(folder, options):
    model = family("llama")
    handle = options and megasel.selective_recompute(model, **options)
    rows = [torch.randint(3, 96, (length,)).tolist() for length in range(16, 40)]

    def pad(batch):
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in batch], True)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens}

    arguments = transformers.TrainingArguments(
        folder,
        max_steps=5,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=3,
        logging_steps=1,
        use_cpu=True,
        bf16=True,
        remove_unused_columns=False,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, arguments, pad, rows, rows[:4])
    trainer.train()
    keys = ("loss", "grad_norm", "eval_loss")
    return [row.get(key) for row in trainer.state.log_history for key in keys], str(handle)


@pytest.mark.parametrize("options", [{"activation_budget": 0.4}, {"memory_budget": "auto"}])
def test_transformers_trainer(tmp_path, options):
    pytest.importorskip("accelerate")
    (plain, _), (planned, report) = (trainer_run(tmp_path, each) for each in (None, options))
    assert planned == plain
    assert "saved" in report


@pytest.mark.parametrize("layers", [None, [1, 2]])
def test_lora_on_frozen_weights(layers):
    peft = pytest.importorskip("peft")

    def build():
        config = peft.LoraConfig(r=4, lora_dropout=0.1, layers_to_transform=layers)
        return peft.get_peft_model(family("llama"), config).train()

    planned = both(build, family_loss)
    assert planned.is_planned
    assert "self_attn.q_proj.lora_" in str(planned.handle)


@pytest.mark.parametrize("options", [{}, {"memory_budget": "auto"}])
def test_accumulation_with_evaluation_and_generation_between_steps(options):
    def step(model):
        for _ in range(3):
            family_loss(model).backward()
        model.eval()
        with torch.inference_mode():
            loss = family_loss(model)
        tokens = model.generate(torch.tensor([[3, 4]]), max_new_tokens=3, do_sample=True)
        model.train()
        return loss.clone() + tokens.sum()

    assert both(partial(family, "llama"), None, options, step=step).is_planned


def test_the_report_names_modules_bytes_and_time():
    report = str(both(partial(family, "llama", attention_dropout=0.0), family_loss).handle)
    assert "megasel: 3 blocks, activation_budget=0.4" in report
    for words in ("model.layers.0", "mlp.act_fn", "silu", "KiB saved (6", "Recomputing takes"):
        assert words in report


def ddp():
    return DistributedDataParallel(family("llama"))


def fsdp(dtype=None):
    model = family("llama")
    for module in (*model.model.layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(dtype))
    return model


def on_two_ranks():
    dist.init_process_group("gloo")
    loss_of = partial(family_loss, length=20 + 4 * dist.get_rank())
    builds = ddp, fsdp, partial(fsdp, torch.bfloat16)
    budgets = {}, {"memory_budget": "auto"}
    return [both(build, loss_of, options).is_planned for build in builds for options in budgets]


def test_ddp_and_fsdp2():
    assert on_ranks(2, on_two_ranks) == [[True] * 6] * 2
