"""Ends an answer at a stop string. Text that may be the start of one is held back until it is known not to be."""

from collections.abc import Sequence


class StopStrings:
    def __init__(self, strings: Sequence[str]) -> None:
        self.found: str | None = None  # the stop string that ended the answer
        self._strings = strings
        self._longest = max(map(len, strings), default=0)
        self._held = ""

    def feed(self, text: str) -> str:
        """The text that can be let through now. The string that ends first wins, however the text was divided."""
        if self.found is not None:
            return ""
        text = self.flush() + text
        hits = []
        for string in self._strings:
            start = text.find(string)
            if start >= 0:
                hits.append((start + len(string), start, string))
        if hits:
            _, start, self.found = min(hits)
            return text[:start]
        start = self._find_partial_match(text)
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        """Gives up the text that was held back."""
        text = self._held
        self._held = ""
        return text

    def _find_partial_match(self, text: str) -> int:
        """Where the longest tail of `text` that could grow into a stop string starts, or else its length."""
        for start in range(max(len(text) - self._longest, 0), len(text)):
            if any(string.startswith(text[start:]) for string in self._strings):
                return start
        return len(text)
