"""Where the model meets its memory: loading and generating."""
