"""Messages and images in, as token ids and pixels; reasoning and answers out, as text."""
