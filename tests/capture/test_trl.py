"""TRL's trainers, which by default use bf16 and turn transformers' checkpointing on."""

import json
import random
import runpy
import sys

import pytest
import tokenizers
import transformers

from tests.capture.models import counting_replays, family
from tests.capture.test_ecosystem import (
    check_both_budgets,
    fresh_accelerate,  # noqa: F401
    logged_by,
)
from tests.ranks import ROOT

datasets = pytest.importorskip("datasets")
peft = pytest.importorskip("peft")
trl = pytest.importorskip("trl")

WORDS = [f"w{number}" for number in range(90)]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }} {{ message.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}assistant {% endif %}"
)
# Only what the CPU and a short run need.
SHORT_RUN = {"use_cpu": True, "max_steps": 3, "logging_steps": 1, "disable_tqdm": True}


def tokenizer():
    names = ["<pad>", "<bos>", "<eos>", "<unk>", "user", "assistant", *WORDS]
    vocabulary = {name: number for number, name in enumerate(names)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        chat_template=TEMPLATE,
    )


def rows(**columns):
    """Each column holds a conversation, with a turn of random words for each of its roles."""
    draw = random.Random(0)

    def turn(role):
        return {"role": role, "content": " ".join(draw.choices(WORDS, k=draw.randint(8, 10)))}

    return [{name: [*map(turn, roles)] for name, roles in columns.items()} for _ in range(24)]


def sft(model, folder, **more):
    data = datasets.Dataset.from_list(rows(messages=["user", "assistant"]))
    settings = trl.SFTConfig(folder, **SHORT_RUN)
    return trl.SFTTrainer(model, settings, train_dataset=data, processing_class=tokenizer(), **more)


def dpo(model, folder, **more):
    pairs = rows(prompt=["user"], chosen=["assistant"], rejected=["assistant"])
    has_adapter = more or isinstance(model, peft.PeftModel)
    return trl.DPOTrainer(
        model,
        # With an adapter, the reference is the same model with the adapter turned off.
        ref_model=None if has_adapter else family("llama"),
        args=trl.DPOConfig(folder, **SHORT_RUN),
        train_dataset=datasets.Dataset.from_list(pairs),
        processing_class=tokenizer(),
        **more,
    )


def count_ones(completions, **_):
    return [float(completion[0]["content"].count("1")) for completion in completions]


def grpo(model, folder, **more):
    return trl.GRPOTrainer(
        model,
        reward_funcs=count_ones,
        args=trl.GRPOConfig(folder, max_completion_length=8, **SHORT_RUN),
        train_dataset=datasets.Dataset.from_list(rows(prompt=["user"])),
        processing_class=tokenizer(),
        **more,
    )


@pytest.mark.parametrize(
    ("make_trainer", "adapter", "moment"),
    [
        (sft, None, "first"),
        (sft, None, "last"),
        (sft, "by the trainer", "first"),
        (sft, "by the trainer", "last"),
        (sft, "by the user", "after peft"),
        (dpo, None, "first"),
        (dpo, "by the trainer", "last"),
        (dpo, "by the user", "first"),
        (grpo, None, "first"),
        (grpo, "by the trainer", "last"),
    ],
)
def test_a_trainer_at_its_defaults(tmp_path, make_trainer, adapter, moment):
    """megasel is called on the bare model, on peft's, or last on the one that the trainer has."""

    def train(run):
        model = run.model()
        lora = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM")
        if moment == "first":
            run.call_megasel(model)
        if adapter == "by the user":
            model = peft.get_peft_model(model, lora)
        if moment == "after peft":
            run.call_megasel(model)
        more = {"peft_config": lora} if adapter == "by the trainer" else {}
        trainer = make_trainer(model, str(tmp_path), **more)
        assert trainer.args.gradient_checkpointing
        if moment == "last":
            run.call_megasel(trainer.model)
        trainer.train()
        return logged_by(trainer), trainer.model

    check_both_budgets(train)


def test_the_lora_example(tmp_path, monkeypatch, capsys):
    family("llama", use_cache=True).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    lines = map(json.dumps, rows(messages=["user", "assistant"]))
    (tmp_path / "chats.jsonl").write_text("\n".join(lines))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def adapter_under(budget):
        flags = f"chats.jsonl --model model --steps 3 --memory-budget {budget} --output {budget}"
        monkeypatch.setattr(sys, "argv", ["lora_chat.py", *flags.split()])
        if handle := runpy.run_path(str(ROOT / "examples/lora_chat.py"))["recompute"]:
            handle.remove()
        return (tmp_path / budget / "adapter_model.safetensors").read_bytes()

    with counting_replays() as replayed:
        assert adapter_under("auto") == adapter_under("none")
    assert replayed, "the first step recomputes under any budget"
    assert "The measured peak is" in capsys.readouterr().out
