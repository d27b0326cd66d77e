"""`megasel preprocess --sft`, and exporting and sampling after a run on conversations."""

import json
import shlex
from unittest.mock import patch

import pytest
import transformers

from megasel.cli.main import main
from tests.chat.runs import TEMPLATE, TURN_END, conversations, save_chat_model, write_conversations
from tests.huggingface.models import export, load_model
from tests.ranks import pretrain, words


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The model is a base model, with no template of its own."""
    folder = tmp_path_factory.mktemp("commands")
    save_chat_model(folder / "model", template=None)
    (folder / "chat.jinja").write_text(TEMPLATE)
    rows = [
        [messages[0], {"role": "assistant", "content": "w7 w8"}] for messages in conversations(200)
    ]
    write_conversations(folder / "chats.jsonl", rows)
    return folder


def preprocess(root, output, flags=""):
    command = f"preprocess --sft --input {root}/chats.jsonl --output-prefix {output} {flags} "
    command += f"--tokenizer-model {root}/model --chat-template {root}/chat.jinja"
    return main(words(command))


def test_prepared_conversations_train_as_their_file_does(root, tmp_path, capsys):
    assert preprocess(root, tmp_path / "alone") == 0
    printed = capsys.readouterr().out
    assert "[[w7 w8 <end>]]" in printed
    with patch("megasel.data.preprocess.MIN_BYTES_FOR_WORKERS", 0):
        assert preprocess(root, tmp_path / "shared", "--workers 2") == 0
    for suffix in ("_chat_document.bin", "_chat_document.idx"):
        alone, shared = (tmp_path / f"{name}{suffix}" for name in ("alone", "shared"))
        assert alone.read_bytes() == shared.read_bytes()

    model = f"--init-from-hf {root}/model --seq-length 48 --train-iters 3 "
    advised = shlex.split(printed.split("train with: ")[1])
    raw = f"--sft --chat-template {root}/chat.jinja --data-path {root}/chats.jsonl"
    assert pretrain(words(model) + advised).column("loss") == pretrain(model + raw).column("loss")

    prepared = f"--data-path {tmp_path}/alone_chat_document "
    assert "give --sft" in pretrain(model + prepared, check=False).output
    (tmp_path / "other.jinja").write_text("w1 " + TEMPLATE)
    other = f"--sft --chat-template {tmp_path}/other.jinja"
    assert "another tokenizer or chat" in pretrain(model + prepared + other, check=False).output


def test_a_plan_predicts_what_the_run_does(root, capsys):
    flags = (
        f"--init-from-hf {root}/model --seq-length 48 --sft --data-path {root}/chats.jsonl "
        f"--chat-template {root}/chat.jinja --train-iters 2 --log-memory-to-tensorboard"
    )
    assert main(words(f"plan --json {flags}")) == 0
    (stage,) = json.loads(capsys.readouterr().out)["stages"]
    assert [stage["peak_bytes"]] == pretrain(flags).metrics[-1]["predicted_peak_bytes"]


def test_a_base_model_needs_a_template(root):
    flags = f"--init-from-hf {root}/model --seq-length 48 --sft --data-path {root}/chats.jsonl"
    assert "no chat template" in pretrain(flags, check=False).output


def test_the_export_and_sample_answer_and_then_stop(root, tmp_path, capsys):
    pretrain(
        f"--init-from-hf {root}/model --seq-length 48 --sft --data-path {root}/chats.jsonl "
        f"--chat-template {root}/chat.jinja --lr 0.01 --save {tmp_path}/run"
    )
    assert export(tmp_path / "run", tmp_path / "export") == 0
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert tokenizer.chat_template == TEMPLATE
    assert tokenizer.eos_token_id != TURN_END
    question = [{"role": "user", "content": "w1 w2"}]
    inputs = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    output = load_model(tmp_path / "export").generate(**inputs, max_new_tokens=20, do_sample=False)
    assert tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]) == "w7 w8 <end>"

    capsys.readouterr()
    command = words(f"sample --load {tmp_path}/run --chat --temperature 0 --prompt")
    assert main([*command, "w1 w2"]) == 0
    assert capsys.readouterr().out.split() == ["w7", "w8"]
