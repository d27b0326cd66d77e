"""Where people work: Trainer, peft, Lightning, accelerate, DDP, FSDP2 and tensor parallelism."""

import contextlib
import re
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import megasel
from megasel.sizes import parse_size
from tests.capture.models import both, counting_replays, family, family_loss, stack
from tests.ranks import on_ranks

# What a tight memory budget has beyond the smallest, for batches that are longer than the first.
SPARE_BYTES = 200_000


class TrainingRun:
    """One training run of a Llama, under a budget or without megasel."""

    def __init__(self, **budget):
        self.budget, self.handle, self.calls = budget, None, Counter()

    def model(self, **changes):
        """It has use_cache=True, as models ship, and counts how often its parts run."""
        model = family("llama", use_cache=True, **changes)
        parts = {"model": model.model.norm}
        parts |= {number: layer.input_layernorm for number, layer in enumerate(model.model.layers)}
        for name, part in parts.items():
            part.register_forward_pre_hook(lambda *_, name=name: self.calls.update([name]))
        return model

    def call_megasel(self, model):
        if self.budget:
            self.handle = megasel.selective_recompute(model, verify=True, **self.budget)
        return model

    def run(self, train):
        """`train(run)` returns what it logged and the model. Keeps no tensor of the run."""
        try:
            with counting_replays() as self.replayed:
                self.logged, model = train(self)
            self.report = str(self.handle)
            local = (getattr(each, "to_local", each.detach)() for each in model.parameters())
            self.weights = [
                each.detach().flatten().view(torch.uint8).numpy().tobytes() for each in local
            ]
        finally:
            if self.handle:
                self.handle.remove()
            self.handle = None
        return self


def tight_memory_budget(train):
    """A little more than the budget that megasel names when it refuses one."""
    with pytest.raises(ValueError, match="cannot be met") as refusal:
        TrainingRun(memory_budget="1KiB").run(train)
    named = re.findall(r"(?:that can is|up to) (\S+B)", str(refusal.value))
    return max(map(parse_size, named)) + SPARE_BYTES


def check_both_budgets(train):
    """Under each kind of budget, `train` must save memory and change nothing else."""
    budgets = {"activation_budget": 0.4}, {"memory_budget": tight_memory_budget(train)}
    runs = [TrainingRun(**budget).run(train) for budget in budgets]
    # It comes last, so that it fills no cache for the others, such as DTensor's.
    plain = TrainingRun().run(train)
    assert plain.logged
    for run in runs:
        assert run.logged == plain.logged, run.budget
        assert run.weights == plain.weights, run.budget
        assert run.replayed, "nothing was recomputed"
        assert set(run.calls.values()) == {plain.calls["model"]}, "a block ran again"
        assert int(re.search(r"saved \((\d+)%\)", run.report)[1]) >= 20, run.report
        assert "first of its kind" not in run.report


def logged_by(trainer):
    keys = ("loss", "grad_norm", "eval_loss", "reward")
    return [row[key] for row in trainer.state.log_history for key in keys if key in row]


def batches(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return list(torch.randint(3, 96, (count, 2, 48), generator=generator))


@pytest.mark.parametrize("checkpointing", [None, "before the call", "reentrant", "non-reentrant"])
def test_transformers_trainer(tmp_path, checkpointing):
    pytest.importorskip("accelerate")

    def pad(batch):
        tokens = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in batch], True)
        return {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": tokens}

    def train(run):
        model = run.model()
        if checkpointing == "before the call":
            model.gradient_checkpointing_enable()
        run.call_megasel(model)
        rows = [torch.randint(3, 96, (length,)).tolist() for length in [44, 46, 48] * 4]
        arguments = transformers.TrainingArguments(
            tmp_path,
            max_steps=3,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            gradient_checkpointing=checkpointing in ("reentrant", "non-reentrant"),
            gradient_checkpointing_kwargs={"use_reentrant": checkpointing == "reentrant"},
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            logging_steps=1,
            use_cpu=True,
            bf16=True,
            remove_unused_columns=False,
            disable_tqdm=True,
        )
        trainer = transformers.Trainer(model, arguments, pad, rows, rows[:4])
        trainer.train()
        return logged_by(trainer), model

    check_both_budgets(train)


@pytest.mark.parametrize("is_on_first", [True, False])
def test_remove_gives_checkpointing_back(is_on_first):
    run = TrainingRun(activation_budget=0.4)
    model = run.model()
    if is_on_first:
        model.gradient_checkpointing_enable()
    run.call_megasel(model)
    if not is_on_first:
        model.gradient_checkpointing_enable()
    family_loss(model).backward()
    assert run.calls == {"model": 1, 0: 1, 1: 1, 2: 1}

    run.handle.remove()
    run.calls.clear()
    family_loss(model).backward()
    assert run.calls == {"model": 1, 0: 2, 1: 2, 2: 2}


@pytest.mark.parametrize("moment", ["before peft", "after peft"])
def test_peft(moment):
    peft = pytest.importorskip("peft")

    def train(run):
        model = run.model()
        if moment == "before peft":
            run.call_megasel(model)
        config = peft.LoraConfig(r=4, lora_dropout=0.1, target_modules="all-linear")
        model = peft.get_peft_model(model, config).train()
        if moment == "after peft":
            run.call_megasel(model)
        return plain_loop(model, batches(4)), model

    check_both_budgets(train)


@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
def test_lightning(tmp_path, precision):
    lightning = pytest.importorskip("lightning")

    class LanguageModel(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model, self.losses = model, []

        def training_step(self, tokens):
            loss = self.model(tokens, labels=tokens).loss
            self.losses.append(loss.item())
            return loss

        def validation_step(self, tokens):
            self.training_step(tokens)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-2)

    def train(run):
        module = run.call_megasel(LanguageModel(run.model()))
        trainer = lightning.Trainer(
            accelerator="cpu",
            precision=precision,
            max_epochs=2,
            accumulate_grad_batches=2,
            gradient_clip_val=1.0,
            default_root_dir=tmp_path,
            logger=False,
            enable_progress_bar=False,
        )
        loader = partial(torch.utils.data.DataLoader, batch_size=None)
        trainer.fit(module, loader(batches(4)), loader(batches(1, seed=1)))
        # The checkpoint loads into a model that megasel has never seen.
        saved = trainer.checkpoint_callback.best_model_path
        return module.losses, LanguageModel.load_from_checkpoint(saved, model=family("llama"))

    check_both_budgets(train)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    """accelerate keeps its precision and its device in a state that the whole process shares."""
    yield
    with contextlib.suppress(ImportError):
        from accelerate.state import AcceleratorState

        AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("precision", ["no", "bf16"])
@pytest.mark.parametrize("moment", ["before prepare", "after prepare"])
def test_accelerate_with_accumulation(moment, precision):
    accelerate = pytest.importorskip("accelerate")

    def train(run):
        accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision=precision, gradient_accumulation_steps=2
        )
        model, losses = run.model(), []
        if moment == "before prepare":
            run.call_megasel(model)
        model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), 1e-2))
        if moment == "after prepare":
            run.call_megasel(model)
        for tokens in batches(6):
            with accelerator.accumulate(model):
                loss = model(tokens, labels=tokens).loss
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        return losses, accelerator.unwrap_model(model, keep_fp32_wrapper=False)

    check_both_budgets(train)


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


def plain_loop(model, data, accumulating=None):
    """Returns the losses. With `accumulating`, every other batch runs in that context."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2, foreach=False), []
    for number, tokens in enumerate(data):
        is_update = accumulating is None or number % 2
        with contextlib.nullcontext() if is_update else accumulating():
            loss = model(tokens, labels=tokens).loss
            loss.backward()
        losses.append(loss.item())
        if is_update:
            optimizer.step()
            optimizer.zero_grad()
    return losses


def ddp(model, **options):
    if options.get("find_unused_parameters"):
        for layer in model.model.layers:
            layer.unused = torch.nn.Linear(4, 4)
    return DistributedDataParallel(model, **options)


def fsdp(model, dtype=None, inner=()):
    """`inner` names the parts of each block that are sharded on their own."""
    layers = model.model.layers
    parts = [layer.get_submodule(name) for layer in layers for name in inner]
    for module in (*parts, *layers, model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(dtype))
    return model


def tensor_parallel(model):
    mesh = init_device_mesh("cpu", (2,))
    columns = (
        "self_attn.q_proj",
        "self_attn.k_proj",
        "self_attn.v_proj",
        "mlp.gate_proj",
        "mlp.up_proj",
    )
    plan = {name: ColwiseParallel() for name in columns}
    plan |= {name: RowwiseParallel() for name in ("self_attn.o_proj", "mlp.down_proj")}
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


LAYOUTS = {
    "ddp": ddp,
    "ddp, no_sync": ddp,
    "ddp, static_graph": partial(ddp, static_graph=True),
    "ddp, find_unused_parameters": partial(ddp, find_unused_parameters=True),
    "fsdp2": fsdp,
    "fsdp2, bf16": partial(fsdp, dtype=torch.bfloat16),
    "fsdp2, nested": partial(fsdp, inner=("self_attn", "mlp")),
    "tensor parallel": tensor_parallel,
}


def check_layout(layout, moment):
    dist.init_process_group("gloo")

    def train(run):
        model = run.model()
        if moment == "before wrapping":
            run.call_megasel(model)
        model = LAYOUTS[layout](model)
        if moment == "after wrapping":
            run.call_megasel(model)
        data = batches(4)
        if layout != "tensor parallel":
            # The ranks get other tokens and other lengths, and so other plans.
            data = [each[:, 4 * dist.get_rank() :] for each in batches(4, seed=dist.get_rank())]
        return plain_loop(model, data, model.no_sync if "no_sync" in layout else None), model

    check_both_budgets(train)


@pytest.mark.parametrize(
    ("layout", "moment"),
    [(layout, "after wrapping") for layout in LAYOUTS]
    + [(layout, "before wrapping") for layout in ("ddp", "fsdp2, nested", "tensor parallel")],
)
def test_two_ranks(layout, moment):
    on_ranks(2, check_layout, layout, moment)


class SumOverRanks(torch.autograd.Function):
    """As in Megatron's tensor parallelism."""

    @staticmethod
    def forward(_context, hidden):
        total = hidden.clone()
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(_context, gradient):
        return gradient


def sum_later(hidden):
    work = dist.all_reduce(hidden, async_op=True)
    work.wait()


def pass_on(hidden):
    return dist.recv(hidden, 0) if dist.get_rank() else dist.send(hidden, 1)


def in_place(collective, _block, hidden):
    hidden = 2 * hidden
    collective(hidden.detach())
    return hidden


def check_collectives():
    dist.init_process_group("gloo")
    collectives = dist.all_reduce, sum_later, partial(dist.broadcast, src=0), pass_on
    middles = [partial(in_place, collective) for collective in collectives]
    middles.append(lambda _, hidden: SumOverRanks.apply(hidden))

    def loss_of(model):
        return model(torch.randn(40, 16) + dist.get_rank()).square().mean()

    for middle in middles:
        options = {"activation_budget": 0.65, "verify": False}
        assert both(partial(stack, middle), loss_of, options).is_planned


def test_what_a_block_receives_from_another_rank_is_kept():
    """The schemas of these collectives do not say that they write their argument."""
    on_ranks(2, check_collectives)
