"""Stop strings."""

from glimmer_local.reply.stops import StopStrings


def test_only_the_tail_of_a_long_text_is_tried_as_the_start_of_a_stop_string():
    tails = []

    class RecordingString(str):
        def startswith(self, tail):
            tails.append(tail)
            return super().startswith(tail)

    text = "x" * 1000
    assert StopStrings([RecordingString("STOP")]).feed(text + "ST") == text
    assert len(tails) <= len("STOP")
