"""Conversations that a seed draws, each in the plain form that transformers takes and in a form of another trainer."""

import json
import random

WORDS = ["mill", "wheel", "Привет", "😀", "a.b", "12", "user", "x\ny", '"q"', "{z}"]
OFF = [
    {"weight": 0},
    {"train": False},
    {"loss": False},
    {"loss_weight": 0.0},
    {"loss_mask": 0},
    {"step_loss_mask": 0},
    {"loss_scale": 0},
    {"masked": True},
]
ON = [{}, {}, {"weight": 1}, {"loss_weight": 1.0}, {"masked": False}, {"train": None}]
TOOLS = [{"type": "function", "function": {"name": "find", "description": "Find it", "parameters": {}}}]

# It reads documents, reasoning, a tool's data and a switch, each in the way of some well-known template.
_TURNS = """
{%- if documents %}<|im_start|>documents
{%- for d in documents %} {{ d.title }}: {{ d.text }}{% endfor %}<|im_end|>{% endif %}
{%- for m in messages %}
{%- if m.role == 'system' %}
{{- '<|im_start|>system ' + ('quick' if '/no_think' in m.content else 'slow') + '\\n' }}
{{- m.content.replace('/no_think', '').strip() or 'Be kind.' }}<|im_end|>
{%- elif m.role == 'assistant' %}{{ '<|im_start|>assistant\\n' }}{% generation %}
{%- if m.FIELD %}<think>{{ m.FIELD }}</think>{% endif %}{{ m.content }}
{%- for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|im_end|>{% endgeneration %}
{%- elif m.role == 'tool' %}{{ '<|im_start|>tool\\n' }}{{ m.content | tojson }}<|im_end|>
{%- else %}{{ '<|im_start|>user\\n' + m.content }}<|im_end|>{% endif %}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""


def templates(reasoning_field):
    default = _TURNS.replace("FIELD", reasoning_field)
    return {"default": default, "tool_use": "<|im_start|>tools {{ tools | tojson }}<|im_end|>" + default}


class Drawn:
    """One conversation. `record` is what a build reads, and `arguments` is the same for apply_chat_template."""

    def __init__(self, seed):
        self._chance = chance = random.Random(seed)
        self.record = {"messages": []}
        self.arguments = {"conversation": []}
        self.is_trained = []  # for each turn of the assistant
        if chance.random() < 0.5:
            text = chance.choice(["/no_think", f"{self._text()} /no_think", self._text()])
            self._add({"role": "system", "content": text}, content=self._in_parts(text))
        rounds = chance.randint(1, 3)
        for number in range(rounds):
            text = self._text()
            self._add({"role": "user", "content": text}, content=self._in_parts(text))
            if chance.random() < 0.3:
                self._add_call_and_result()
            self._add_answer(is_trained=number == rounds - 1 or chance.random() < 0.5)
        if chance.random() < 0.3:
            self._attach("documents", [{"title": self._text(), "text": self._text()}])

    def _add(self, plain, **other_form):
        self.arguments["conversation"].append(plain)
        self.record["messages"].append(plain | other_form)

    def _attach(self, name, value):
        if name in self.arguments:
            return
        self.arguments[name] = value
        if self._chance.random() < 0.5:
            self.record[name] = self._chance.choice([value, json.dumps(value)])
        else:
            self.record.setdefault("chat_template_kwargs", {})[name] = value

    def _add_answer(self, *, is_trained):
        chance = self._chance
        plain = {"role": "assistant", "content": self._text()}
        other_form = {"content": self._in_parts(plain["content"]), **chance.choice(ON if is_trained else OFF)}
        if chance.random() < 0.6:
            reasoning = self._text()
            names = chance.sample(["reasoning_content", "reasoning", "thinking"], chance.randint(1, 2))
            plain |= dict.fromkeys(names, reasoning)
            if chance.random() < 0.3:
                part = chance.choice(
                    [{"type": "reasoning", "value": reasoning}, {"type": "thinking", "thinking": reasoning}]
                )
                other_form |= dict.fromkeys(names) | {"content": [part, {"type": "text", "text": plain["content"]}]}
            else:
                other_form[names[0]] = self._in_parts(reasoning)
        self._add(plain, **other_form)
        self.is_trained.append(is_trained)

    def _add_call_and_result(self):
        function = {"name": "find", "arguments": {"what": self._text()}}
        plain = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
        as_part = {"content": [{"type": "tool_call", "value": json.dumps(function)}], "tool_calls": None}
        self._add(plain, **self._chance.choice([{}, as_part]))
        self.is_trained.append(True)
        results = [
            self._text(),
            {"text": self._text()},
            [{"text": self._text()}, {"text": self._text()}],
            [{"type": "book", "year": 1901}],
            [{"type": "text", "text": self._text(), "page": 3}],
        ]
        self._add({"role": "tool", "content": self._chance.choice(results)})
        self._attach("tools", TOOLS)

    def _text(self):
        return " ".join(self._chance.choices(WORDS, k=self._chance.randint(1, 4)))

    def _in_parts(self, text):
        key = self._chance.choice([None, "text", "value", "content"])
        cut = self._chance.randint(0, len(text))
        return [{"type": "text", key: piece} for piece in (text[:cut], text[cut:])] if key else text
