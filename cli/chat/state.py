"""Where a conversation stands: its turns, what waits for the next message, and what can be taken back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from glimmer_local import Conversation, InputError, Reply, RequestKeywords
from glimmer_local.reserve import Reserve

Part = Mapping[str, Any]  # of a message's content
Question = tuple[Part, ...]


@dataclass
class ChatState:
    """A turn joins the conversation only once it has been answered, so a failed or stopped one changes nothing."""

    conversation: Conversation
    request: RequestKeywords
    file: Path | None = None  # that the conversation came from or was last saved to
    attached: list[Sequence[Part]] = field(default_factory=list)  # for the next message, by the line that named them
    _unanswered: Question = ()  # the last question, if it failed or was stopped
    _replaced: Conversation | None = None  # by /clear, /load or /trim. /undo restores it until the next turn.

    def take_question(self, text: str) -> Question:
        """The text after all that is attached."""
        attached = [part for parts in self.attached for part in parts]
        self.attached = []
        self._unanswered = (*attached, {"type": "text", "text": text})
        return self._unanswered

    def last_question(self) -> tuple[Conversation, Question]:
        """The question to ask again, and the conversation before it."""
        if self._unanswered:
            return self.conversation, self._unanswered
        if self.conversation.turns:
            return self._without_last_turn(), self.conversation.turns[-1].question
        raise InputError("There is nothing to ask again.")

    def add_answer(self, history: Conversation, question: Question, reply: Reply) -> None:
        self.conversation = history.answered(question, reply)
        self._unanswered = ()
        self._replaced = None

    def undo(self) -> None:
        if self._replaced is not None:
            self.conversation = self._replaced
        elif self.conversation.turns:
            self.conversation = self._without_last_turn()
        else:
            raise InputError("There is nothing to undo.")
        self._replaced = None
        self._unanswered = ()

    def trim(self) -> int:
        """Forgets the older half of the turns, and returns how many that is."""
        turns = self.conversation.turns
        forgotten = (len(turns) + 1) // 2
        self._replace(replace(self.conversation, turns=turns[forgotten:]))
        return forgotten

    def clear(self) -> None:
        self._replace(replace(self.conversation, turns=()))
        self.attached = []
        self.file = None

    def load(self, path: Path, max_bytes: float, reserve: Reserve) -> None:
        self._replace(Conversation.open(path, max_bytes, reserve))
        self.file = path
        self._unanswered = ()

    def _without_last_turn(self) -> Conversation:
        return replace(self.conversation, turns=self.conversation.turns[:-1])

    def _replace(self, conversation: Conversation) -> None:
        self._replaced = self.conversation
        self.conversation = conversation
