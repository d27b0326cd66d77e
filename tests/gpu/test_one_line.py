"""`selective_recompute` on CUDA, by the allocator's account. Each run has a process of its own."""

import gc
import os
import random
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial

import pytest
import tokenizers
import torch
import transformers
from torch import nn

import megasel
from benchmarks.models import published
from megasel.sizes import parse_size
from tests.capture.models import both, stack
from tests.gpu.shapes import GIBIBYTE
from tests.ranks import ROOT, on_ranks

pytestmark = pytest.mark.gpu


def in_a_fresh_process(function, *args, **environment):
    return on_ranks(1, function, *args, environment=environment)[0]


def loss_of(model, batch, length, is_padded=False):
    """A model in fp32 computes under autocast, as with Trainer's `bf16=True`."""
    tokens = torch.randint(model.config.vocab_size, (batch, length)).cuda()
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -5:] = 0
    is_fp32 = model.dtype == torch.float32
    with torch.autocast("cuda", torch.bfloat16) if is_fp32 else nullcontext():
        return model(tokens, attention_mask=mask.cuda() if is_padded else None, labels=tokens).loss


def kept_by_the_blocks(model, *batch):
    """The allocator's growth across the blocks, whose output counts in place of their input."""
    levels = []

    def note(*_):
        torch.clear_autocast_cache()  # It holds the weights' casts until the forward pass ends.
        levels.append(torch.cuda.memory_allocated())

    first, after_last = model.model.layers[0], model.model.norm
    with first.register_forward_pre_hook(note), after_last.register_forward_pre_hook(note):
        loss_of(model, *batch).backward()
    return levels[1] - levels[0]


def share_kept(name, dtype, is_padded):
    return shares_kept(published(name, dtype), [2048] * 3, is_padded)[-1]


def shares_kept(model, lengths, is_padded=True):
    """By step, under an activation budget of 0.4. The first step has no plan, and is left out."""
    plain = [kept_by_the_blocks(model, 2, length, is_padded) for length in lengths]
    megasel.selective_recompute(model, activation_budget=0.4)
    planned = [kept_by_the_blocks(model, 2, length, is_padded) for length in lengths]
    return [own / whole for own, whole in zip(planned[1:], plain[1:], strict=True)]


@pytest.mark.whole_gpu
@pytest.mark.parametrize(
    ("name", "dtype", "is_padded", "gpu"),
    [
        ("Llama 3.2 1B", torch.bfloat16, False, None),
        ("Llama 3.2 1B", torch.float32, True, None),
        ("Qwen3 1.7B", torch.float32, False, None),
        ("Qwen3 1.7B", torch.float16, True, None),
        ("Mistral 7B", torch.bfloat16, False, None),
        pytest.param("Llama 3.2 1B", torch.bfloat16, False, "A100", marks=pytest.mark.null_gpu),
        pytest.param("Llama 3.2 1B", torch.bfloat16, True, "A100", marks=pytest.mark.null_gpu),
    ],
    ids=str,
)
def test_a_grouped_query_model_gets_a_plan_that_meets_its_budget(name, dtype, is_padded, gpu):
    environment = {"NULL_GPU": gpu} if gpu else {}
    assert 0.37 < in_a_fresh_process(share_kept, name, dtype, is_padded, **environment) <= 0.401


def shares_at_changing_lengths():
    """Memory-efficient attention pads a mask, except at a length that divides by 8."""
    model = published("SmolLM2 135M", torch.float32)
    return shares_kept(model, [301, 299, 296, 301, 1024, 120, 299])


def shares_with_unpadding():
    transformers.AttentionInterface.register("unpadding", attention_without_padding)
    transformers.AttentionMaskInterface.register(
        "unpadding", lambda **given: given["attention_mask"]
    )
    model = published("Llama 3.2 1B", attn_implementation="unpadding", vocab_size=1000)
    return shares_kept(model, [1024, 1024, 1400, 1024])


def attention_without_padding(_module, query, key, value, mask, scaling, **_):
    """As transformers calls flash-attn: the sizes depend on the mask, for which the host waits."""
    rows, lengths = mask.flatten().nonzero().flatten(), mask.sum(1)
    offsets, longest = nn.functional.pad(lengths.cumsum(0), (1, 0)).int(), lengths.max().item()
    packed = [each.transpose(1, 2).flatten(0, 1)[rows] for each in (query, key, value)]
    flash = torch.ops.aten._flash_attention_forward
    context, *_ = flash(*packed, offsets, offsets, longest, longest, 0, True, False, scale=scaling)
    padded = context.new_zeros(mask.numel(), *context.shape[1:]).index_copy(0, rows, context)
    return padded.unflatten(0, mask.shape), None


def shares_with_a_triton_kernel():
    from tests.gpu.triton_swiglu import SwiGLU

    def forward(mlp, hidden):
        return mlp.down_proj(SwiGLU.apply(mlp.gate_proj(hidden), mlp.up_proj(hidden)))

    model = published("SmolLM2 135M")
    for layer in model.model.layers:
        layer.mlp.forward = partial(forward, layer.mlp)
    return shares_kept(model, [512] * 3, is_padded=False)


@pytest.mark.parametrize(
    "shares", [shares_at_changing_lengths, shares_with_unpadding, shares_with_a_triton_kernel]
)
def test_blocks_whose_operators_change_or_are_unseen_meet_the_budget_in_every_step(shares):
    kept = in_a_fresh_process(shares)
    assert 0.36 < min(kept) <= max(kept) < 0.42


def what_is_recomputed_around_a_triton_kernel():
    from tests.gpu.triton_swiglu import SwiGLU

    model = stack(lambda _block, hidden: SwiGLU.apply(hidden, hidden)).cuda()
    recompute = megasel.selective_recompute(model)
    model(torch.ones(4096, 16, device="cuda")).sum().backward()
    return str(recompute)


def test_a_function_with_a_triton_kernel_is_recomputed_as_one_op():
    assert "SwiGLU" in in_a_fresh_process(what_is_recomputed_around_a_triton_kernel)


@dataclass
class Trained:
    # By step and device.
    peaks: list = field(default_factory=list)
    report: str = ""
    error: str = ""


def train(model, memory_budget, batch, lengths, devices=1, lazy_logits=True):
    """Without a budget, it trains the plain model.

    Tests that expect the plain model's peaks, or a full device, turn `lazy_logits` off.
    """
    options = {"memory_budget": memory_budget, "lazy_logits": lazy_logits}
    recompute = memory_budget and megasel.selective_recompute(model, **options)
    optimizer, trained = torch.optim.AdamW(model.parameters(), fused=True), Trained()
    peaks = [0] * devices
    reset = torch.cuda.reset_peak_memory_stats

    def note_and_reset(device):
        """megasel resets the peaks while it measures a step, which must not hide any from here."""
        index = torch.device("cuda", device).index if isinstance(device, int) else device.index
        peaks[index] = max(peaks[index], torch.cuda.max_memory_allocated(index))
        reset(index)

    torch.cuda.reset_peak_memory_stats = note_and_reset
    try:
        for length in lengths:
            loss_of(model, batch, length).backward()
            optimizer.step()
            optimizer.zero_grad()
            for device in range(devices):
                note_and_reset(device)
            trained.peaks.append(peaks.copy())
            peaks[:] = [0] * devices
    except (ValueError, torch.OutOfMemoryError) as error:
        trained.error = str(error)
    trained.report = str(recompute)
    return trained


def train_qwen(memory_budget):
    total = torch.cuda.get_device_properties().total_memory
    torch.cuda.set_per_process_memory_fraction(min(1.0, 75 * GIBIBYTE / total))
    return train(published("Qwen3 1.7B"), memory_budget, 4, [4096] * 4)


@pytest.mark.whole_gpu
def test_a_memory_budget_is_met_and_used_where_the_plain_model_does_not_fit():
    assert "out of memory" in in_a_fresh_process(train_qwen, None).error
    trained = in_a_fresh_process(train_qwen, "60GiB")
    assert not trained.error
    (last,), (highest,) = trained.peaks[-1], max(trained.peaks)
    assert 0.95 * 60 * GIBIBYTE < last <= highest <= 60 * GIBIBYTE
    predicted = parse_size(re.search(r"predicted peak is (.+)\.", trained.report)[1])
    assert predicted == pytest.approx(last, rel=0.02)


@pytest.mark.whole_gpu
def test_a_memory_budget_that_cannot_be_met_names_one_that_can():
    error = in_a_fresh_process(train_qwen, "12GiB").error
    smallest = re.search(r"cannot be met on cuda:0; the smallest that can is (\S+)\.", error)[1]
    trained = in_a_fresh_process(train_qwen, smallest)
    assert not trained.error
    assert 0.95 * parse_size(smallest) < max(trained.peaks)[0] <= parse_size(smallest)


def train_on_grouped_lengths(memory_budget):
    """Trainer's grouping by length starts with the longest batch. Here a longer one follows too."""
    lengths = [1024, 128, 1024, 1024, 256, 1536, 1536, 1024]
    return train(
        published("SmolLM2 135M", use_cache=True), memory_budget, 4, lengths, lazy_logits=False
    )


def test_a_memory_budget_holds_in_every_step_as_lengths_change():
    plain = in_a_fresh_process(train_on_grouped_lengths, None)
    budget = int(0.65 * max(plain.peaks)[0])
    trained = in_a_fresh_process(train_on_grouped_lengths, budget)
    assert not trained.error
    assert 0.95 * budget < trained.peaks[-1][0] <= max(trained.peaks)[0] <= budget
    measured = parse_size(re.search(r"measured peak is (.+), of", trained.report)[1])
    assert measured == pytest.approx(max(trained.peaks)[0], rel=0.02)


def train_on_changing_lengths(lazy_logits=False):
    draw = random.Random(5)
    lengths = [draw.randrange(1200, 2049) for _ in range(16)]
    return train(
        published("Llama 3.2 1B", torch.float32), "auto", 12, lengths, lazy_logits=lazy_logits
    )


@pytest.mark.whole_gpu
@pytest.mark.parametrize(
    ("settings", "lazy_logits"),
    [("", False), ("", True), ("garbage_collection_threshold:0.9", True)],
)
def test_auto_survives_changing_lengths(settings, lazy_logits):
    trained = in_a_fresh_process(
        train_on_changing_lengths, lazy_logits, PYTORCH_CUDA_ALLOC_CONF=settings
    )
    assert not trained.error
    assert max(trained.peaks)[0] > 65 * GIBIBYTE


@pytest.mark.null_gpu
def test_control_with_the_fixed_segments_that_a_user_asks_for_it_does_not():
    settings = "expandable_segments:False"
    trained = in_a_fresh_process(train_on_changing_lengths, PYTORCH_CUDA_ALLOC_CONF=settings)
    assert "out of memory" in trained.error


def on_two_gpus(first_on_second, **changes):
    """Llama 3.2 1B, as `from_pretrained` places it by a device map. The second GPU has the head."""
    model = published("Llama 3.2 1B", tie_word_embeddings=False, **changes)
    device_map = {f"model.layers.{n}": int(n >= first_on_second) for n in range(16)}
    device_map |= {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    model = pytest.importorskip("accelerate").dispatch_model(model, device_map)
    for device in (0, 1):
        torch.cuda.reset_peak_memory_stats(device)
    return model


def train_on_two_gpus(memory_budget, first_on_second, lazy_logits=False):
    model = on_two_gpus(first_on_second)
    return train(model, memory_budget, 4, [2048] * 4, devices=2, lazy_logits=lazy_logits)


@pytest.mark.whole_gpu
@pytest.mark.gpu(count=2)
@pytest.mark.parametrize(("first_on_second", "gibibytes"), [(12, 16), (16, 16)])
def test_under_a_device_map_a_memory_budget_holds_on_each_gpu(first_on_second, gibibytes):
    budget = gibibytes * GIBIBYTE
    plain = in_a_fresh_process(train_on_two_gpus, None, first_on_second)
    trained = in_a_fresh_process(train_on_two_gpus, budget, first_on_second)
    assert not trained.error
    for device in (0, 1):
        peaks = [step[device] for step in trained.peaks]
        assert 0.95 * min(budget, plain.peaks[-1][device]) < peaks[-1] <= max(peaks) <= budget
        predicted = re.search(rf"peak is .*?([\d.]+ GiB) on cuda:{device}", trained.report)[1]
        assert parse_size(predicted) == pytest.approx(peaks[-1], rel=0.02)


@pytest.mark.whole_gpu
@pytest.mark.gpu(count=2)
def test_a_gpu_that_has_only_the_head_is_held_to_the_budget_too():
    assert "cannot be met on cuda:1" in in_a_fresh_process(train_on_two_gpus, "11GiB", 16).error


@pytest.mark.whole_gpu
@pytest.mark.gpu(count=2)
@pytest.mark.parametrize(("first_on_second", "gibibytes"), [(12, 11), (16, 13)])
def test_under_a_device_map_lazy_logits_meet_a_budget_that_plain_ones_cannot(
    first_on_second, gibibytes
):
    budget = gibibytes * GIBIBYTE
    assert "cannot be met" in in_a_fresh_process(train_on_two_gpus, budget, first_on_second).error
    trained = in_a_fresh_process(train_on_two_gpus, budget, first_on_second, True)
    assert not trained.error
    assert "hold one copy" in trained.report
    assert max(trained.peaks[-1]) > 0.95 * budget
    for device in (0, 1):
        peaks = [step[device] for step in trained.peaks]
        assert max(peaks) <= budget
        predicted = re.search(rf"predicted .*?([\d.]+ GiB) on cuda:{device}", trained.report)[1]
        assert parse_size(predicted) == pytest.approx(peaks[-1], rel=0.02)


def generators_after_training(activation_budget):
    model = on_two_gpus(8, attention_dropout=0.1)
    if activation_budget:
        megasel.selective_recompute(model, activation_budget)
    for _ in range(3):
        loss_of(model, 1, 512).backward()
    return [generator.get_offset() for generator in torch.cuda.default_generators[:2]]


@pytest.mark.gpu(count=2)
def test_under_a_device_map_dropout_is_replayed_with_the_generator_of_the_blocks_own_gpu():
    plain = in_a_fresh_process(generators_after_training, None)
    assert all(plain)
    assert in_a_fresh_process(generators_after_training, 0.06) == plain


def offsets_of_the_other_gpu():
    """What an op on the first GPU finds in the second's generator, when it runs again."""
    offsets = []

    @torch.library.custom_op("tests::noisy", mutates_args=())
    def noisy(hidden: torch.Tensor) -> torch.Tensor:
        offsets.append(torch.cuda.default_generators[1].get_offset())
        return hidden + torch.rand_like(hidden)

    noisy.register_autograd(lambda _context, gradient: gradient)
    model = stack(lambda _block, hidden: noisy(hidden)).cuda(0)
    megasel.selective_recompute(model)
    loss = model(torch.ones(8, 16, device="cuda:0")).sum()
    torch.rand(8, device="cuda:1")
    offsets.clear()
    loss.backward()
    return set(offsets), torch.cuda.default_generators[1].get_offset()


@pytest.mark.gpu(count=2)
def test_a_block_leaves_the_generators_of_other_gpus_alone():
    """Their threads may be running backward at the same time, as in a model with two towers."""
    found, current = in_a_fresh_process(offsets_of_the_other_gpu)
    assert found == {current} != {0}


def call_blocks_with_a_stream_of_their_own():
    stream = torch.cuda.Stream()

    def inner(_block, hidden):
        with torch.cuda.stream(stream):
            return hidden.tanh()

    model = stack(inner).cuda()
    megasel.selective_recompute(model)
    with pytest.raises(ValueError, match="CUDA streams of its own"):
        model(torch.ones(8, 16, device="cuda")).sum().backward()


def test_nothing_is_replayed_beside_a_blocks_own_stream():
    in_a_fresh_process(call_blocks_with_a_stream_of_their_own)


def call_a_block_that_spans_two_gpus():
    model = stack().cuda(0)
    model[1].down.cuda(1)
    megasel.selective_recompute(model, memory_budget="1GiB")
    with pytest.raises(ValueError, match="block 1 has weights on cuda:0 and cuda:1"):
        model(torch.ones(4, 16, device="cuda:0"))


@pytest.mark.gpu(count=2)
def test_a_memory_budget_refuses_a_block_that_spans_two_gpus():
    in_a_fresh_process(call_a_block_that_spans_two_gpus)


def call_data_parallel():
    model, batch = stack().cuda(), torch.ones(8, 16, device="cuda")
    recompute = megasel.selective_recompute(model)
    parallel = nn.DataParallel(model, device_ids=[0, 1])
    for mode in (torch.enable_grad, torch.no_grad):
        with mode(), pytest.raises(RuntimeError, match=r"torchrun.*CUDA_VISIBLE_DEVICES"):
            parallel(batch)
    recompute.remove()
    return parallel(batch).shape


@pytest.mark.gpu(count=2)
def test_data_parallel_is_refused_with_the_remedies_until_megasel_is_removed():
    assert in_a_fresh_process(call_data_parallel) == (8, 16)


def step_without_waiting():
    model = published("SmolLM2 135M")
    megasel.selective_recompute(model)
    for _ in range(2):  # These have timed calls, which wait.
        loss_of(model, 2, 512).backward()
    # transformers itself waits before the first block, to look for packed sequences.
    forbid_waiting = lambda *_: torch.cuda.set_sync_debug_mode("error")  # noqa: E731
    model.model.layers[0].register_forward_pre_hook(forbid_waiting)
    loss = loss_of(model, 2, 512)
    loss.backward()
    with pytest.raises(RuntimeError, match="synchronizing"):
        loss.item()


def test_a_planned_step_never_waits_for_the_gpu():
    in_a_fresh_process(step_without_waiting)


def test_a_program_may_end_right_after_backward():
    program = (
        "import megasel, torch; from tests.capture.models import stack; model = stack().cuda(); "
        "megasel.selective_recompute(model); model(torch.ones(8, 16).cuda()).sum().backward()"
    )
    for _ in range(3):
        subprocess.run([sys.executable, "-c", program], cwd=ROOT, timeout=120, check=True)


def has_the_plain_models_bits(is_padded):
    torch.use_deterministic_algorithms(True)

    def build():
        return published("SmolLM2 135M", num_hidden_layers=4, attention_dropout=0.1)

    return both(build, lambda model: loss_of(model, 2, 512, is_padded)).is_planned


@pytest.mark.real_gpu
@pytest.mark.parametrize("is_padded", [False, True])
def test_losses_and_gradients_are_the_plain_models(is_padded):
    deterministic = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    assert in_a_fresh_process(has_the_plain_models_bits, is_padded, **deterministic)


def save_a_model_and_its_tokenizer(folder, text):
    published("SmolLM2 135M", device="cpu", use_cache=True).save_pretrained(folder)
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(text)], vocab_size=1000, show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    file = str(folder / "tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=file, pad_token="<pad>")
    tokenizer.save_pretrained(folder)


def test_the_example_trains_under_a_plan_offline_however_many_gpus_there_are(tmp_path):
    text = tmp_path / "corpus.txt"
    text.write_text("".join(page.read_text() for page in sorted(ROOT.glob("docs/*.md"))))
    save_a_model_and_its_tokenizer(tmp_path / "model", text)
    command = [sys.executable, ROOT / "examples/finetune.py", text, "--model", tmp_path / "model"]
    command += ["--memory-budget", "3GiB", "--steps", "4", "--output", tmp_path / "output"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert "megasel: 30 blocks, memory_budget=3.0 GiB" in done.stdout
    assert re.search(r"saved \([1-9]\d%\)", done.stdout)
    assert "first of its kind" not in done.stdout


def train_compiled():
    """Return the shares that compiled blocks keep, a memory budget, and the run under it."""

    def build():
        model = published("Llama 3.2 1B", num_hidden_layers=8, vocab_size=1000)
        return torch.compile(model)

    def kept_under(share):
        model = build()
        megasel.selective_recompute(model, activation_budget=share)
        levels = []
        note = torch.compiler.disable(lambda *_: levels.append(torch.cuda.memory_allocated()))
        for module in model.model.layers[0], model.model.norm:
            module.register_forward_pre_hook(note)
        for _ in range(3):
            loss_of(model, 4, 2048).backward()
        return levels[-1] - levels[-2]

    share = kept_under(0.4) / kept_under(1)
    gc.collect()
    budget = 7 * GIBIBYTE
    torch.cuda.reset_peak_memory_stats()
    return share, budget, train(build(), budget, 4, [2048] * 4)


@pytest.mark.whole_gpu
def test_compiled_blocks_meet_both_kinds_of_budget():
    share, budget, trained = in_a_fresh_process(train_compiled)
    assert 0.37 < share <= 0.401
    assert not trained.error
    assert "fused_" in trained.report
    assert 0.9 * budget < trained.peaks[-1][0] <= max(trained.peaks)[0] <= budget
