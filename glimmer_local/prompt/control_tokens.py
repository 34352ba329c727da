"""The special tokens that frame Muse Glimmer's messages, and the recipients that are not tools.

A turn is one or more messages, each `<|start|>assistant to=RECIPIENT<|message|>BODY`. The last is closed by `<|eot|>`,
and the others by `<|eom|>`. The part before `<|message|>` is the message's header.
"""

START = "<|start|>"
MESSAGE = "<|message|>"
END_OF_MESSAGE = "<|eom|>"
END_OF_TURN = "<|eot|>"
END_OF_TEXT = "<|end_of_text|>"  # It ends a turn too.

SELF = "self"  # the recipient of reasoning
USER = "user"  # the recipient of an answer
