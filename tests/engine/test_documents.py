"""Packed documents are held to transformers, which runs them one by one."""

import json
import random

import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
import transformers
from engine_support import hub_folder, json_lines, load, rankwise, refusal, save_tiny, shakespeare
from python_steps.documents import encode_documents
from python_steps.files import Refusal
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<end>", "<system>", "<user>", "<assistant>", "<think>", *"abcdefghijklmnop"]
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}> "
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }} <end>{% endgeneration %} "
    "{% else %}{{ m.content }} <end> {% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def save_tokenizer(folder, template=TEMPLATE):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, unk_token="a"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    return tokenizer


def turns(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def save_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def conversations(count):
    draw = random.Random(0)

    def words():
        return " ".join(draw.choices(WORDS[5:], k=draw.randint(1, 4)))

    return [turns(*(words() for _ in range(draw.choice((2, 2, 4))))) for _ in range(count)]


def encoded(folder, record):
    """The words of one record, with those that are learned in capitals."""
    [[_, *ids]] = encode_documents(save_lines(folder / "one.jsonl", [record]), folder)
    return " ".join(WORDS[~i] if i < 0 else WORDS[i].upper() for i in ids)


def loss_one_by_one(model, documents):
    """Each document is its ids, and which of them are learned."""
    terms = []
    for ids, learned in (map(torch.tensor, document) for document in documents):
        logits = model(ids[None, :-1]).logits[0]
        losses = torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
        terms.append(losses[learned[1:].bool()])
    return torch.cat(terms).mean()


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.mark.parametrize(
    ("kind", "changes", "layout"),
    [
        ("gpt2", {}, "cp=2,tp=2,sp=1"),
        ("qwen3", {}, "dp=2,tp=4,mode=2d,zero=3"),
        ("mistral", {"sliding_window": 5}, "dp=1"),
    ],
)
def test_a_packed_step_is_that_of_its_conversations(kind, changes, layout, tmp_path):
    folder = save_tiny(tmp_path / "model", kind, **changes)
    tokenizer, chats = save_tokenizer(folder), conversations(12)
    data = save_lines(tmp_path / "chat.jsonl", [{"messages": chat} for chat in chats])
    marked = tokenizer.apply_chat_template(chats, return_assistant_tokens_mask=True)
    count, room = 0, 0
    for ids in marked["input_ids"]:
        count, room = (count + 1, 32) if len(ids) - 1 > room else (count, room)
        room -= len(ids) - 1
    assert count < len(chats)

    # With this eps, Adam's first step is the gradient's.
    flags = f"--seq-len 32 --batch {count} --epochs 1 --layout {layout} --dtype fp64"
    flags += " --lr 1e8 --eps 1e8 --clip 0 --weight-decay 0"
    run = tmp_path / "run"
    [line] = json_lines("train", "--model", folder, "--data", data, "--out", run, *flags.split())
    model = load(folder, torch.float64)
    loss = loss_one_by_one(model, zip(marked["input_ids"], marked["assistant_masks"], strict=True))
    loss.backward()
    assert line["loss"] == pytest.approx(loss.item(), rel=1e-6)
    stepped = load_file(run / "model/model.safetensors")
    for name, weight in model.named_parameters():
        assert (weight - stepped[name] - weight.grad).norm() <= 3e-6 * weight.grad.norm(), name
    assert transformers.AutoTokenizer.from_pretrained(run / "model").chat_template == TEMPLATE


def test_packed_documents_with_dropout_are_equal_under_a_layout(tmp_path):
    data = save_lines(tmp_path / "d.jsonl", [{"text": "ab" * (2 + i % 9)} for i in range(99)])
    assert json_lines("verify", "--data", data, "--layout", "dp=2,tp=2")[0]["verdict"] == "equal"


def test_what_is_learned_of_each_kind_of_record(tmp_path):
    save_tokenizer(tmp_path)
    assert encoded(tmp_path, {"text": "a b"}) == "A B <END>"
    assert encoded(tmp_path, {"text": "a b <end>"}) == "A B <END>"
    assert encoded(tmp_path, {"prompt": "a b", "completion": " c"}) == "a b C <END>"
    *prompt, last = turns("a", "b", "c", "d")
    assert encoded(tmp_path, {"prompt": prompt, "completion": [last]}) == (
        "<user> a <end> <assistant> b <end> <user> c <end> <assistant> D <END>"
    )


THINKS_LAST = TEMPLATE.replace(
    "{% generation %}", "{% generation %}{% if loop.last %}<think> {% endif %}"
)
SYSTEM_LAST = TEMPLATE.replace("{% else %}", "{% else %}{% if loop.last %}<system> {% endif %}")
ENDS_ALL = TEMPLATE.replace("<assistant> {% endif %}", "<assistant> {% else %}p{% endif %}")


@pytest.mark.parametrize(
    ("template", "last"),
    [(THINKS_LAST, "<THINK> B <END>"), (SYSTEM_LAST, "B <END>"), (ENDS_ALL, "B <END> P")],
    ids=["a thought", "a system message", "an ending"],
)
def test_a_template_that_treats_the_last_turn_otherwise(template, last, tmp_path):
    save_tokenizer(tmp_path, template)
    assert encoded(tmp_path, {"messages": turns("a", "b", "c", "b")}) == (
        f"<user> a <end> <assistant> B <END> <user> c <end> <assistant> {last}"
    )


def test_a_template_that_hides_an_answer_is_refused(tmp_path):
    save_tokenizer(tmp_path, THINKS_LAST.replace("{{ m.content }} <end>{% endg", "<end>{% endg"))
    with pytest.raises(Refusal, match="hides where message 2 is"):
        encoded(tmp_path, {"messages": turns("a", "b", "c", "d")})


def test_messages_with_tool_calls_parts_and_weights(tmp_path):
    calls = "{% for call in m.tool_calls %}{{ call.keys() | join(' ') }} {% endfor %}"
    save_tokenizer(
        tmp_path,
        THINKS_LAST.replace("{{ m.content }} <end>{% endg", calls + "{{ m.content }} <end>{% endg"),
    )
    messages = turns("a", None, "b", None, "c", "")
    messages[1]["tool_calls"], messages[3]["tool_calls"] = [{"d": 1}], [{"e": 1}]
    messages[5]["weight"] = 0
    expected = "<user> a <end> <assistant> D <END> <user> b <end> <assistant> E <END> <user> c"
    table = pa.Table.from_pylist([{"messages": messages, "at": 1}])
    times = pa.array([1], pa.timestamp("ns"))
    pa.parquet.write_table(table.set_column(1, "at", times), tmp_path / "one.parquet")
    messages[0]["content"] = [{"type": "text", "text": "a"}]
    assert (
        encoded(tmp_path, {"messages": messages}) == f"{expected} <end> <assistant> <think> <end>"
    )
    jsonl, parquet = (list(encode_documents(file, tmp_path)) for file in tmp_path.glob("one.*"))
    assert jsonl == parquet


def test_every_way_to_save_records_gives_one_loss(tmp_path):
    records = [{"prompt": "é" * (1 + i % 5), "completion": "ab\u2028" * 3} for i in range(40)]
    lines = "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in records)
    save_lines(tmp_path / "plain.jsonl", records)
    (tmp_path / "windows.txt").write_text(lines, "utf-8-sig", newline="")
    (tmp_path / "wide.txt").write_text(lines, "utf-16", newline="")
    (tmp_path / "array").write_text(json.dumps(records[:9], indent=2) + json.dumps(records[9:]))
    pa.parquet.write_table(pa.Table.from_pylist(records), tmp_path / "table")
    reports = [
        json_lines("train", "--data", file, "--steps", 0, "--holdout", 0.5, cwd=tmp_path)
        for file in ("plain.jsonl", "windows.txt", "wide.txt", "array", "table")
    ]
    assert reports[0][0]["eval_loss"] > 0 and reports == reports[:1] * 5


def test_a_long_document_is_cut_with_a_note(tmp_path):
    records = [{"prompt": "p" * 20, "completion": "c" * 9}, {"text": ""}, {"text": "abc"}]
    data = save_lines(tmp_path / "d.jsonl", records)
    flags = ["--seq-len", 8, "--batch", 1, "--epochs", 2, "--json"]
    result = rankwise("train", "--data", data, *flags, cwd=tmp_path)
    assert "cut 1 of 3 documents" in result.stderr and "--seq-len 28" in result.stderr
    assert len(result.stdout.splitlines()) == 4  # two pieces are all prompt


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"text": "a', "not JSON"),
        ('{"instruction": "a"}', "{instruction: str}"),
        ('{"text": null}', "{text: null}"),
        ('{"text": "\\ud83d"}', "half of a character"),
        ("7", "it is int"),
        ('{"messages": [{"from": "human"}]}', "message 1 is {from: str}"),
        (json.dumps({"messages": turns("a")}), "role `assistant`"),
        (json.dumps({"messages": turns("a", "b")}), "chat template"),
    ],
)
def test_a_bad_line_is_named(line, message, tmp_path):
    (data := tmp_path / "d.jsonl").write_text('{"text": "a"}\n\n' + line)
    with pytest.raises(Refusal) as error:
        list(encode_documents(data, None))
    assert "line 3: " in str(error.value) and message in str(error.value)


@pytest.mark.parametrize(
    ("name", "message"),
    [("d.csv", "Give JSONL"), ("d.parquet", "not Parquet"), ("d.jsonl", "line 1")],
)
def test_structured_data_is_never_taken_for_text(name, message, tmp_path):
    (tmp_path / name).write_text("a,b\n" * 999)
    assert message in refusal("train", "--data", name, cwd=tmp_path)


def test_documents_with_nothing_to_learn_are_refused(tmp_path):
    save_lines(tmp_path / "d.jsonl", [{"prompt": "abc", "completion": ""}] * 9)
    assert "no sequence" in refusal("train", "--data", "d.jsonl", cwd=tmp_path)


@pytest.mark.slow
def test_smollm2_learns_from_a_chat_file(tmp_path, monkeypatch):
    monkeypatch.undo()
    folder = hub_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    lines = shakespeare().read_text()[:2000].replace("\n\n", "\n").splitlines()
    chats = [turns(*lines[i : i + 2]) for i in range(0, 20, 2)]
    data = save_lines(tmp_path / "chat.jsonl", [{"messages": chat} for chat in chats])
    flags = "--seq-len 72 --batch 2 --steps 3 --holdout 0.2 --lr 1e-4 --no-shuffle"
    flags += f" --layout dp=2,zero=3 --out {tmp_path}/run"
    first, _, last = json_lines("train", "--model", folder, "--data", data, *flags.split())
    assert last["eval_loss"] < first["initial_eval_loss"]

    tokenizer, documents = transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model"), []
    for chat in chats[:2]:  # no two fit in one sequence
        ids = tokenizer.apply_chat_template(chat)["input_ids"]
        prompt = tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"]
        documents.append((ids, [i >= len(prompt) for i in range(len(ids))]))
    assert first["loss"] == pytest.approx(loss_one_by_one(load(folder), documents).item(), rel=1e-5)
    tuned = load(tmp_path / "run/model")
    assert tuned.generate(torch.tensor([prompt]), max_new_tokens=2).shape[1] > len(prompt)
