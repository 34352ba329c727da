"""Each API's fields, framing and errors."""
