"""Coverage-guided fuzzers for the parsers that glimmer has of its own. docs/contributing.md says how to run them."""
