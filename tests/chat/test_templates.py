"""What a template is given beside the messages, what a tokenizer's files add, and datasets of different templates."""

import json
import shutil
from itertools import islice

import pytest

import shardmill
from shardmill.errors import UsageError
from tests.support import generated_chats
from tests.support.building import build, column, rejects, write
from tests.support.chats import chat
from tests.together import vocabulary

DOCUMENTS = [{"title": "Mills", "text": "Wheels turn."}]


def test_documents_that_a_template_leaves_out_are_not_lost_in_silence(tmp_path, small_smol):
    records = [
        {"messages": chat(question, "Yes"), "documents": DOCUMENTS} for question in ("Well?", "Wheels turn. Well?")
    ]
    source = write(tmp_path / "in.jsonl", records)
    options = {"messages_column": "messages"}
    assert build(source, tmp_path / "out", small_smol, max_rejected=1, **options).counts.rows == 1
    assert "leaves out the documents" in rejects(tmp_path / "out")[0].reason
    assert build(source, tmp_path / "ignored", small_smol, documents_column="", **options).counts.rows == 2


def test_records_with_other_documents_are_no_duplicates(tmp_path, small_smol):
    template = write(tmp_path / "t.jinja", generated_chats.templates("thinking")["default"])
    records = [{"messages": chat("a", "b"), "passages": [{"title": "t", "text": text}]} for text in "xyx"]
    options = {"messages_column": "messages", "documents_column": "passages", "chat_template": template}
    assert (
        build(write(tmp_path / "in.jsonl", records), tmp_path / "out", small_smol, dedup="exact", **options).counts.rows
        == 2
    )


def test_a_switch_that_a_template_only_tests_for_is_no_loss(tmp_path, small_smol):
    source = (
        "{{ 'quick' if '/no_think' in messages[0].content else 'slow' }}"
        "{% for m in messages if m.role != 'system' %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    )
    systems = [{"role": "system", "content": text} for text in ("/no_think", "/no_think Be brief.")]
    records = write(tmp_path / "in.jsonl", [{"messages": [system, *chat("a", "b")]} for system in systems])
    options = {"messages_column": "messages", "chat_template": write(tmp_path / "t.jinja", source), "max_rejected": 1}
    assert build(records, tmp_path / "out", small_smol, **options).counts.rows == 1
    assert shardmill.Dataset(tmp_path / "out").decode(0).startswith("quick")
    assert "leaves out the system message" in rejects(tmp_path / "out")[0].reason


def with_config(tokenizer, folder, **settings):
    shutil.copytree(tokenizer, folder, dirs_exist_ok=True)
    config = folder / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    return str(folder)


def test_a_token_of_the_config_mends_a_dataset_without_replace(tmp_path, small_gpt2):
    source = write(tmp_path / "in.jsonl", ["a<call>b"])
    tokenizer = with_config(small_gpt2, tmp_path / "tokenizer", eos_token="<|endoftext|>")
    size = build(source, tmp_path / "out", tokenizer).manifest.tokenizer.vocab_size
    with_config(
        small_gpt2,
        tmp_path / "tokenizer",
        eos_token="<|endoftext|>",
        added_tokens_decoder={size: {"content": "<call>"}},
    )
    assert build(source, tmp_path / "out", tokenizer).manifest.tokenizer.vocab_size == size + 1
    assert column(tmp_path / "out") == [[64, size, 65, size - 1]]
    assert shardmill.Dataset(tmp_path / "out").decode(0) == "a<call>b<|endoftext|>"


@pytest.mark.parametrize(("name", "value"), [("split_special_tokens", True), ("fast_tokenizer_files", ["a.json"])])
def test_a_setting_that_we_do_not_follow_is_refused(tmp_path, small_smol, name, value):
    tokenizer = with_config(small_smol, tmp_path / "tokenizer", **{name: value})
    source = write(tmp_path / "in.jsonl", [{"messages": chat("a", "b")}])
    with pytest.raises(UsageError, match=name):
        build(source, tmp_path / "out", tokenizer, messages_column="messages")


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    """A folder of datasets: "a" and "a2" share a template, "b" has another, and "text" has none."""
    folder = tmp_path_factory.mktemp("sets")
    tokenizer = vocabulary.save_tokenizer(tmp_path_factory.mktemp("tokenizer"))
    source = write(folder / "in.jsonl", [{"messages": chat(str(n), str(n + 1)), "text": str(n)} for n in range(1, 30)])
    templates = {"a": None, "a2": vocabulary.CHAT_TEMPLATE + "\n", "b": "9 " + vocabulary.CHAT_TEMPLATE}
    for name, template in templates.items():
        file = template and write(folder / f"{name}.jinja", template)
        build(source, folder / name, tokenizer, messages_column="messages", chat_template=file)
    build(source, folder / "text", tokenizer)
    return folder


def merge(sources, output, **options):
    return build(sources, output, no_tokenize=False, **options)


def test_datasets_of_different_templates_merge_only_on_request(sets, tmp_path):
    merge([sets / "a", sets / "a2", sets / "text"], tmp_path / "merged")
    merge(tmp_path / "merged", tmp_path / "packed", pack=32)
    with pytest.raises(UsageError, match=r"different chat templates.*--allow-mixed-templates"):
        merge([tmp_path / "packed", sets / "b"], tmp_path / "both")
    merge([tmp_path / "packed", sets / "b"], tmp_path / "both", allow_mixed_templates=True)

    merge(tmp_path / "both", tmp_path / "repacked", pack=32)
    with pytest.raises(UsageError, match="different chat templates"):
        shardmill.Mix({tmp_path / "repacked": 1, tmp_path / "packed": 1})


def test_datasets_of_different_templates_mix_only_on_request_and_resume(sets):
    shardmill.Mix({sets / "a": 1, sets / "a2": 1, sets / "text": 1})
    weights = {sets / "text": 1, sets / "a": 1, sets / "b": 2}
    with pytest.raises(UsageError, match=r"different chat templates.*allow_mixed_templates=True"):
        shardmill.Mix(weights)

    first, second = (
        shardmill.Stream(shardmill.Mix(weights, allow_mixed_templates=True), batch_size=2) for _ in range(2)
    )
    list(islice(first, 3))
    second.load_state_dict(first.state_dict())
    rest = [batch["input_ids"].tolist() for batch in first]
    assert rest
    assert [batch["input_ids"].tolist() for batch in second] == rest


@pytest.mark.parametrize("shown", ["d.text", "d.text | tojson"])
def test_a_document_whose_title_alone_is_shown_is_not_lost_in_silence(tmp_path, small_smol, shown):
    source = (
        f"{{% for d in documents or [] %}}[{{{{ d.title }}}}: {{{{ {shown} if d.text }}}}]{{% endfor %}}"
        "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    )
    body = 'The "wheel" turns.'
    records = [{"messages": chat("a", "b"), "documents": [{"title": "T", key: body}]} for key in ("text", "content")]
    options = {"messages_column": "messages", "chat_template": write(tmp_path / "t.jinja", source), "max_rejected": 1}
    assert build(write(tmp_path / "in.jsonl", records), tmp_path / "out", small_smol, **options).counts.rows == 1
    assert [(reject.position, "documents" in reject.reason) for reject in rejects(tmp_path / "out")] == [
        ("line 2", True)
    ]
