"""Conversations as text: reading them, rendering them with a chat template, and finding the assistant's turns.

Before any record is read, `template.py` chooses the template and `probing.py` learns its habits, which `style.py`
holds. Then each record goes through these steps:

1. `conversation.py` reads its messages. For a preference record, `preference.py` first picks one side.
   `content.py` joins their parts, and `trained_turns.py` chooses what to train on, by the keys in `switches.py`.
2. `tool_calls.py` brings its roles and tool calls to the form that the template takes.
3. `spans.py` renders it, and finds the text to train on by the marks of `marks.py`.
4. `untrained_parts.py` takes out of that text the parts that are switched off.
"""
