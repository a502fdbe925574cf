"""Turns a question, and what a method declares about it, into prompt ids. Training and evaluation share it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator

from openrlhf_lapo.errors import InputError

INSTRUCTION = "Please think step by step and output the final answer within \\boxed{}."
_PAPER = (
    "You are a helpful assistant. A conversation between User and Assistant. The user asks a question, and the "
    "Assistant solves it. The Assistant first thinks about the reasoning process in the mind and then provides the "
    "user with the answer. The reasoning process is enclosed within <think> and </think> tags, respectively, i.e., "
    "<think> reasoning process here </think> answer here. User: {question} " + INSTRUCTION + " Assistant: <think>"
)
TEMPLATES = {
    "paper": _PAPER,
    "released": _PAPER.replace("<think> and </think>", "<think> </think>").replace("answer here.", "answer here ."),
}
CHAT = "chat"
_OPEN_THINK = re.compile(r"<think>\s*\Z")


def _has_a_place_for_the_question(template: str) -> str:
    if template not in (*TEMPLATES, CHAT) and "{question}" not in template:
        raise ValueError(f"a prompt template must be {', '.join(TEMPLATES)}, {CHAT} or text that holds {{question}}")
    return template


Template = Annotated[str, AfterValidator(_has_a_place_for_the_question)]


@dataclass(frozen=True)
class Declaration:
    """A sentence that opens the assistant's turn, inside the think block or just before it."""

    text: str
    inside: bool = True


class PromptBuilder:
    """`template` is a name in TEMPLATES, "chat" for the model's own, or text that holds `{question}`."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        if template == CHAT and not tokenizer.chat_template:
            raise InputError("the model has no chat template. Use the prompt template `paper`.")
        self._tokenizer = tokenizer
        self._template = TEMPLATES.get(template, template)

    def text(self, question: str, declaration: Declaration | None = None) -> str:
        if self._template == CHAT:
            messages = [{"role": "user", "content": f"{question} {INSTRUCTION}"}]
            prompt = self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        else:
            prompt = self._template.replace("{question}", question)
        if declaration is None:
            return prompt
        # The sentence is added to the rendered text, since chat templates strip reasoning from assistant messages.
        opening = _OPEN_THINK.search(prompt)
        head, think = (prompt[: opening.start()], opening.group()) if opening else (prompt, "<think>")
        if not declaration.inside:
            return f"{head}{declaration.text} {think}"
        return f"{head}{think}{'' if think[-1].isspace() else ' '}{declaration.text}"

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        # A chat template writes its own BOS, and the paper's template is used without one.
        encoded = self._tokenizer(list(texts), add_special_tokens=False, return_attention_mask=False, verbose=False)
        return encoded["input_ids"]

    def ids(self, questions: Sequence[str], declaration: Declaration | None = None) -> list[list[int]]:
        return self.encode([self.text(question, declaration) for question in questions])
