"""One reply to a conversation, the same for every entry point: its prompt, its grammar, and how to read it."""

from typing import Any

import msgspec

from paceline.chat.formats import THINK_CLOSE, THINK_OPEN, call_format, thinks
from paceline.chat.options import ChatOptions
from paceline.chat.parser import ReplyParser, Thinking
from paceline.chat.tools import callable_tools, for_template
from paceline.frontend.intake import Intake
from paceline.frontend.tokenizer import Conversation, plain_messages
from paceline.grammar.lark import json_rule, lark_of, literal
from paceline.outputs import RequestOutput
from paceline.sampling_params import SamplingParams, StructuredOutputsParams, constraint_of

_ANY_TEXT = "(?s:.*)"
_ROLES = ("system", "developer", "user", "assistant", "tool")


class Turn:
    """Renders and tokenises the conversation. Every error is a ValueError that names the cause."""

    def __init__(self, intake: Intake, messages: Conversation, options: ChatOptions) -> None:
        self._tokenizer = intake.tokenizer
        self._schemas = callable_tools(options.tools or (), options.tool_choice)
        self._must_call = options.tool_choice not in ("none", "auto")
        self._parallel = options.parallel_tool_calls and isinstance(options.tool_choice, str)
        tools = list(options.tools or ()) if self._schemas else []
        template = self._tokenizer.chat_template(options.chat_template, tools)
        self._spelling = call_format(intake.config.tool_call_parser, template)
        shown = for_template(plain_messages(messages), tools, template, self._spelling)
        arguments: dict[str, Any] = {
            "chat_template": template,
            "add_generation_prompt": options.add_generation_prompt and not options.continue_final_message,
            "continue_final_message": options.continue_final_message,
            "tools": tools or None,
            **(options.chat_template_kwargs or {}),
        }
        text = self._tokenizer.render_chat(shown, **arguments)
        for message in shown:
            if message["role"] not in _ROLES and message["content"].strip() not in text:
                raise ValueError(f"messages has the role {message['role']!r}, which the chat template would leave out")
        self.prompt: dict[str, Any] = {
            "prompt": text,
            "prompt_token_ids": self._tokenizer.encode(text, add_special_tokens=False),
        }
        self._thinking: Thinking = "never"
        if thinks(intake.config.reasoning_parser, template):
            self._thinking = _thinking(text, shown[-1]["content"] if options.continue_final_message else "")

    def adapt(self, params: SamplingParams) -> SamplingParams:
        """Makes room for reasoning and calls in the request's grammar, and keeps their tags in the text."""
        if not isinstance(params, SamplingParams) or (self._thinking == "never" and not self._schemas):
            return params
        tags = [None if self._thinking == "never" else THINK_CLOSE, self._spelling.closing if self._schemas else None]
        tokens = [token for tag in tags if tag and (token := self._tokenizer.token_id(tag)) is not None]
        hidden = self._tokenizer.decode(tokens, skip_special_tokens=True) != self._tokenizer.decode(tokens)
        return msgspec.structs.replace(
            params,
            structured_outputs=self._constraint(constraint_of(params)),
            skip_special_tokens=params.skip_special_tokens and not hidden,
        )

    def parser(self) -> ReplyParser:
        """For one sample."""
        return ReplyParser(self._thinking, self._spelling, self._schemas, self._parallel)

    def add_messages(self, result: RequestOutput) -> None:
        """`result` is whole, not a piece of a stream."""
        for output in result.outputs:
            output.message = self.parser().message(output.text)

    def _constraint(self, asked: StructuredOutputsParams | None) -> StructuredOutputsParams | None:
        """A JSON format is for the answer, and leaves the model free to call a tool instead."""
        is_json = asked is not None and (asked.json is not None or bool(asked.json_object))
        if self._must_call and asked is not None and not is_json:
            raise ValueError("tool_choice demands a call, which a regex, choice or grammar would rule out")
        rules = {}
        if asked is not None and not self._must_call:
            rules["answer"] = f"%lark {{\n{lark_of(asked)}\n}}"
        if self._must_call or (is_json and self._schemas):
            rules["calls"] = self._calls_rule()
        if not rules:
            return None
        lines = [f"start: {'' if self._thinking == 'never' else 'reasoning'} ({' | '.join(rules)})"]
        rules |= self._reasoning_rules() | (self._function_rules() if "calls" in rules else {})
        return StructuredOutputsParams(grammar="\n".join(lines + [f"{name}: {rule}" for name, rule in rules.items()]))

    def _calls_rule(self) -> str:
        opening, closing, _ = self._spelling
        if closing is None:  # only the tag can tell a call from an answer in JSON; Llama's templates show one a turn
            return "function" if self._must_call else f"{self._tag(opening)} function"
        call = rf'{self._tag(opening)} "\n" function "\n" {self._tag(closing)}'
        return rf'{call} ("\n" {call})*' if self._parallel else call

    def _function_rules(self) -> dict[str, str]:
        heads = [literal(self._spelling.head(name)) for name in self._schemas]
        rules = {f"arguments{index}": json_rule(schema) for index, schema in enumerate(self._schemas.values())}
        return {**rules, "function": " | ".join(f'{head} {rule} "}}"' for head, rule in zip(heads, rules, strict=True))}

    def _reasoning_rules(self) -> dict[str, str]:
        if self._thinking == "never":
            return {}
        token, closing = self._tokenizer.token_id(THINK_CLOSE), THINK_CLOSE.replace("/", r"\/")
        if token is None:
            rules = {"thought[lazy]": f"/{_ANY_TEXT}{closing}/"}
        else:  # the tag may not be spelt out as well, or the parser would see an end where the grammar sees none
            rules = {
                "thought": f"THOUGHT <[{token}]>",
                "THOUGHT": f"/{_ANY_TEXT}/ & ~/{_ANY_TEXT}{closing}{_ANY_TEXT}/",
            }
        rest = r"thought /\n{1,2}/?"
        return {"reasoning": rest if self._thinking == "begun" else f"({self._tag(THINK_OPEN)} {rest})?", **rules}

    def _tag(self, tag: str) -> str:
        """llguidance never matches an added token of the form <...> against text."""
        token = self._tokenizer.token_id(tag)
        return literal(tag) if token is None else f"<[{token}]>"


def _thinking(prompt: str, reply_so_far: str) -> Thinking:
    """Tags in earlier messages are mere text, so only the prompt's end counts."""
    if prompt.rstrip().endswith(THINK_OPEN) or reply_so_far.rfind(THINK_OPEN) > reply_so_far.rfind(THINK_CLOSE):
        return "begun"
    return "never" if reply_so_far or prompt.rstrip().endswith(THINK_CLOSE) else "optional"
