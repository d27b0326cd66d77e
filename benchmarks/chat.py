"""Measure fine-tuning on conversations beside TRL's SFTTrainer: a step, and preparing the data.

python -m benchmarks.chat [step] [preparation]       one CPU thread, about 3 minutes

It needs trl, and fetches the tokenizer of SmolLM2-135M-Instruct.
"""

import gc
import json
import math
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from importlib.resources import files
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from unittest.mock import patch

import datasets
import numpy as np
import torch
import transformers
import trl

from benchmarks.any_model import cache_freed_memory
from benchmarks.harness import markdown, mebibytes, median_ratio, print_parts
from benchmarks.peers import PlainAdam
from benchmarks.tradeoff import FULL, SELECTIVE, MegaselTrainer
from megasel.config.data import TokenizerConfig
from megasel.config.launch import detect_launch
from megasel.config.run import Config
from megasel.data.chat.packs import Packs, build_packs
from megasel.data.chat.preprocess import write_conversations
from megasel.data.chat.reader import ConversationReader
from megasel.data.chat.template import ChatTemplate, with_chat_template
from megasel.data.default_corpus import default_documents
from megasel.data.indexed import IndexedDataset
from megasel.data.tokenizers import load_tokenizer
from megasel.device.memory import MemoryMeter
from megasel.parallel.joining import process_group
from megasel.runspec.command_line import parse_run

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# This is SmolLM2-135M at a third of its width, and with 12 of its 30 layers.
SHAPE = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_hidden_layers": 12,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
}
SEQ_LENGTH = 768
# This holds every conversation, so that neither side's preparation cuts or skips any.
PREPARED_SEQ_LENGTH = 2048
CONVERSATIONS = 2000
# The number of words in a turn is log-normal, with these medians.
MEDIAN_WORDS = {"user": 20, "assistant": 40}
SIGMA = 0.8
MAX_EXCHANGES = 3
ROUNDS = 3
# A parameter has a weight, a gradient and Adam's two moments, each in fp32.
STATE_BYTES_PER_PARAMETER = 16


class TrlSetting(NamedTuple):
    """One way to run `SFTTrainer`. Without packing, a microbatch is one unpadded conversation."""

    packing: bool = False
    checkpoints: bool = False
    # See `patched_loss`.
    patches_loss: bool = False


BASELINE = "TRL"
TRL_SETTINGS = {
    BASELINE: TrlSetting(),
    "TRL, checkpointed": TrlSetting(checkpoints=True),
    "TRL, packed": TrlSetting(packing=True),
    "TRL, patched loss": TrlSetting(patches_loss=True),
    "TRL, patched loss, checkpointed": TrlSetting(checkpoints=True, patches_loss=True),
}
MEGASEL_SETTINGS = {"megasel, none": "", "megasel, selective": SELECTIVE, "megasel, full": FULL}


def write_random_conversations(path: Path) -> None:
    """Write conversations whose turns are stretches of Python's documentation."""
    generator = random.Random(0)
    words = " ".join(default_documents()).split()

    def turn(role: str) -> dict[str, str]:
        count = math.ceil(generator.lognormvariate(math.log(MEDIAN_WORDS[role]), SIGMA))
        start = generator.randrange(len(words) - count)
        return {"role": role, "content": " ".join(words[start : start + count])}

    with path.open("w") as file:
        for _ in range(CONVERSATIONS):
            roles = list(MEDIAN_WORDS) * generator.randint(1, MAX_EXCHANGES)
            print(json.dumps({"messages": list(map(turn, roles))}), file=file)


class Prepared(NamedTuple):
    """A file of conversations, as megasel has tokenized and packed it."""

    dataset: IndexedDataset
    packs: Packs

    def sequences_of(self, pack: int) -> list[int]:
        start, stop = self.packs.bounds[pack : pack + 2]
        return self.packs.sequences[start:stop].tolist()


def prepare_with_megasel(chats: Path, template: Path | None, seq_length: int) -> Prepared:
    """Load the tokenizer, and read, tokenize and pack the file. Long conversations are skipped."""
    tokenizer = load_tokenizer(TokenizerConfig(tokenizer_model=TOKENIZER))
    tokenizer = with_chat_template(tokenizer, template and str(template))
    prefix = Path(tempfile.mkdtemp(dir=chats.parent), "chats")
    reader = ConversationReader.of([chats], skip_bad_lines=False)
    write_conversations(reader, ChatTemplate(tokenizer), prefix, None, log=lambda _line: None)
    dataset = IndexedDataset(prefix)
    return Prepared(dataset, build_packs(dataset, np.arange(len(dataset)), seq_length, "skip"))


def prepare_with_trl(
    chats: Path, template: Path | None, model: Any, **options: Any
) -> trl.SFTTrainer:
    """Load the tokenizer and the file, with an empty cache, and build the trainer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    if template:
        tokenizer.chat_template = template.read_text()
    folder = tempfile.mkdtemp(dir=chats.parent)
    rows = datasets.Dataset.from_json(str(chats), cache_dir=folder)
    arguments = trl.SFTConfig(
        folder, assistant_only_loss=True, use_cpu=True, bf16=False, report_to="none", **options
    )
    return trl.SFTTrainer(model, arguments, train_dataset=rows, processing_class=tokenizer)


def new_model() -> Any:
    torch.manual_seed(0)
    vocab_size = transformers.AutoConfig.from_pretrained(TOKENIZER).vocab_size
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=vocab_size, **SHAPE))


@contextmanager
def patched_loss() -> Iterator[None]:
    """Give TRL's loss two advantages for which it has no setting.

    It scores only the labelled tokens, as it does on a GPU, and takes 2,048 ids of the vocabulary
    at a time instead of 32,768.
    """
    with (
        patch("trl.trainer.utils._use_triton", lambda _device: True),
        patch("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 2048),
    ):
        yield


class TrlTrainer:
    """`SFTTrainer`'s own batches and training step, with the whole file as one global batch."""

    def __init__(self, chats: Path, config: Config, setting: TrlSetting) -> None:
        self.setting = setting
        self.model = new_model()
        self.trainer = prepare_with_trl(
            chats,
            None,
            self.model,
            max_length=SEQ_LENGTH,
            packing=setting.packing,
            activation_checkpointing=setting.checkpoints,
            per_device_train_batch_size=1,
        )
        self.microbatches = list(self.trainer.get_train_dataloader())
        # `SFTTrainer.train` would do these two things.
        self.trainer.current_gradient_accumulation_steps = len(self.microbatches)
        if setting.checkpoints:
            self.model.activation_checkpointing_enable()
        self.optimizer = PlainAdam(self.model, config)

    def step(self) -> float:
        """Take a step, and return its loss."""
        labels = sum((batch["labels"][:, 1:] >= 0).sum() for batch in self.microbatches)
        with patched_loss() if self.setting.patches_loss else nullcontext():
            losses = [
                self.trainer.training_step(self.model, dict(batch), labels)
                for batch in self.microbatches
            ]
        self.optimizer.step()
        self.optimizer.zero_grad()
        return float(sum(losses))


class ChatTrainer:
    """megasel's trainer behind the interface of `TrlTrainer`."""

    def __init__(self, config: Config, meter: MemoryMeter) -> None:
        self.run = MegaselTrainer(config, meter)

    def step(self) -> float:
        """Take a step, and return its loss."""
        return self.run.trainer.step(self.run.batch).loss


@dataclass
class Measured:
    """A setting's trainer, its activations' peak, and its step time in each round."""

    trainer: TrlTrainer | ChatTrainer
    # Packing must not change this. TRL's differs a little, since it labels one more token a turn.
    first_loss: float
    peak_bytes: int
    seconds: list[float] = field(default_factory=list)


def step() -> str:
    """Return a table of the settings, which take turns at one step on the same conversations."""
    with tempfile.TemporaryDirectory() as folder:
        chats = Path(folder, "step.jsonl")
        sequences = write_two_packs(chats)
        results = measure_steps(chats)

    lengths = sorted(map(len, sequences))
    labelled = sum((sequence < 0).sum() for sequence in sequences) / sum(lengths)
    baseline = results[BASELINE]
    rows = [["Setting", "Activations' peak (MiB)", "Of TRL's", "Tokens per second", "Speed"]]
    rows[0].append("First loss")
    for name, result in results.items():
        memory = mebibytes(result.peak_bytes), f"{result.peak_bytes / baseline.peak_bytes:.0%}"
        rate = sum(lengths) / median(result.seconds)
        speed = median_ratio(baseline.seconds, result.seconds)
        rows.append([name, *memory, f"{rate:,.0f}", f"{speed:.2f}x", f"{result.first_loss:.5f}"])
    title = f"Conversations of {lengths} tokens, of which {labelled:.0%} have a label"
    return f"{title}\n\n{markdown(rows)}"


def write_two_packs(path: Path) -> list[np.ndarray]:
    """Write the conversations of one step, and return their stored tokens.

    The first pack has the longest conversation, which sets an epoch's peak. The other is typical.
    """
    source = path.with_name("all.jsonl")
    write_random_conversations(source)
    prepared = prepare_with_megasel(source, None, SEQ_LENGTH)
    # SmolLM2's template makes one sequence of each line.
    chosen = prepared.sequences_of(0) + prepared.sequences_of(prepared.packs.size * 2 // 3)
    lines = source.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[number] for number in chosen))
    return [np.array(prepared.dataset[number]) for number in chosen]


def measure_steps(chats: Path) -> dict[str, Measured]:
    model = new_model()
    model.save_pretrained(chats.parent / "model")
    state_bytes = STATE_BYTES_PER_PARAMETER * model.num_parameters()
    common = (
        f"--init-from-hf {chats.parent / 'model'} --tokenizer-model {TOKENIZER} --sft "
        f"--data-path {chats} --data-cache-path {chats.parent / 'cache'} --split 100,0,0 "
        f"--seq-length {SEQ_LENGTH} --global-batch-size 2 --eval-iters 0 --train-iters 100 "
        "--distributed-backend gloo"
    )

    def config(flags: str = "") -> Config:
        return parse_run(f"{common} {flags}".split(), world_size=1)

    launch = detect_launch(os.environ)
    with process_group(config(), launch) as device, closing(MemoryMeter(device)) as meter:
        builders: dict[str, Callable[[], TrlTrainer | ChatTrainer]] = {}
        for name, setting in TRL_SETTINGS.items():
            builders[name] = partial(TrlTrainer, chats, config(), setting)
        for name, flags in MEGASEL_SETTINGS.items():
            builders[name] = partial(ChatTrainer, config(flags), meter)

        results = {}
        for name, build in builders.items():
            gc.collect()
            held_by_others = meter.live_bytes()
            trainer = build()
            first_loss = trainer.step()
            with meter.record() as memory:
                trainer.step()
            peak_bytes = memory.peak_bytes - held_by_others - state_bytes
            results[name] = Measured(trainer, first_loss, peak_bytes)
        for _ in range(ROUNDS):
            for result in results.values():
                result.seconds.append(timed(result.trainer.step).seconds)
    return results


class Timed(NamedTuple):
    """What a call returned, and the CPU time that it took."""

    value: Any
    seconds: float


def timed(call: Callable[[], Any]) -> Timed:
    gc.collect()
    start = time.process_time()
    value = call()
    return Timed(value, time.process_time() - start)


def preparation() -> str:
    """Return the time from a JSONL file to packed samples, and how full those are."""
    templates = {"SmolLM2": None, "Qwen3": Path(str(files("trl") / "chat_templates/qwen3.jinja"))}
    rows = [["Template", "Prepared by", "Tokens", "Fill", "Seconds", "Time"]]
    with tempfile.TemporaryDirectory() as folder:
        chats = Path(folder, "chats.jsonl")
        write_random_conversations(chats)
        for name, template in templates.items():
            rows += [[name, *row] for row in preparation_rows(chats, template)]
    return markdown(rows)


def preparation_rows(chats: Path, template: Path | None) -> Iterator[list[str]]:
    options = {"packing": True, "max_length": PREPARED_SEQ_LENGTH}
    theirs, ours = [], []
    for _ in range(ROUNDS):
        theirs.append(timed(partial(prepare_with_trl, chats, template, new_model(), **options)))
        ours.append(timed(partial(prepare_with_megasel, chats, template, PREPARED_SEQ_LENGTH)))

    def row(name: str, runs: list[Timed], tokens: int, packs: int) -> list[str]:
        seconds = [run.seconds for run in runs]
        ratio = median_ratio(seconds, [run.seconds for run in theirs])
        fill = tokens / (packs * PREPARED_SEQ_LENGTH)
        return [name, f"{tokens:,}", f"{fill:.1%}", f"{median(seconds):.1f}", f"{ratio:.2f}x"]

    packed = theirs[0].value.train_dataset
    yield row("TRL", theirs, sum(map(len, packed["input_ids"])), len(packed))
    dataset, packs = ours[0].value
    yield row("megasel", ours, int(dataset.lengths[packs.sequences].sum()), packs.size)


if __name__ == "__main__":
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    torch.set_num_threads(1)
    cache_freed_memory()
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print_parts(__doc__, step, preparation)
