"""From messages, tools and images to the token ids and pixels that a model is given."""
