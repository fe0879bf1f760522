"""Chat templates in the styles of well-known models, and conversations with their expected masks."""

from itertools import groupby

from tests.support import tokenizers

LLAMA = """{{ bos_token }}
{%- if tools %}{{ '<|start_header_id|>system<|end_header_id|>\\n\\n' + tools | tojson + '<|eot_id|>' }}{% endif %}
{%- for m in messages %}
{{- '<|start_header_id|>' + m.role + '<|end_header_id|>\\n\\n' }}
{%- if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}<|eom_id|>
{%- else %}{{ m.content | trim }}<|eot_id|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start_header_id|>assistant<|end_header_id|>\\n\\n' }}{% endif %}"""

GEMMA = """{{ bos_token }}
{%- for m in messages %}
{%- if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}
{{- '<start_of_turn>' + ('model' if m.role == 'assistant' else m.role) + '\\n' + m.content | trim + '<end_of_turn>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\\n' }}{% endif %}"""

# It strips the reasoning from earlier turns, and gives the last turn an empty block if it has none.
QWEN = """{%- if tools %}{{ '<|im_start|>system\\n' + tools | tojson + '<|im_end|>\\n' }}{% endif %}
{%- for m in messages %}
{{- '<|im_start|>' + m.role + '\\n' }}
{%- if m.role == 'assistant' %}
{%- set parts = m.content.split('</think>') %}
{%- if loop.last %}
{{- '<think>\\n' + (parts[0].replace('<think>', '').strip() if parts | length > 1 else '') + '\\n</think>\\n\\n' }}
{%- endif %}
{{- parts[-1].strip() }}
{%- for call in m.tool_calls or [] %}{{ '<tool_call>' + call.function | tojson + '</tool_call>' }}{% endfor %}
{%- else %}{{ m.content }}{% endif %}
{{- '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""

STYLES = {
    "llama": (LLAMA, ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eom_id|>", "<|eot_id|>"]),
    "gemma": (GEMMA, ["<bos>", "<start_of_turn>", "<end_of_turn>"]),
    "qwen": (QWEN, ["<|im_start|>", "<|im_end|>"]),
}
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

CALL = {"name": "add", "arguments": {"a": 1, "é": "<2>"}}
TOOLS = [{"type": "function", "function": {"name": "add", "description": "Add <numbers>"}}]


def chat(*contents):
    return [{"role": ("user", "assistant")[n % 2], "content": content} for n, content in enumerate(contents)]


PLAIN = [chat("Hi", "Hello!"), chat("assistant", "assistant", "user\n", "Привет 😀", "Same", "Same")]
THINKING = chat("One?", "<think>hidden</think>\n\nFirst", "Two?", "<think>\nshown\n</think>\n\nSecond")
TOOL_USE = [
    {"role": "user", "content": "Sum?"},
    {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]},
    {"role": "tool", "content": "3"},
    {"role": "assistant", "content": "It is 3."},
]


def chat_tokenizer(style, gpt2, folder):
    """The tokenizer's name, and its end-of-turn token."""
    if style == "smol":
        return SMOL, "<|im_end|>"
    template, tokens = STYLES[style]
    settings = {"chat_template": template, "bos_token": tokens[0], "eos_token": tokens[-1]}
    return tokenizers.with_special_tokens(gpt2, folder, tokens, **settings), tokens[-1]


def trained_texts(row, decode):
    runs = groupby(zip(row["input_ids"], row["loss_mask"], strict=True), lambda pair: pair[1])
    return [decode([token for token, _ in run]) for trained, run in runs if trained]
