"""Ends an answer at a stop string. What may be the start of one is held back until it is known not to be."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, strings: Sequence[str]) -> None:
        self._strings, self._held = strings, ""
        self._longest = max(map(len, strings), default=1)
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """What can be let through now. The string that ends first wins, however the text was divided."""
        if self.found is not None:
            return ""
        text, self._held = self._held + text, ""
        if hits := [(at + len(string), at, string) for string in self._strings if (at := text.find(string)) >= 0]:
            _, at, self.found = min(hits)
            return text[:at]
        near_end = range(len(text))[-self._longest :]
        begun = (at for at in near_end if any(string.startswith(text[at:]) for string in self._strings))
        at = next(begun, len(text))
        self._held = text[at:]
        return text[:at]

    def flush(self) -> str:
        text, self._held = self._held, ""
        return text
