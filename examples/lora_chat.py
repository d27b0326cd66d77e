"""Train a LoRA adapter on conversations with TRL's SFTTrainer, within a memory budget.

In a clone of megasel:

    pip install '.[hf]' trl peft
    python examples/lora_chat.py chats.jsonl --memory-budget 1.5GiB

Each line of the file is one conversation:

    {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello!"}]}

It uses one GPU, or the CPU. For several GPUs, start it with `torchrun --nproc-per-node gpu`.
"""

import argparse
import os

import datasets
import peft
import torch
import transformers
import trl

import megasel

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("chats", help="a JSONL file whose rows have `messages`")
parser.add_argument(
    "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder"
)
parser.add_argument("--memory-budget", default="auto", help="a size, auto, or none for no megasel")
parser.add_argument("--batch-size", type=int, default=2)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output", default="adapter", help="the folder for the adapter")
arguments = parser.parse_args()

if "LOCAL_RANK" not in os.environ:
    # If the trainer saw several GPUs, it would use nn.DataParallel, which TRL and megasel refuse.
    visible_gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")
    os.environ["CUDA_VISIBLE_DEVICES"] = visible_gpus[0]
has_gpu = torch.cuda.is_available()

# The adapter starts from random numbers, which are drawn before the trainer sets its own seed.
transformers.set_seed(0)
trainer = trl.SFTTrainer(
    arguments.model,
    trl.SFTConfig(
        arguments.output,
        max_steps=arguments.steps,
        per_device_train_batch_size=arguments.batch_size,
        learning_rate=2e-4,
        logging_steps=1,
        save_strategy="no",
        use_cpu=not has_gpu,
        bf16=has_gpu,  # Most CPUs are slow at it.
    ),
    train_dataset=datasets.Dataset.from_json(arguments.chats),
    peft_config=peft.LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"),
)
recompute = None
if arguments.memory_budget != "none":
    # This is the only line that megasel adds. It takes over TRL's gradient checkpointing.
    recompute = megasel.selective_recompute(trainer.model, memory_budget=arguments.memory_budget)

trainer.train()
trainer.save_model()
print(recompute or "Trained without megasel.")
