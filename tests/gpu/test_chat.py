"""Conversations on CUDA: the output layer never waits for the GPU, and compiles few kernels."""

import pytest
import torch

from megasel.device.compiler import Compiler
from megasel.device.kernels import Kernels
from megasel.parallel.tokens import TensorParallel
from megasel.parallel.vocabulary import COMPILED_SLICE_SIZES, LabelledTokens, VocabParallelTable
from tests.chat.runs import conversations, save_chat_model, write_conversations
from tests.ranks import on_ranks, pretrain

pytestmark = pytest.mark.gpu


def shapes_compiled_for_many_counts():
    shapes = set()

    def backend(graph, tensors):
        shapes.add(tensors[0].shape)
        return graph

    kernels = Kernels("cuda", fuse=Compiler(backend))
    table = VocabParallelTable(512, 64, 1, TensorParallel(), kernels).cuda()
    hidden = torch.zeros(4096, 64, device="cuda", requires_grad=True)
    order = torch.arange(4096, device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    for count in range(0, 4096, 97):
        table.loss(hidden, order % 512, 1.0, labelled=LabelledTokens(order, count)).backward()
    return len(shapes)


def test_any_number_of_labels_takes_one_of_a_few_kernels():
    assert on_ranks(1, shapes_compiled_for_many_counts) == [COMPILED_SLICE_SIZES]


def test_a_run_on_conversations_stays_within_its_predicted_peak(tmp_path):
    model = save_chat_model(tmp_path / "model")
    data = write_conversations(tmp_path / "chats.jsonl", conversations(200))
    run = pretrain(
        f"--init-from-hf {model} --sft --data-path {data} --seq-length 512 --bf16 --split 90,10 "
        "--distributed-backend nccl --log-memory-to-tensorboard --train-iters 4"
    )
    for row in run.metrics[2:]:
        assert row["peak_bytes"][0] <= 1.03 * row["predicted_peak_bytes"][0]
    assert run.column("valid_loss")
