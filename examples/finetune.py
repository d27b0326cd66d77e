"""Fine-tune a pretrained model with transformers' Trainer, within a memory budget.

In a clone of megasel:

    pip install '.[hf]' accelerate
    python examples/finetune.py corpus.txt --length 1024 --memory-budget 2.5GiB

It uses one GPU, or the CPU. For several GPUs, start it with `torchrun --nproc-per-node gpu`.
"""

import argparse
import os
from pathlib import Path

import transformers

import megasel

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a UTF-8 text file to train on")
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder"
)
parser.add_argument("--memory-budget", default="auto", help="a size, auto, or none for no megasel")
parser.add_argument("--length", type=int, default=512, help="tokens per sample")
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="finetuned", help="the folder for the model")
arguments = parser.parse_args()

if "LOCAL_RANK" not in os.environ:
    # If Trainer saw several GPUs, it would use nn.DataParallel, which megasel refuses.
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus[0]

# Cut the text into samples of equal length.
tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
tokens = tokenizer(arguments.text.read_text("utf-8"), verbose=False).input_ids
starts = range(0, len(tokens) - arguments.length + 1, arguments.length)
samples = [tokens[start : start + arguments.length] for start in starts]

# Without use_kernels=False, transformers would download kernels on a GPU, and need the network.
model = transformers.AutoModelForCausalLM.from_pretrained(
    arguments.model, dtype="float32", use_kernels=False
)
recompute = None
if arguments.memory_budget != "none":
    # This is the only line that megasel adds to a training script.
    recompute = megasel.selective_recompute(model, memory_budget=arguments.memory_budget)

settings = transformers.TrainingArguments(
    arguments.output,
    max_steps=arguments.steps,
    per_device_train_batch_size=arguments.batch_size,
    logging_steps=1,
    save_strategy="no",
)
dataset = [{"input_ids": sample, "labels": sample} for sample in samples]
trainer = transformers.Trainer(model, settings, train_dataset=dataset, processing_class=tokenizer)
trainer.train()
trainer.save_model()
print(recompute or "Trained without megasel.")
