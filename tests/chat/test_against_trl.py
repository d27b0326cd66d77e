"""The ids and labels of TRL's `SFTTrainer` under `assistant_only_loss`, and each difference."""

import pytest

from megasel.data.chat.layouts import conversation_of
from tests.chat.templates import (
    END,
    ROWS,
    TURNS,
    Sequence,
    assistant,
    chat_of,
    transformers,
    transformers_on_the_date,
)

datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")

NO_LOSS = -100
PLAIN_CASES = ("two turns", "system", "not ASCII")


@pytest.fixture
def in_trl(tmp_path):
    """Return a function that gives TRL's one sequence for a row."""

    def sequence(chat, row):
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
        config = transformers.LlamaConfig(vocab_size=len(chat.theirs), num_hidden_layers=1, **sizes)
        options = {"use_cpu": True, "bf16": False, "report_to": [], "max_length": None}
        messages, _, variables = conversation_of(row)
        rows = [{"messages": messages, **variables}]
        with transformers_on_the_date():
            trainer = trl.SFTTrainer(
                transformers.LlamaForCausalLM(config),
                trl.SFTConfig(str(tmp_path), assistant_only_loss=True, **options),
                train_dataset=datasets.Dataset.from_list(rows, on_mixed_types="use_json"),
                processing_class=chat.theirs,
            )
        (example,) = trainer.train_dataset
        return Sequence(example["input_ids"], [label != NO_LOSS for label in example["labels"]])

    return sequence


def answers_in(sequence, chat):
    return [chat.tokenizer.decode(sequence.ids[answer]) for answer in sequence.answers()]


@pytest.mark.parametrize(
    ("name", "cases"),
    [
        *[(name, PLAIN_CASES) for name in ("llama3", "mistral", "deepseekv3")],
        *[(name, (*PLAIN_CASES, "tools")) for name in ("llama3_1", "llama3_2", "glm4moe")],
        *[(name, ("two turns",)) for name in ("mistral_7b_v0_3", "mistral_nemo")],
        ("gptoss", ("one turn",)),
    ],
)
def test_ids_and_labels_are_the_same(name, cases, in_trl):
    chat = chat_of(name)
    for case in cases:
        assert chat.sequences(ROWS[case]) == [in_trl(chat, ROWS[case])], case


@pytest.mark.parametrize(
    ("name", "cases", "after_end"),
    [
        *[(name, PLAIN_CASES, "\n") for name in ("gemma3", "smollm2", "smollm3")],
        ("qwen2_5", (*PLAIN_CASES, "tools"), "\n"),
        ("qwen3", ("one turn",), "\n"),
        ("phi3", ("one turn",), f"\n{END}"),
    ],
)
def test_trl_also_labels_what_follows_the_end_token(name, cases, after_end, in_trl):
    chat = chat_of(name)
    for row in map(ROWS.get, cases):
        theirs = in_trl(chat, row)
        assert [sequence.ids for sequence in chat.sequences(row)] == [theirs.ids]
        assert [answer + after_end for answer in chat.answers(row)] == answers_in(theirs, chat)


@pytest.mark.parametrize(
    ("name", "case", "after_end"),
    [
        ("qwen3", "two turns", "\n"),
        ("qwen3", "reasoning", "\n"),
        ("qwen3", "tools", "\n"),
        ("mistral_7b_v0_3", "system", ""),
        ("mistral_7b_v0_3", "tools", ""),
        ("mistral_nemo", "system", ""),
    ],
)
def test_trl_has_the_same_answers_after_other_prompts_if_the_template_rewrites_turns(
    name, case, after_end, in_trl
):
    chat, row = chat_of(name), ROWS[case]
    theirs = in_trl(chat, row)
    assert [answer + after_end for answer in chat.answers(row)] == answers_in(theirs, chat)
    their_prompts = [theirs.ids[: answer.start] for answer in theirs.answers()]
    assert chat.prompts(row) == chat.prompts_at_inference(row) != their_prompts


def test_trl_ends_only_the_last_answer_of_gpt_oss_with_the_token_that_stops_generation(in_trl):
    chat, row = chat_of("gptoss"), ROWS["two turns"]
    first, last = chat.answers(row)
    assert first.endswith("<|return|>")
    assert answers_in(in_trl(chat, row), chat) == [first.replace("<|return|>", "<|end|>"), last]


def test_trl_joins_an_answers_line_break_to_that_of_the_prompt(in_trl):
    chat = chat_of("qwen2_5")
    row = {"messages": [TURNS[0], assistant("\nFour.")]}
    assert chat.answers(row) == ["\nFour.<|im_end|>"]
    assert answers_in(in_trl(chat, row), chat) == ["\n\nFour.<|im_end|>\n"]


def test_trl_takes_a_spelled_marker_for_the_token(in_trl):
    chat = chat_of("llama3")
    row = {"messages": [TURNS[0], assistant("It is <|eot_id|>.")]}
    end = chat.tokenizer.vocabulary()["<|eot_id|>"]
    assert in_trl(chat, row).ids.count(end) == 3
    assert chat.sequences(row)[0].ids.count(end) == 2
