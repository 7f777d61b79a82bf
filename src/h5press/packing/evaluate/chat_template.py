"""A tokenizer's chat template: the text that it makes of a conversation, and which parts are the assistant's."""

import datetime
import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from h5press.errors import DataError, RecipeError

type Messages = list[dict[str, Any]]

_MARKER = re.compile(r"\{%([-+]?)\s*(end)?generation\s*([-+]?)%\}")
_OPEN, _CLOSE, _STAND_IN = "\U0010fffd", "\U0010fffe", "\U0010fffc"  # no text has these
_REASONING = ("reasoning_content", "thinking", "reasoning")


def _beside(tokenizer: str, name: str) -> str | None:
    """A file of the tokenizer's folder, or of its repository on the Hub."""
    if os.path.exists(tokenizer):
        path = Path(tokenizer if os.path.isdir(tokenizer) else os.path.dirname(tokenizer), name)
        return path.read_text("utf-8") if path.is_file() else None
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(tokenizer, name)).read_text("utf-8")
    except errors.EntryNotFoundError:
        return None


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _as_templates_expect(message: dict[str, Any]) -> dict[str, Any]:
    """Models differ in what they call the reasoning, and Parquet fills what a message lacks with None."""
    given = {key: value for key, value in message.items() if value is not None}
    reasoning = next((given[key] for key in _REASONING if key in given), None)
    return given if reasoning is None else {"thinking": reasoning} | given | {"reasoning_content": reasoning}


class ChatTemplate:
    """`description` has all that its texts depend on."""

    def __init__(self, tokenizer: str) -> None:
        try:
            config = json.loads(_beside(tokenizer, "tokenizer_config.json") or "{}")
            tokens = json.loads(_beside(tokenizer, "special_tokens_map.json") or "{}") | {
                k: v for k, v in config.items() if v
            }
        except ValueError as error:
            raise RecipeError(f"The settings of the tokenizer {tokenizer} are not valid JSON: {error}") from None
        found = _beside(tokenizer, "chat_template.jinja") or config.get("chat_template")
        named = {one["name"]: one["template"] for one in found} if isinstance(found, list) else {"default": found}
        if not named.get("default"):
            raise RecipeError(
                f"The tokenizer {tokenizer} has no chat template, in chat_template.jinja or tokenizer_config.json. "
                "Use that of an instruction-tuned model."
            )
        for_tools = _beside(tokenizer, "additional_chat_templates/tool_use.jinja") or named.get("tool_use")
        self._sources: list[str] = [named["default"], for_tools or named["default"]]
        spelled = {k: v.get("content") if isinstance(v, dict) else v for k, v in tokens.items() if k.endswith("_token")}
        self._tokens = {name: token for name, token in spelled.items() if isinstance(token, str)}
        self.is_marked = all(map(_MARKER.search, self._sources))
        self._today = datetime.datetime.combine(datetime.date.today(), datetime.time())
        is_dated = any("strftime_now" in source for source in self._sources)
        self.description = json.dumps([self._sources, self._tokens, is_dated and self._today.isoformat()])
        try:
            len(self._templates)
        except jinja2.TemplateSyntaxError as error:
            raise RecipeError(f"The chat template of {tokenizer} is not valid: {error}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_templates"}

    @cached_property
    def _templates(self) -> list[jinja2.Template]:
        """A generation block becomes a filter that brackets its text."""
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters |= {"tojson": _to_json, "bracketed": lambda text: f"{_OPEN}{text}{_CLOSE}"}
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": self._today.strftime, **self._tokens}

        def as_filter(tag: re.Match[str]) -> str:
            return f"{{%{tag[1]} {'endfilter' if tag[2] else 'filter bracketed'} {tag[3]}%}}"

        return [jinja.from_string(_MARKER.sub(as_filter, source)) for source in self._sources]

    def _text(self, messages: Messages, tools: Any, asks_for_reply: bool = False) -> str:
        given = {"messages": messages, "tools": tools, "documents": None, "add_generation_prompt": asks_for_reply}
        return self._templates[tools is not None].render(given)

    def apply(self, messages: Messages, tools: Any) -> tuple[str, list[tuple[int, int]]]:
        """The text, and where each of the assistant's turns starts and stops in it."""
        messages = list(map(_as_templates_expect, messages))
        try:
            text = self._text(messages, tools)
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise DataError(f"the chat template rejects the conversation: {error}") from None
        if not _MARKER.search(self._sources[tools is not None]):
            replies = (at for at, message in enumerate(messages) if message["role"] == "assistant")
            return text, [self._turn(text, messages, tools, at) for at in replies]
        brackets = [found.start() - before for before, found in enumerate(re.finditer(f"[{_OPEN}{_CLOSE}]", text))]
        return text.replace(_OPEN, "").replace(_CLOSE, ""), list(zip(brackets[::2], brackets[1::2]))

    def _attempt(self, messages: Messages, tools: Any, asks_for_reply: bool = False) -> str:
        """A template may refuse a part of a conversation that it takes whole."""
        try:
            return self._text(messages, tools, asks_for_reply)
        except jinja2.TemplateError, TypeError, ValueError, LookupError:
            return _STAND_IN

    def _turn(self, text: str, messages: Messages, tools: Any, at: int) -> tuple[int, int]:
        """It is what the reply adds to its prompt. Some templates write earlier messages in another way than the last.
        The reply is then found by what changes when a stand-in takes its place."""
        prompt, replied = self._attempt(messages[:at], tools, True), self._attempt(messages[: at + 1], tools)
        if text.startswith(replied) and replied.startswith(prompt):
            return len(prompt), len(replied)
        changed = [*messages[:at], {"role": "assistant", "content": _STAND_IN}]
        before, found, after = self._attempt([*changed, *messages[at + 1 :]], tools).partition(_STAND_IN)
        start = len(prompt) if text.startswith(prompt) else len(os.path.commonprefix([before, text]))
        kept = len(os.path.commonprefix([after[::-1], text[start:][::-1]]))
        if not (found and start):
            raise DataError(f"the chat template does not show where message {at} is. Mark it with {{% generation %}}")
        ending = self._attempt(changed, tools).partition(_STAND_IN)[2]
        return start, len(text) - kept + len(os.path.commonprefix([ending, text[len(text) - kept :]]))
