"""Images and video: reading them, and turning them into the pixels that each tower expects."""
