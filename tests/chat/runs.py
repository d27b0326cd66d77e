"""A tiny chat model, conversations for it, and the loss that transformers gives each one alone."""

import json
import random

import tokenizers
import torch
import torch.nn.functional as F
import transformers

from tests.huggingface.models import VOCAB, load_model, save_random_model

WORDS = [f"w{number}" for number in range(VOCAB - 8)]
# The turn's end is also the pad, and the tokenizer's own end token is another.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn> {{ message.role }} {{ message.content }}"
    "<end>{% endfor %}{% if add_generation_prompt %}<turn> assistant{% endif %}"
)
TURN_END = 3


def save_chat_model(folder, name="llama", template=TEMPLATE):
    special = ["<unk>", "<s>", "</s>", "<end>", "<turn>"]
    tokens = [*special, "system", "user", "assistant", *WORDS]
    vocabulary = {token: number for number, token in enumerate(tokens)}
    library = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    library.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    library.add_special_tokens(special)
    library.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 1)]
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=library,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="<end>",
        chat_template=template,
    )
    save_random_model(
        name, folder, changes={"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 512}
    )
    tokenizer.save_pretrained(folder)
    return folder


def conversations(count, seed=0):
    """Each has at most 37 tokens."""
    generator = random.Random(seed)

    def turn(role):
        text = " ".join(generator.choices(WORDS, k=generator.randint(1, 6)))
        return {"role": role, "content": text}

    return [
        [turn(role) for role in ("user", "assistant") * generator.randint(1, 2)]
        for _ in range(count)
    ]


def write_conversations(path, rows):
    path.write_text("".join(json.dumps({"messages": messages}) + "\n" for messages in rows))
    return path


def ids_and_labels(messages, vocabulary):
    """This builds them word by word, without the template."""
    ids = [vocabulary["<s>"]]
    labels = [-100]
    for message in messages:
        header = [vocabulary["<turn>"], vocabulary[message["role"]]]
        body = [*(vocabulary[word] for word in message["content"].split()), TURN_END]
        ids += header + body
        labels += [-100, -100] + (body if message["role"] == "assistant" else [-100] * len(body))
    return torch.tensor(ids), torch.tensor(labels)


def loss_alone(folder, rows, joined=False):
    """Return the mean loss over all labels, and its gradient's norm. `joined` is the control."""
    model = load_model(folder, torch.float64)
    vocabulary = transformers.AutoTokenizer.from_pretrained(folder).get_vocab()
    examples = [ids_and_labels(messages, vocabulary) for messages in rows]
    if joined:
        examples = [tuple(map(torch.cat, zip(*examples, strict=True)))]
    total = sum(
        F.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
        for ids, labels in examples
    )
    loss = total / sum((labels >= 0).sum() for _, labels in examples)
    loss.backward()
    gradients = [parameter.grad.flatten() for parameter in model.parameters()]
    return loss.item(), torch.cat(gradients).norm().item()
