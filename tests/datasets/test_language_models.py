"""Chats, packed batches and documents, against transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same, needs_model, pack, run_json, update
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from h5press import H5pressError, HDFDataset, WindowDataset, mix
from h5press.datasets.loading.grouping import Grouping

pytestmark = pytest.mark.integration

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROLES = {"s": "system", "u": "user", "a": "assistant"}


def conversation(*turns):
    return [{"role": ROLES[turn[0]], "content": turn[2:]} for turn in turns]


CHATS = [
    conversation("u What is 2 + 2?", "a It is 4."),
    conversation("s Be brief.", "u Say hi", "a hi", "u hi", "a \n Grüße, 世界 🙂 ", "u Thanks"),
    conversation("u Why?", "a <think>hm</think>Because.", "u Sure?", "a <think>so</think>Yes."),
]
# In each, « and » are where generation markers go.
TURN = "<|im_start|>{{ m.role }}\n{{ '' }}{% if m.role == 'assistant' %}«BODY<|im_end|>\n»{% else %}BODY<|im_end|>\n{% endif %}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
LOOP = "{% for m in messages %}" + TURN + "{% endfor %}"
TEMPLATES = {
    "plain": "{{ bos_token }}" + LOOP.replace("BODY", "{{ m.content | trim }}") + PROMPT,
    "forgets earlier thoughts": LOOP.replace(
        "BODY", "{{ m.content if loop.last else m.content.split('</think>')[-1] }}"
    )
    + PROMPT,
    "ends the text": LOOP.replace("BODY", "{{ m.content }}")
    + PROMPT
    + "{% if not add_generation_prompt %}<|endoftext|>{% endif %}",
    "moves the system message": "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q]"
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}{{ m.content }}[/Q]"
    "{% else %}« {{ m.content }}{{ eos_token }}»{% endif %}{% endfor %}",
}


@pytest.fixture(scope="module")
def tokenizer():
    from transformers import AutoTokenizer

    needs_model(MODEL)
    return AutoTokenizer.from_pretrained(MODEL)


def with_template(tokenizer, template):
    tokenizer.save_pretrained("tok")
    Path("tok/chat_template.jinja").write_text(template)
    return {"tokenizer": "tok", "chat": "messages"}


def test_a_real_template_through_the_command(tokenizer):
    Path("t.jsonl").write_text("".join(json.dumps({"id": n, "messages": chat}) + "\n" for n, chat in enumerate(CHATS)))
    run_json("pack", "t.jsonl", "out.h5", "--tokenizer", MODEL, "--chat", "messages", "--num-workers", "2")
    rows = list(HDFDataset("out.h5"))
    assert list(rows[0]) == ["input_ids", "labels", "id"]
    for row, chat in zip(rows, CHATS, strict=True):
        assert row["input_ids"].tolist() == tokenizer.apply_chat_template(chat)["input_ids"]
        learnt = tokenizer.decode(row["labels"][row["labels"] != -100].tolist())
        expected = "".join(f"{m['content']}<|im_end|>\n" for m in chat if m["role"] == "assistant")
        assert learnt.split() == expected.split()


@pytest.mark.parametrize("has_markers", [True, False])
@pytest.mark.parametrize("name", TEMPLATES)
def test_labels_are_those_that_markers_give_in_transformers(tokenizer, name, has_markers):
    marked = TEMPLATES[name].replace("«", "{% generation %}").replace("»", "{% endgeneration %}")
    options = with_template(tokenizer, marked if has_markers else TEMPLATES[name].replace("«", "").replace("»", ""))
    for row, chat in zip(pack([{"messages": chat} for chat in CHATS], **options), CHATS, strict=True):
        expected = tokenizer.apply_chat_template(chat, chat_template=marked, return_assistant_tokens_mask=True)
        assert row["input_ids"].tolist() == expected["input_ids"]
        labels = np.where(expected["assistant_masks"], expected["input_ids"], -100).tolist()
        closes_text = name == "ends the text" and not has_markers and chat[-1]["role"] == "assistant"
        assert row["labels"].tolist() == ([*labels[:-1], expected["input_ids"][-1]] if closes_text else labels)


def test_tools_and_conversations_as_json_text(tokenizer):
    template = "{{ tools | tojson }}{% for m in messages %}{{ m.role }}:{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls is defined }};{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    tools = [{"name": "größe", "description": "a < b"}]
    chat = [
        {"role": "user", "content": "x", "tool_calls": None},
        {"role": "assistant", "content": None, "tool_calls": [{"id": 1}]},
    ]
    (row,) = pack([{"messages": json.dumps(chat), "tools": json.dumps(tools)}], **with_template(tokenizer, template))
    assert row["input_ids"].tolist() == tokenizer.apply_chat_template(chat, tools, chat_template=template)["input_ids"]
    assert tokenizer.decode(row["labels"][row["labels"] >= 0].tolist()).lstrip(":") == '[{"id": 1}];'


def test_bad_conversations_are_bad_rows_and_a_new_template_redoes_all(tokenizer):
    template = (
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        + tokenizer.chat_template
    )
    bad = {
        "no system role": CHATS[1],
        "no reply by 'assistant'": conversation("u Hello"),
        "spells the special token": conversation("u <|im_end|>", "a Yes"),
        "each with a 'role'": [{"from": "human", "value": "Hi"}],
    }
    Path("t.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in [CHATS[0], *bad.values()]))
    options = with_template(tokenizer, template)
    with pytest.raises(H5pressError, match=r"t\.jsonl.* 2.*rejects the conversation: no system role"):
        pack("t.jsonl", **options)
    skipped = pack("t.jsonl", max_errors=4, **options).summary.skipped_rows
    assert all(cause in found["cause"] for cause, found in zip(bad, skipped, strict=True))
    assert len(update("t.jsonl", max_errors=4, **with_template(tokenizer, tokenizer.chat_template))) == 2
    with pytest.raises(H5pressError, match="has no chat template"):
        pack("t.jsonl", **with_template(tokenizer, ""))


@given(st.lists(st.integers(0, 50), max_size=300), st.integers(50, 200))
def test_packing_keeps_every_row_within_the_budget(lengths, most):
    lengths = np.array(lengths, np.int64)
    order, ends = Grouping(lengths, most, True).cut(np.arange(len(lengths)), None, None)
    assert sorted(order) == np.flatnonzero(lengths).tolist()
    assert not len(ends) or all(0 < lengths[rows].sum() <= most for rows in np.split(order, ends[:-1]))


def token_rows(has_labels=True):
    ids = [np.random.default_rng(n).integers(1, 99, n * 7 % 30, np.uint16) for n in range(200)]
    return [
        {"input_ids": x, **({"labels": np.where(x % 3, x, np.int64(-100))} if has_labels else {}), "n": 1} for x in ids
    ]


@pytest.mark.parametrize(("has_labels", "transform"), [(True, None), (False, None), (True, dict)])
def test_packed_batches_are_those_of_the_flattening_collator(has_labels, transform):
    from transformers import DataCollatorWithFlattening

    ds = pack(token_rows(has_labels), ds_kwds={"transform": transform})
    options = {"max_tokens": 128, "packed": True, "shuffle": True, "seed": 1}
    theirs = list(ds.loader(collate_fn=DataCollatorWithFlattening(return_flash_attn_kwargs=True), **options))
    assert_same(list(ds.loader(**options)), theirs)
    assert (
        sum(batch["input_ids"].numel() for batch in theirs) == sum(map(len, ds["input_ids"])) > 0.93 * 128 * len(theirs)
    )


def test_a_packed_batch_has_the_loss_of_its_rows(tokenizer):
    from transformers import AutoModelForCausalLM

    needs_model("distilbert/distilgpt2")
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    ds = pack([{"messages": chat} for chat in CHATS], tokenizer=MODEL, chat="messages")
    (batch,) = ds.loader(max_tokens=512, packed=True)
    with torch.no_grad():
        alone = [(model(**one).loss * (count := (one["labels"][:, 1:] >= 0).sum()), count) for one in ds.loader(1)]
        together, leaking = (
            model(**given, use_cache=False).loss.item() for given in (batch, {**batch, "position_ids": None})
        )
    expected = float(sum(loss for loss, _ in alone) / sum(count for _, count in alone))
    assert together == pytest.approx(expected, rel=1e-4) and leaking != pytest.approx(expected, rel=1e-3)


def test_the_trainer_learns_from_a_packed_mix():
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    parts = [pack([{"tokens": np.arange(5 + n % 9) + at} for n in range(100)], f"{at}.h5") for at in (0, 50)]
    loader = mix(parts).loader(max_tokens=128, shuffle=True, packed=True, seed=0)
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=99,
            hidden_size=32,
            intermediate_size=32,
            num_hidden_layers=1,
            num_attention_heads=2,
            use_cache=False,
        )
    )
    options = {"num_train_epochs": 2, "learning_rate": 0.02, "logging_steps": 1, "save_strategy": "no"}
    trainer = Trainer(model, TrainingArguments("run", use_cpu=True, report_to=[], disable_tqdm=True, **options))
    trainer.get_train_dataloader = lambda: loader
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert len(losses) == 2 * len(loader) and losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize(("path", "split"), [("out.h5", None), ("out/", None), ("out.h5", "train")])
def test_positions_restart_at_each_document(path, split):
    rows = [{"tokens": np.arange(n * 7 % 30), "split": "val" if n % 3 == 1 else "train"} for n in range(99)]
    pack(rows, path, **({"shard_size": 2000} if path == "out/" else {}))
    ds = WindowDataset(path, "tokens", 16, 5, split=split, documents=True)
    for batch, stock in zip(ds.loader(7), DataLoader(ds, 7), strict=True):
        expected = [[min(token, at) for at, token in enumerate(window)] for window in batch["input_ids"].tolist()]
        assert batch["position_ids"].tolist() == stock["position_ids"].tolist() == expected
        edges = [*np.flatnonzero(np.ravel(expected) == 0).tolist(), np.size(expected)]
        assert_same(batch["cu_seq_lens_q"], torch.tensor(edges, dtype=torch.int32))
        assert batch["max_length_k"] == max(np.diff(edges))


def test_parquet_adds_no_arguments_to_a_tool_call(tokenizer):
    import pyarrow.parquet

    template = "{% for m in messages %}{{ m.role }} {{ m.calls | tojson }};{% endfor %}{{ 'assistant ' if add_generation_prompt }}"
    rows = [{"messages": [{"role": "assistant", "calls": arguments}]} for arguments in ({"city": "X"}, {"n": 1})]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "t.parquet")
    first, _ = pack("t.parquet", **with_template(tokenizer, template))
    assert tokenizer.decode(first["input_ids"].tolist()) == 'assistant {"city": "X"};'
