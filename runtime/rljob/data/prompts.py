"""Makes a prompt out of one row: messages, tools, images and an answer."""

import contextlib
import difflib
import inspect
import re
import sys
from typing import Any

from rljob import usercode
from rljob.core.episode import Message
from rljob.data import Row, is_blank, loosely
from rljob.data.formats import as_text
from rljob.data.messages import (
    ToolSchema,
    checked_messages,
    is_image,
    is_sharegpt,
    is_taught,
    tool_schemas,
    turns_in,
    usual_role,
    with_plain_calls,
    without_last_reply,
)
from rljob.errors import UserError
from rljob.processes.pool import check_import
from rljob_api.data import Source
from rljob_api.job import Spec

_ABSENT: Any = object()
_SHAREGPT_COLUMN = "conversations"
_MESSAGES_COLUMN = "messages"
_COMPLETION_COLUMN = "completion"
_IMAGE_KEYS = ("image", "image_url", "url", "path")
_BRACES = re.compile(r"\{\{|\{([^\W\d][\w. -]*)\}|[{}]")


class RowShape:
    """How one source's rows become prompts. Errors say what is wrong, and the caller adds where."""

    def __init__(self, spec: Spec, source: Source, field: str, name: str, needs_prompt: bool = True) -> None:
        data = spec.data
        self.source = source
        self.field = field
        self.agent = source.agent or spec.agent
        self._is_sft_job = spec.is_supervised
        self.has_replies = spec.is_supervised and field.startswith("data.train")  # which are trained on
        self._answer_needed_by = None if self.has_replies else _answer_needed_by(spec, name)

        def setting(key: str, alias: str) -> tuple[Any, str]:
            own = getattr(source, key)
            return (getattr(data, key), f"data.{alias}") if own is None else (own, f"{field}.{alias}")

        self._prompt, self._prompt_setting = setting("prompt_field", "promptField")
        self._answer, self._answer_setting = setting("answer_field", "answerField")
        self._completion, self._completion_setting = setting("completion_field", "completionField")
        self._images, self.images_setting = setting("images_field", "imagesField")
        self._tools, self._tools_setting = setting("tools_field", "toolsField")
        self._template, self._template_setting = setting("prompt_template", "promptTemplate")
        self.system_prompt, system_setting = setting("system_prompt", "systemPrompt")
        reference, self._transform_setting = setting("transform", "transform")
        unread = {
            system_setting: self.system_prompt,
            self._template_setting: self._template,
            self.images_setting: self._images,
            self._tools_setting: self._tools,
            "data.truncation": data.truncation,
        }
        if self.agent.program and (ignored := [name for name, value in unread.items() if value]):
            raise UserError(
                f"{ignored[0]} is set, but {field} is played by a program, which gets the row and writes its own "
                "prompts. Remove it, or set it only for the other sources."
            )
        if reference:
            check_import(reference, self._transform_setting)
        self.transform = usercode.load(reference, self._transform_setting) if reference else None
        needs_prompt = needs_prompt and not self.agent.is_self_contained
        self._needs_prompt = needs_prompt or self._prompt != "prompt" or bool(self._template)
        self._answer_was_named = source.answer_field is not None or (
            data.answer_field != "answer" and not self.has_replies
        )
        self._texts, self._placeholders = _split(self._template or "", self._template_setting)
        if self._template and not self._placeholders:
            raise UserError(f"{self._template_setting} uses no column. Write one in single braces, as in {{question}}.")
        uses_prompt = "prompt" in self._placeholders if self._template else needs_prompt
        self._takes_sharegpt = uses_prompt and self._prompt == "prompt"  # from its usual column, if there is no other
        self.notices: set[str] = set()  # about the rows so far

    @property
    def columns(self) -> set[str]:
        paths = [self._prompt, self._answer, *self._placeholders, self._tools or "tools", *filter(None, [self._images])]
        paths += [self._completion or _COMPLETION_COLUMN, _MESSAGES_COLUMN] if self._is_sft_job else []
        return {*paths, *(path.partition(".")[0] for path in paths)}

    def transformed(self, row: Row) -> Row | None:
        if not self.transform:
            return row
        try:
            with contextlib.redirect_stdout(sys.stderr):
                result = self.transform(dict(row))
        except Exception as error:
            raise UserError(f"{self._transform_setting} failed: {usercode.describe(error)}") from None
        if result is not None and not isinstance(result, dict):
            raise UserError(f"{self._transform_setting} returned {result!r:.60}. Return a dict, or None.")
        return result

    def messages(self, row: Row) -> list[Message]:
        """The row's messages, or none if it lacks a column that they are made from."""
        for name in self._placeholders or ["prompt"]:
            if (self._prompt_in(row) if name == "prompt" else look_up(row, name)) is _ABSENT:
                return []
        return self.for_templates(self.written_messages(row), row)

    def written_messages(self, row: Row) -> list[Message]:
        """The messages, with their roles and tool calls still as the row has them."""
        prompt = self._prompt_in(row)
        if prompt is _ABSENT and not self._needs_prompt:
            return [{"role": "system", "content": self.system_prompt}] if self.system_prompt else []
        if prompt is _ABSENT and (not self._template or "prompt" in self._placeholders):
            raise _no_column(row, self._prompt, self._prompt_setting)
        if turns := turns_in(prompt):
            messages = self._conversation(turns, row)
            if self._template:
                question = self._question_in(messages)
                question["content"] = self._filled(row, question["content"])
        elif self._template:
            messages = [{"role": "user", "content": self._filled(row, prompt)}]
        elif isinstance(prompt, str) and prompt.strip():
            messages = [{"role": "user", "content": prompt}]
        elif self.agent.program:  # which may make of the column what it likes
            return []
        else:
            raise UserError(f"{self._prompt!r} is {prompt!r:.60}, but a prompt is text or a list of messages.")
        if self.has_replies:
            messages = self._with_replies(messages, row)
        if self.system_prompt:
            has_own = usual_role(messages[0]["role"]) == "system"
            return [{"role": "system", "content": self.system_prompt}, *messages[has_own:]]
        return messages

    def for_templates(self, messages: list[Message], row: Row) -> list[Message]:
        """The written messages, with their roles and tool calls as chat templates expect them."""
        messages = [message | {"role": usual_role(message["role"])} for message in messages]
        for message in messages:
            if "tool_calls" in message:
                return with_plain_calls(messages, turns_in(self._prompt_in(row)) or [])
        return messages

    def template_values(self, row: Row) -> list[str]:
        """What the row puts into the template, in order of the columns' names."""
        if not self._template:
            return []
        prompt = self._prompt_in(row)
        if turns := turns_in(prompt):
            prompt = self._question_in(self._conversation(turns, row))["content"]
        return [self._value(row, name, prompt) for name in sorted(set(self._placeholders))]

    def tools(self, row: Row) -> list[ToolSchema] | None:
        """The row's tools. A column that is only called `tools` may hold anything, but not one that the job names."""
        if self._tools is None:
            if "tools" not in row:
                return None
            if (schemas := tool_schemas(row["tools"])) is None:
                self.notices.add("the column 'tools' holds no tool schemas, so the model is not shown it.")
            return schemas or None
        cell = look_up(row, self._tools) if self._tools else None
        if cell is _ABSENT:
            raise _no_column(row, self._tools, self._tools_setting)
        if (schemas := tool_schemas(cell)) is None:
            raise UserError(
                f"{self._tools!r} is {cell!r:.60}, but {self._tools_setting} needs tool schemas, each with a name and "
                "parameters. Make them with data.transform."
            )
        return schemas or None

    def images(self, row: Row) -> list[Any]:
        """The images as the row has them: in their column, or inside the parts of its messages."""
        column = look_up(row, self._images) if self._images else None
        if column is _ABSENT:
            raise _no_column(row, self._images, self.images_setting)
        cells = column if isinstance(column, list) else [column]
        listed = [] if is_blank(column) else cells
        if not (turns := turns_in(self._prompt_in(row))):
            return listed
        parts = [part for message in turns if isinstance(message.get("content"), list) for part in message["content"]]
        inside = [next(filter(None, map(part.get, _IMAGE_KEYS)), None) for part in parts if is_image(part)]
        if not listed and not all(inside):
            raise UserError(f"a message has a part for an image, but no image. Set {self.images_setting}.")
        return listed or inside

    def answer(self, row: Row) -> Any:
        answer = look_up(row, self._answer)
        if answer is _ABSENT and not self._answer_was_named:
            answer = self._last_reply(row)
        if answer is _ABSENT:
            if self._answer_needed_by or self._answer_was_named:
                raise _no_column(row, self._answer, self._answer_setting)
            return None
        if self._answer_needed_by and is_blank(answer):
            raise UserError(
                f"{self._answer!r} is empty, but {self._answer_needed_by} needs an answer. Add it or remove the row."
            )
        return as_text(answer) if isinstance(answer, bytes) else answer

    def _prompt_in(self, row: Row) -> Any:
        prompt = look_up(row, self._prompt)
        if self._takes_sharegpt and self._is_sft_job and _MESSAGES_COLUMN in row:
            # Many sets repeat a conversation's first question as text, in a column beside it.
            lacks_reply = self.has_replies and not self._completion and _COMPLETION_COLUMN not in row
            if prompt is _ABSENT or (lacks_reply and not turns_in(prompt)):
                return row[_MESSAGES_COLUMN]
        if prompt is _ABSENT and self._takes_sharegpt:
            dialogue = row.get(_SHAREGPT_COLUMN)
            return dialogue if is_sharegpt(turns_in(dialogue)) else prompt
        return prompt

    def _conversation(self, turns: list[Any], row: Row) -> list[Message]:
        messages = checked_messages(turns)
        if self.has_replies:  # ShareGPT's turns have lost theirs
            for message, turn in zip(messages, turns, strict=True):
                if turn.get("weight") is not None:
                    message["weight"] = turn["weight"]
        if is_sharegpt(turns):  # a whole dialogue, whose last reply is the model's to write
            while messages and messages[-1]["role"] == "assistant" and not self.has_replies:
                self.notices.add("each ShareGPT dialogue is asked without its last reply.")
                messages.pop()
            if not any(message["role"] == "user" for message in messages):
                raise UserError("the dialogue has no message from the human. Leave it out, with data.transform.")
            system = row.get("system")
            if isinstance(system, str) and system.strip() and messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
        if self.has_replies or usual_role(messages[-1]["role"]) != "assistant":
            return messages
        if not self._is_sft_job or not without_last_reply(messages):
            raise UserError("the prompt ends with the assistant's message. Remove it, with data.transform.")
        self.notices.add("each conversation is asked without its last reply.")
        return without_last_reply(messages)

    def _question_in(self, messages: list[Message]) -> Message:
        """The message that the template rewrites: the last, or in a conversation to learn, the user's last."""
        asked = [message for message in messages if usual_role(message["role"]) == "user"] if self.has_replies else []
        return (asked or messages)[-1]

    def _with_replies(self, messages: list[Message], row: Row) -> list[Message]:
        """The whole conversation to learn. Where a column has the replies, those in the prompt are only examples."""
        ends_with_reply = usual_role(messages[-1]["role"]) == "assistant"
        reply = look_up(row, self._completion or _COMPLETION_COLUMN)
        if self._completion and reply is _ABSENT:
            raise _no_column(row, self._completion, self._completion_setting)
        if self._completion or (reply is not _ABSENT and not ends_with_reply):
            if is_blank(reply) or not isinstance(reply, str | list | int | float):
                raise UserError(f"the reply is {reply!r:.60}, but should be text or messages. Fix or remove the row.")
            replies = checked_messages(turns_in(reply) or [{"role": "assistant", "content": str(reply)}])
            if replies[: len(messages)] == messages:  # the column has the whole conversation
                replies = replies[len(messages) :]
            messages = [each | {"weight": 0} if is_taught(each) else each for each in messages] + replies
        if odd := [each["weight"] for each in messages if each.get("weight", 1) not in (0, 1)]:
            raise UserError(f"a message has the weight {odd[0]!r:.60}. Use 1 to train on it, and 0 not to.")
        if not any(map(is_taught, messages)):
            raise UserError(f"the row has no reply of the assistant's to learn. Set {self._completion_setting}.")
        if is_taught(messages[0]):
            raise UserError("the conversation begins with the assistant's message. Put a prompt before it.")
        last = max(index for index, each in enumerate(messages) if is_taught(each))
        return messages[: last + 1]

    def _last_reply(self, row: Row) -> Any:
        """What ends a whole dialogue, which is its answer if the row has no other."""
        turns = turns_in(self._prompt_in(row))
        if not turns or self.has_replies or not (is_sharegpt(turns) or self._is_sft_job):
            return _ABSENT
        if usual_role(checked_messages(turns[-1:])[0]["role"]) != "assistant":
            return _ABSENT
        self.notices.add("there is no column 'answer', so the answer is each dialogue's last reply.")
        return turns[-1].get("value") if is_sharegpt(turns) else checked_messages(turns[-1:])[0]["content"]

    def _value(self, row: Row, name: str, prompt: Any) -> str:
        is_prompt = name in ("prompt", self._prompt) and prompt is not _ABSENT
        value = prompt if is_prompt else look_up(row, name)
        if value is _ABSENT:
            raise UserError(f"{_no_column(row, name, self._template_setting)} For plain braces, double them.")
        if value is None or (isinstance(value, float) and is_blank(value)):  # pandas has NaN for null
            raise UserError(f"{name!r} is null, but {self._template_setting} uses it. Fill it in.")
        if name == "prompt" and is_blank(value):
            raise UserError(f"{self._prompt!r} is empty. Fill it in or remove the row.")
        return str(as_text(value) if isinstance(value, bytes) else value)

    def _filled(self, row: Row, prompt: Any) -> str:
        values = [self._value(row, name, prompt) for name in self._placeholders]
        if not "".join(values).strip():
            raise UserError(f"every column that {self._template_setting} uses is empty. Fill one in or remove the row.")
        return "".join(text + value for text, value in zip(self._texts, [*values, ""], strict=True))


def _answer_needed_by(spec: Spec, source: str) -> str | None:
    """The reward, in words, that needs this source's rows to have an answer, if any does."""
    for index, reward in enumerate(spec.rewards):
        if not reward.applies_to(source):
            continue
        if reward.type in ("math", "exact", "code"):
            return f"the {reward.type} reward"
        function = usercode.load(reward.function, f"rewards[{index}].function") if reward.function else None
        if callable(function):
            answer = inspect.signature(function).parameters.get("answer")
            if answer and answer.default is answer.empty and "answer" not in reward.args:
                return reward.function
    return None


def _split(template: str, setting: str) -> tuple[list[str], list[str]]:
    """The texts around a template's placeholders, and their names. `}}` is one brace only where it closes `{{`."""
    texts = [""]
    names = []
    unclosed = []
    start = 0
    while found := _BRACES.search(template, start):
        texts[-1] += template[start : found.start()]
        start = found.end()
        if name := found[1]:
            if command := re.search(r"\\[A-Za-z]+\Z", texts[-1]):
                raise UserError(
                    f"{setting} has {command[0]}{found[0]}, which would put the column {name!r} into the prompt. "
                    f"For plain braces, double them. For the column's value in braces, triple them."
                )
            names.append(name)
            texts.append("")
            continue
        texts[-1] += found[0][0]
        if found[0] != "}":
            unclosed.append(found[0])
        elif unclosed and unclosed.pop() == "{{" and template.startswith("}", start):
            start += 1
    texts[-1] += template[start:]
    return texts, names


def look_up(row: Row, path: str) -> Any:
    """The value at a dotted path. A column that is spelt a little differently is added under the spelling in `path`."""
    if path in row:
        return row[path]
    value: Any = row
    for key in path.split("."):
        if isinstance(value, list) and re.fullmatch(r"-?\d+", key) and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        elif not isinstance(value, dict):
            return None if value is None else _ABSENT
        elif key in value:
            value = value[key]
        else:
            alike = [column for column in value if loosely(str(column)) == loosely(key)]
            if len(alike) > 1:
                raise UserError(f"both {alike[0]!r} and {alike[1]!r} could be the column {key!r}. Name one exactly.")
            if not alike:
                return _ABSENT
            value = value.setdefault(key, value[alike[0]])
    return value


def column_of(row: Row, path: str, setting: str) -> Any:
    """The value at a dotted path, which `setting` names and the row must have."""
    value = look_up(row, path)
    if value is _ABSENT:
        raise _no_column(row, path, setting)
    return value


def _no_column(row: Row, path: str, setting: str) -> UserError:
    columns = [str(column)[:60] for column in row][:30]
    close = difflib.get_close_matches(path, columns, n=1)
    remedy = f"Did you mean {close[0]}?" if close and "." not in path else f"Set {setting} to one of them."
    return UserError(f"there is no column {path!r} ({setting}). The columns are {', '.join(columns)}. {remedy}")
