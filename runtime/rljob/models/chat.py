"""Turns messages into tokens with the model's own chat template, and tokens into text.

Templates are not append-only: some drop earlier reasoning or rewrite tool calls. So a conversation is rendered only
once, as the prompt. Each later observation is rendered after a stand-in for the model's turn, and cut out.
"""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rljob.core import reasoning
from rljob.core.episode import IMAGE_DIGESTS, IMAGE_MARK, Message
from rljob.errors import UserError
from rljob.models import tool_calls
from rljob.models.chat_template import ANSWER, MARK, QUESTION, RESULT, ChatTemplate, calling
from rljob.models.control_tokens import ControlTokens, control_names, has_breaks, special_names
from rljob.models.families import sees_images
from rljob.models.images import Images
from rljob.models.resolve import load_config, load_tokenizer, model_folder
from rljob.models.tool_calls import Schema
from rljob_api.model import Model

_REASONING_FIELDS = ("reasoning_content", "thinking")  # of a message, as templates name them
_OPENING_TOKENS = 32  # at a prompt's end, in which a template may have opened the model's reasoning
_SHORTEST_TURN_END = 3  # characters, as in "\nQ:". A shorter text would end turns by chance


class Chat:
    """A model's tokenizer and chat template."""

    def __init__(self, model: Model) -> None:
        folder = model_folder(model, weights=False)
        self.tokenizer = load_tokenizer(model)
        has_processor = any(Path(folder).glob("*processor_config.json"))
        self.images = Images(model) if model.images or (has_processor and sees_images(load_config(model))) else None
        self.image_tokens = self.images.length if self.images else None  # gives how many an image of some size takes
        if model.image_processor_args and not self.images:
            raise UserError(f"model.imageProcessorArgs is set, but {model.name!r} is read as a text model. Remove it.")
        own_template = (self.images and self.images.chat_template) or self.tokenizer.chat_template
        self.tokenizer.chat_template = model.chat_template or own_template
        if not self.tokenizer.chat_template:
            raise UserError(
                f"model.name: {model.name!r} has no chat template. Name an instruction-tuned model, or set "
                'model.chatTemplate; for plain text, to "{% for m in messages %}{{ m.content }}{% endfor %}".'
            )
        self.template = ChatTemplate(self.tokenizer, self.images, model.chat_template_args)
        self._bos = self._tokenizers_opening()
        # A model's own template is used as its makers wrote it, and as a server would use it.
        if model.chat_template:
            sample = self.template.probe([QUESTION])
            if sample and not sample.lstrip().startswith(self._bos):
                bos = json.dumps(self._bos, ensure_ascii=False)
                self.tokenizer.chat_template = "{{ " + bos + " }}" + model.chat_template

        self._formats = self._reasoning_formats()
        frame = self.template.probe([QUESTION, ANSWER, QUESTION])
        controls = control_names(self.tokenizer, [frame, self.template.after_last_turn])
        image_marks = {self.images.mark, self.images.placeholder, IMAGE_MARK} if self.images else set()
        self._controls = ControlTokens(self.tokenizer, controls | image_marks)
        # A prompt may tell the model of its reasoning tags, show it earlier reasoning, and place its images.
        added = self.tokenizer.get_added_vocab()
        tags = {tag for each in self._formats if each.open in added for tag in (each.open, each.close)}
        tags -= set(self._controls.pattern.findall(self.template.between_turns)[:1])
        self._prompt_controls = ControlTokens(self.tokenizer, controls - tags - (image_marks & {IMAGE_MARK}))
        self._image_mark = ControlTokens(self.tokenizer, image_marks & {IMAGE_MARK})
        self._is_plain = not self._controls.pattern.search(frame.removeprefix(self._bos))

        markup = "".join(text for each in self._formats for text in each.markup)
        special = special_names(self.tokenizer)
        self._unspoken = set(self.tokenizer.convert_tokens_to_ids([name for name in special if name not in markup]))
        self._leftover_markup = [name for name in special if name in markup and name not in reasoning.THINK.markup]

    @functools.cached_property
    def turn_end(self) -> str:
        """The token or text with which the template ends the model's turn, or nothing if it has none.

        A base model's end-of-sequence token ends a document, and is seldom the one that ends a turn.
        """
        between = self.template.between_turns
        last = self.template.after_last_turn
        first = self._controls.pattern.match(between.lstrip())
        if first:
            if self.tokenizer.eos_token in self._controls.pattern.findall(between):
                return self.tokenizer.eos_token
            if any(first[0] == each.close for each in self._formats):  # it ends the reasoning too
                return "".join(self._controls.pattern.findall(last)[-1:])
            return first[0]
        if self.template.probe([QUESTION, ANSWER]) == self.template.probe([QUESTION, ANSWER | {"role": "user"}]):
            return ""  # it takes every message for the user's, so what follows one is a cue, such as "Answer:"
        is_closed = last.strip() and between.strip().startswith(last.strip())
        text = last.strip() if is_closed else re.sub(r"\A\s*\n", "\n", between.rstrip())
        return text if len(text) >= _SHORTEST_TURN_END else ""

    @functools.cached_property
    def turn_end_token(self) -> int | None:
        """`turn_end`, if it is one token."""
        return self.tokenizer.get_added_vocab().get(self.turn_end)

    @functools.cached_property
    def call_end(self) -> str:
        """The token with which the template ends a turn that calls tools, where that is not `turn_end`."""
        found = tool_calls.format_of(self.template.rendered_call)
        is_used = found and found.end in self.template.rendered_call and found.end in self.tokenizer.get_added_vocab()
        return found.end if found and is_used else ""

    @functools.cached_property
    def end_tokens(self) -> tuple[int, ...]:
        """The tokens with which the template ends the model's turns."""
        added = self.tokenizer.get_added_vocab()
        return tuple(added[name] for name in (self.turn_end, self.call_end) if name in added)

    def count_tokens(self, conversations: Sequence[list[Message]], tools: list[Schema] | None = None) -> list[int]:
        """The length of each prompt, in which an image counts as one token."""
        if not conversations:
            return []
        texts = self._prompts(conversations, tools)
        for index, conversation in enumerate(conversations):
            # SFT learns a last reply with its reasoning, which some templates drop from a prompt.
            if conversation and conversation[-1]["role"] == "assistant":
                thought = conversation[-1]["content"].rpartition(reasoning.CLOSE)[0]
                if self._prompt_controls.as_text(thought.replace(reasoning.OPEN, "", 1).strip()) not in texts[index]:
                    texts[index] += thought + reasoning.CLOSE
        backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if not backend:
            return [len(self.encode(text)) for text in texts]
        backend.no_padding()
        backend.no_truncation()
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)  # faster, for it keeps no offsets
        return [
            len(self.encode(text) if has_breaks(text) else each) for text, each in zip(texts, encodings, strict=True)
        ]

    def prompt_tokens(
        self, messages: list[Message], tools: list[Schema] | None = None, images: Sequence[list[int]] = ()
    ) -> list[int]:
        """The conversation, and the opening of the model's turn. `images` are the tokens of each image in it."""
        messages = [each if IMAGE_DIGESTS in each else self._image_mark.as_text(each) for each in messages]
        return self._with_images(self.encode(self._prompts([messages], tools or None)[0]), images)

    def _with_images(self, tokens: list[int], images: Sequence[list[int]]) -> list[int]:
        """Puts each image's tokens in the place of its one placeholder."""
        if not self.images:
            return tokens
        placeholder = self.images.placeholder_id
        marks = tokens.count(placeholder)
        if marks != len(images):
            raise UserError(f"the chat template made room for {marks} images, but the messages have {len(images)}")
        waiting = iter(images)
        return [each for token in tokens for each in (next(waiting) if token == placeholder else [token])]

    def turn_tokens(
        self, messages: list[Message], tools: list[Schema], images: Sequence[list[int]]
    ) -> tuple[list[int], list[int]]:
        """The prompt for the last message, which is the model's, and the tokens with which it would write that."""
        *earlier, message = self.template.with_results_placed(messages)
        prompt = self._prompts([earlier], tools or None)[0]
        reply = self._closed(self._reply(earlier, message, tools, prompt), message)
        if reply.count(reasoning.CLOSE) > message["content"].count(reasoning.CLOSE) > 0:
            # The template has added empty reasoning, since it looks for that in a field of its own.
            thought, _, said = message["content"].partition(reasoning.CLOSE)
            apart = {"content": said.lstrip(), "reasoning_content": thought.replace(reasoning.OPEN, "", 1).strip()}
            reply = self._closed(self._reply(earlier, message | apart, tools, prompt), message)
        # The pieces are compared, since templates space reasoning in their own way.
        pieces = re.split("</?think>", self._prompt_controls.as_text(message["content"]))
        pieces += [self._prompt_controls.as_text(str(message.get(key) or "")) for key in _REASONING_FIELDS]
        if any(piece.strip() not in reply for piece in pieces):
            raise UserError("the chat template leaves out a part of the assistant's message. Set model.chatTemplate")
        given = self.encode(prompt)
        whole = self.encode(prompt + reply)
        tokens = whole[len(given) :] if whole[: len(given)] == given else self._controls.continuation(reply)
        return self.prompt_tokens(earlier, tools, images), tokens

    def _reply(self, earlier: list[Message], message: Message, tools: list[Schema], prompt: str) -> str:
        """What the template adds to a prompt for the model's message."""
        whole = self._prompts([[*earlier, message]], tools or None, opens_turn=False)[0]
        if whole.startswith(prompt):
            return whole[len(prompt) :]
        # Some templates move the system message or the tools once there is a reply. After a stand-in, they are absent.
        asked = self._prompts([[QUESTION]], None)[0]
        whole = self._prompts([[QUESTION, message]], None, opens_turn=False)[0]
        if whole.startswith(asked):
            return whole[len(asked) :]
        # Others open the reasoning only in a prompt, where they may also close it at once.
        tags = next((each for each in self._formats if each.open in self.template.turn_opening), reasoning.THINK)
        opening, tag, begun = asked.rpartition(tags.open)
        content = self._prompt_controls.as_text(message["content"])
        thought, _, said = ("", "", content) if tags.close in begun else content.rpartition(tags.close)
        whole = self._prompts([[QUESTION, message | {"content": said.lstrip()}]], None, opens_turn=False)[0]
        if not tag or not whole.startswith(opening):
            raise UserError("the chat template writes a reply otherwise than it asks for one. Set model.chatTemplate")
        rest = whole[len(opening) :].rpartition(tags.close)[2].lstrip()
        if tags.close in begun:
            return rest
        thought = thought.strip().removeprefix(tags.open).lstrip() or message.get("reasoning_content", "")
        return f"{self._prompt_controls.as_text(thought)}\n{tags.close}\n\n{rest}"

    def _closed(self, reply: str, message: Message) -> str:
        """The reply up to the token that ends it, which a base model's template may lack."""
        if message.get("tool_calls") and self.call_end:
            return reply.rstrip().removesuffix(self.call_end) + self.call_end
        after = self.template.after_last_turn.partition(self.turn_end)[2] if self.turn_end else ""
        text = reply.removesuffix(after).rstrip()
        if any(text.endswith(name) for name in self._controls.pattern.findall(text)[-1:] if name in self._reply_ends):
            return text
        return text + (self.turn_end if self.turn_end_token is not None else self.tokenizer.eos_token or "")

    @functools.cached_property
    def _reply_ends(self) -> set[str]:
        """The control tokens with which a reply or a call may end."""
        call = self.template.probe([QUESTION, calling([RESULT])], opens_turn=False).rpartition(MARK)[2]
        found = [self._controls.pattern.findall(text) for text in (self.template.after_last_turn, call)]
        ends = {names[-1] for names in found if names} if found[0] else set()
        return ends | {self.turn_end, self.tokenizer.eos_token}

    def observation_tokens(self, observation: list[Message], end: str, images: Sequence[list[int]] = ()) -> list[int]:
        """The tokens between the model's turn and its next. `end` is what it ended its turn with, if it did end it."""
        messages = self.template.with_calls_written(self._controls.as_text(observation))
        messages = [message | {"content": self._escaped(message["content"])} for message in messages]
        for message in messages:
            if IMAGE_DIGESTS in message:  # whose marks are no text
                message["content"] = message["content"].replace(self._escaped(IMAGE_MARK), IMAGE_MARK)
        return self._with_images(self._observed(messages, end), images)

    def _observed(self, messages: list[Message], end: str) -> list[int]:
        results = [message for message in messages if message["role"] == "tool"]
        messages = self.template.with_results_placed(messages)
        if results and self.template.knows_tools:  # some templates place a result only after a call
            after_call = self.template.after(calling(results), messages)
            if end and end in after_call and not self.call_end:
                return self._controls.continuation(after_call.partition(end)[2])
            if self.call_end:  # which the model may have left out
                rest = after_call.partition(self.call_end)[2]
                return self._controls.continuation(rest if end == self.call_end else self.call_end + rest)
        rest = self.template.after(ANSWER, messages)
        if not end:
            return self._controls.continuation(rest)
        before, found, after = rest.partition(end)
        # Only what the template writes after any message of the model is skipped, since no message can hide in that.
        if found and (self.template.between_turns.startswith(before) or not before.strip()):
            return self._controls.continuation(after)
        # The model chose another of its end tokens, which stands in for the template's.
        closed = self._controls.pattern.match(rest, len(rest) - len(rest.lstrip()))
        return self._controls.continuation(rest[closed.end() :] if closed else rest)

    def text_tokens(self, observation: str) -> list[int]:
        """The tokens of a text that continues the model's own message."""
        return self._controls.continuation(self._escaped(observation))

    def opened_reasoning(self, context: Sequence[int]) -> str:
        """The start of the model's reasoning with which these tokens end, from its tag on. Nothing if there is none."""
        tail = self.decode(context[-_OPENING_TOKENS:], special=True)
        for each in self._formats:
            _, tag, begun = tail.rpartition(each.open)
            # Words after the tag must be the template's own, or a question that names the tag would open it.
            is_prefilled = not begun.strip() or self.template.turn_opening.endswith(tag + begun)
            if tag and is_prefilled and each.close not in begun:
                return tag + begun
        return ""

    def completion(self, tokens: Sequence[int], opened: str) -> str:
        """A turn as rewards read it: without special tokens, and with its reasoning in `<think>` and `</think>`."""
        text = opened + self.decode([token for token in tokens if token not in self._unspoken], special=True)
        for each in self._formats:
            text = each.respelt(text)
        for name in self._leftover_markup:
            text = text.replace(name, "")
        return text

    def after_reasoning(self, tokens: Sequence[int], opened: str) -> str:
        """A turn as the model wrote it, special tokens included, from where its first reasoning ends."""
        text = opened + self.decode(tokens, special=True)
        for each in self._formats:
            if text.lstrip().startswith(each.open.lstrip()):
                return text.partition(each.close)[2]
        return text

    def response_template(self) -> dict[str, Any] | None:
        """What finds tool calls in this model's turns, if its format is known."""
        if not self.template.knows_tools:
            return tool_calls.TAGGED_JSON
        known = tool_calls.format_of(self.template.rendered_call)
        return getattr(self.tokenizer, "response_template", None) or (known.template if known else None)

    def encode(self, text: str) -> list[int]:
        return self._controls.encode(text)

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=not special, clean_up_tokenization_spaces=False)

    def _tokenizers_opening(self) -> str:
        """What the tokenizer puts before a plain text, as Llama's and Gemma's put their BOS."""
        tokens = self.tokenizer.encode("x")
        first = self.tokenizer.encode("x", add_special_tokens=False)[0]
        return self.decode(tokens[: tokens.index(first)], special=True)

    def _reasoning_formats(self) -> list[reasoning.ReasoningFormat]:
        """The formats that the template writes or the tokenizer has a token for, and `<think>`, which any may use."""
        template = str(self.tokenizer.chat_template)
        added = self.tokenizer.get_added_vocab()
        others = [each for each in reasoning.OTHER_FORMATS if each.open in template or each.open in added]
        return [*others, reasoning.THINK]

    def _escaped(self, text: str) -> str:
        return self._controls.as_text(text.encode(errors="replace").decode())

    def _prompts(
        self, conversations: Sequence[list[Message]], tools: list[Schema] | None, opens_turn: bool = True
    ) -> list[str]:
        tools = self._prompt_controls.as_text(tools)
        talks = [self.template.with_calls_written(self._as_data(talk)) for talk in conversations]
        if tools and not self.template.shows_tools:
            example = self.template.example_call.partition(self.turn_end)[0] if self.template.knows_tools else None
            told = tool_calls.instructions(tools, example)
            talks = [[first | {"content": f"{told}\n\n{first['content']}"}, *rest] for first, *rest in talks]
            tools = None
        twice = 2 * self._bos
        texts = self.template.render(talks, tools, opens_turn)
        return [text.removeprefix(self._bos) if text.startswith(twice) else text for text in texts]

    def _as_data(self, messages: list[Message]) -> list[Message]:
        """Escapes control tokens. But under a template that writes none, a prompt that begins with one is formatted."""
        if self._is_plain and self._prompt_controls.pattern.match(messages[0]["content"].lstrip()):
            return messages
        return self._prompt_controls.as_text(messages)
