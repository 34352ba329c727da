"""Weight formats, one to a file, and the small language in which each says how to decode itself."""
