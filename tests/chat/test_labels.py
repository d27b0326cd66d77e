"""The tokens of conversations and their labels, checked against transformers' own prompts."""

import pickle

import pytest
import tokenizers

from megasel.data.chat.encoder import ChatEncoder
from megasel.data.chat.template import ChatTemplate
from megasel.data.files.textfiles import BadRecord
from megasel.data.tokenizers.huggingface import HuggingFaceTokenizer
from megasel.errors import UserError
from tests.chat.templates import (
    END,
    MARKER,
    RESULT,
    ROWS,
    START,
    SYSTEM,
    TURNS,
    Chat,
    assistant,
    calling,
    chat_of,
    published,
    tools,
    user,
)

KINDS = ("bytes", "metaspace", "prepending")
# These are the tokens that end an answer, and then any other that ends a tool call.
END_TOKENS = {
    **dict.fromkeys(("llama3", "llama3_1", "llama3_2"), ("<|eot_id|>",)),
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_6", "smollm2", "smollm3"), ("<|im_end|>",)),
    **dict.fromkeys(("mistral", "mistral_7b_v0_3", "mistral_nemo", "tinyllama"), (END,)),
    **dict.fromkeys(("phi3", "phi4_mini"), ("<|end|>",)),
    "gemma3": ("<end_of_turn>",),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "cohere2": ("<|END_OF_TURN_TOKEN|>",),
    "glm4moe": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
}
WITHOUT_CALLS = (
    *("llama3", "smollm2", "smollm3", "mistral", "gemma3"),
    *("phi3", "phi4_mini", "cohere2", "tinyllama"),
)
PLAIN = (
    "{% for message in messages %}{{ message.role }}: {{ message.content + '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def rows_for(name):
    left_out = "tools" if name in WITHOUT_CALLS else None
    return {case: row for case, row in ROWS.items() if case != left_out}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", END_TOKENS)
def test_each_answer_follows_the_very_tokens_that_inference_gives(name, kind):
    chat = chat_of(name, kind)
    for case, row in rows_for(name).items():
        assert chat.prompts(row) == chat.prompts_at_inference(row), case


@pytest.mark.parametrize(
    ("name", "case"),
    [("qwen3", "reasoning"), ("mistral_7b_v0_3", "system"), ("qwen2_5", "white space")],
)
def test_control_rendering_a_conversation_once_would_not_give_those_tokens(name, case):
    chat = chat_of(name)
    whole = chat.apply_chat_template(ROWS[case]["messages"], return_dict=False)
    first, _ = chat.prompts_at_inference(ROWS[case])
    first_answer = chat.sequences(ROWS[case])[0].ids
    assert first_answer[: len(first)] == first
    assert whole[: len(first_answer)] != first_answer


@pytest.mark.parametrize("name", END_TOKENS)
def test_the_labels_hold_each_answer_up_to_its_end_token_and_no_other_message(name):
    chat = chat_of(name)
    ends = tuple(chat.tokenizer.decode([token]) for token in chat.encoder.template.end_tokens())
    assert ends == END_TOKENS[name]
    for row in rows_for(name).values():
        own = [message for message in row["messages"] if message["role"] == "assistant"]
        others = [message for message in row["messages"] if message not in own]
        for message, answer in zip(own, chat.answers(row), strict=True):
            assert message["content"].strip() in answer
            assert answer.endswith(ends[-1 if "tool_calls" in message else 0])
            assert not any(other["content"] in answer for other in others)


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize("case", ["white space", "not ASCII"])
def test_an_answer_keeps_every_character(case, kind):
    row = ROWS[case]
    chat = chat_of("qwen2_5", kind)
    texts = [message["content"] + "<|im_end|>" for message in row["messages"][1::2]]
    assert chat.answers(row) == texts


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_does_not_take_in_the_space_that_ends_its_prompt(kind):
    chat = Chat(PLAIN, kind)
    row = ROWS["two turns"]
    assert chat.prompts(row) == chat.prompts_at_inference(row)
    assert chat.answers(row) == [f"It is four.\n{END}", f"Five.\n{END}"]


def test_answers_before_one_that_is_tokenized_apart_share_its_sequence():
    chat = chat_of("qwen2_5")
    row = {"messages": [*TURNS, user("So?"), assistant("\nYes."), *TURNS]}
    assert [len(sequence.answers()) for sequence in chat.sequences(row)] == [3, 2]
    assert chat.prompts(row) == chat.prompts_at_inference(row)
    assert chat.encode(row, ROWS["one turn"]).encoded.document_ends == [2, 3]


@pytest.mark.parametrize(
    ("name", "case", "count"),
    [
        ("llama3_1", "tools", 1),
        ("gemma3", "system", 1),
        ("glm4moe", "tools", 1),
        ("phi4_mini", "two turns", 1),
        ("mistral_7b_v0_3", "two turns", 1),
        ("mistral_7b_v0_3", "system", 2),
        ("qwen3", "reasoning", 2),
        ("gptoss", "two turns", 2),
    ],
)
def test_only_a_template_that_rewrites_earlier_turns_makes_several_sequences(name, case, count):
    assert len(chat_of(name).sequences(ROWS[case])) == count


def test_each_answer_keeps_its_reasoning_although_later_prompts_drop_it():
    assert chat_of("qwen3").answers(ROWS["reasoning"]) == [
        "<think>\nCount.\n</think>\n\nIt is four.<|im_end|>",
        "<think>\nAdd one.\n</think>\n\nFive.<|im_end|>",
    ]


@pytest.mark.parametrize(("name", "count"), [("qwen3", 0), ("deepseek_r1_distill", 2)])
def test_reasoning_that_the_template_drops_is_counted(name, count):
    in_content = {"messages": [TURNS[0], assistant("<think>\nCount.\n</think>\n\nFour.")]}
    encoded = chat_of(name).encode(ROWS["reasoning"], in_content, ROWS["one turn"])
    assert encoded.without_reasoning == count


def test_an_answer_without_reasoning_goes_without_the_tag_that_the_prompt_opens():
    chat = chat_of("deepseek_r1_distill")
    row = ROWS["one turn"]
    (prompt,) = chat.prompts(row)
    assert [prompt + chat.theirs.encode("<think>\n")[1:]] == chat.prompts_at_inference(row)
    assert chat.answers(row)[0].startswith("It is four.")


def test_only_an_answer_without_reasoning_follows_the_empty_reasoning_that_ends_a_prompt():
    chat = chat_of("gemma4_v10")
    for row in (ROWS["two turns"], ROWS["tools"]):
        assert chat.prompts(row) == chat.prompts_at_inference(row)
    assert chat.answers(ROWS["two turns"]) == ["It is four.<turn|>", "Five.<turn|>"]
    prompt = chat.tokenizer.decode(chat.prompts(ROWS["reasoning"])[0])
    assert prompt.endswith("<|turn>model\n")


@pytest.mark.parametrize("greeting", ["Hello.", "73 to you."])
@pytest.mark.parametrize("opening", [[], [SYSTEM]])
@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "smollm2"])
def test_a_greeting_takes_a_loss_but_its_header_does_not(name, opening, greeting):
    (end,) = END_TOKENS[name]
    row = {"messages": [*opening, assistant(greeting), *TURNS[:2]]}
    assert chat_of(name).answers(row) == [greeting + end, "It is four." + end]


def test_a_row_is_refused_if_the_template_would_drop_its_greeting():
    without_first = PLAIN.replace("in messages", "in messages[1:]")
    with pytest.raises(BadRecord, match="leaves out turn 1"):
        Chat(without_first).sequences({"messages": TURNS[1:]})


def test_a_template_that_takes_arguments_only_as_text_gets_them_so():
    call, answer, _ = chat_of("deepseekv3").answers(ROWS["tools"])
    assert 'add\n```json\n{"a": 2}\n```' in call
    assert answer.startswith("It is four.")


@pytest.mark.parametrize("name", WITHOUT_CALLS)
def test_a_row_is_refused_if_the_template_would_drop_its_call(name):
    with pytest.raises(BadRecord, match="leaves out the call of 'add'"):
        chat_of(name).sequences(ROWS["tools"])


def test_a_row_that_the_template_refuses_is_a_document_without_sequences():
    encoded, (refused,), _ = chat_of("gemma3").encode({"messages": TURNS[1:]}, ROWS["one turn"])
    assert "roles must alternate" in refused.error.problem
    assert encoded.document_ends == [0, 1]


def test_the_end_token_follows_markers_that_the_tokenizer_lacks():
    chat = Chat(published("smollm2"), markers=[])
    row = ROWS["two turns"]
    assert chat.answers(row) == [f"It is four.<|im_end|>\n{END}", f"Five.<|im_end|>\n{END}"]
    assert chat.prompts(row) == chat.prompts_at_inference(row)
    assert chat.encoder.template.end_tokens() == [chat.tokenizer.eod]


def test_an_end_token_that_is_also_the_pad_takes_a_loss_only_after_an_answer():
    chat = chat_of("tinyllama")
    (sequence,) = chat.sequences(ROWS["two turns"])
    pairs = zip(sequence.ids, sequence.labelled, strict=True)
    assert [label for token, label in pairs if token == chat.tokenizer.pad] == [False, True] * 2


@pytest.mark.parametrize(("name", "count"), [("llama3", 1), ("gemma3", 1), ("qwen2_5", 0)])
def test_only_the_template_writes_a_start_token(name, count):
    chat = chat_of(name)
    start = chat.tokenizer.vocabulary()[START]
    assert chat.theirs.encode("Hello.")[0] == start
    assert chat.sequences(ROWS["system"])[0].ids.count(start) == count
    assert chat.encoder.prompt_tokens(TURNS[0]["content"]) == chat.prompts(ROWS["one turn"])[0]


@pytest.mark.parametrize(
    ("name", "written"),
    [("llama3_2", "06 May 2007"), ("smollm3", "06 May 2007"), ("gptoss", "2007-05-06")],
)
def test_a_worker_renders_the_date_of_the_run(name, written):
    tokenizer = chat_of(name).tokenizer
    encoder = ChatEncoder(ChatTemplate(tokenizer, "2007-05-06"))
    prompt = encoder.prompt_tokens("Hello.")
    assert written in tokenizer.decode(prompt)
    in_worker = pickle.loads(pickle.dumps(encoder))
    assert in_worker.prompt_tokens("Hello.") == prompt
    assert in_worker.template.date == "2007-05-06"


def test_a_template_that_reads_no_date_has_none():
    assert chat_of("qwen3").encoder.template.date is None


def spelling(text):
    """Return a row that has the text in every kind of string."""
    messages = [
        {**SYSTEM, "content": text},
        user(text),
        calling(**{text: [text]}),
        {**RESULT, "content": text},
        assistant(f"It is {text} four.{text}", reasoning_content=text),
    ]
    return {"messages": messages, "tools": tools(description=text)}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "marker"),
    [
        ("qwen3", "<|im_end|>"),
        ("llama3_1", "<|eot_id|>"),
        ("mistral_7b_v0_3", "[/INST]"),
        ("glm4moe", "<|user|>"),
    ],
)
def test_a_spelled_marker_gets_the_tokens_of_ordinary_text(name, marker, kind):
    # Under another name the marker keeps its id, and its old spelling is ordinary text.
    source = published(name)
    markers = [each.replace(marker, "<|other|>") for each in sorted(set(MARKER.findall(source)))]
    renamed = Chat(source.replace(marker, "<|other|>"), kind, markers)
    chat = chat_of(name, kind)
    row = spelling(marker)
    assert chat.sequences(row) == renamed.sequences(row)
    assert chat.prompts(row) == renamed.prompts_at_inference(row)
    # As a control, transformers itself takes the spelling for the token.
    assert chat.prompts(row) != chat.prompts_at_inference(row)


def test_the_tags_of_reasoning_and_calls_are_tokens_inside_a_message():
    chat = chat_of("qwen2_5")
    (sequence,) = chat.sequences({"messages": [TURNS[0], assistant("<think><tool_call>")]})
    (answer,) = sequence.answers()
    tokens = chat.theirs.convert_ids_to_tokens(sequence.ids[answer])
    assert tokens == ["<think>", "<tool_call>", "<|im_end|>"]


@pytest.mark.parametrize(
    ("source", "message"),
    [("{% for %}", "not valid Jinja, at line 1"), ("Hello.", "leaves out the answer")],
)
def test_an_unusable_template_is_refused_at_once(source, message):
    with pytest.raises(UserError, match=message):
        Chat(source)


@pytest.mark.parametrize("normalized", [False, True])
def test_a_marker_stays_text_whether_or_not_the_tokenizer_normalizes_it(normalized):
    letters = {letter: number for number, letter in enumerate("<>aeu?0123456789")}
    library = tokenizers.Tokenizer(tokenizers.models.BPE(letters, merges=[]))
    library.normalizer = tokenizers.normalizers.Lowercase()
    library.add_tokens([tokenizers.AddedToken("<e>", normalized=normalized)])
    source = "{% for message in messages %}{{ message.content }}<e>{% endfor %}"
    files = {"tokenizer.json": library.to_str().encode()}
    tokenizer = HuggingFaceTokenizer(files, eod=None).with_setting("chat_template", source)
    tokens = ChatEncoder(ChatTemplate(tokenizer)).prompt_tokens("a<e>")
    assert tokens == [*(letters[letter] for letter in "a<e>"), library.token_to_id("<e>")]


def test_a_template_cannot_reach_python_or_change_a_message():
    for unsafe in ("messages.__class__.__name__", "messages.append(1)", "messages[0].clear()"):
        with pytest.raises(UserError, match="unsafe"):
            Chat("{{ messages[0].keys() }}{{ messages.index(messages[0]) }}{{ " + unsafe + " }}")
