"""How replies, reports and errors look."""
