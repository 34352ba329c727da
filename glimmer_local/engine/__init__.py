"""Where the model meets its memory: planning, loading and generating."""
