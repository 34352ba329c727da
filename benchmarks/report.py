"""The benchmarks print Markdown tables, which go into the docs as they are."""

MIB = 2**20


def print_header(*titles, text_columns=(0,)):
    """Columns hold numbers and are aligned to the right, but for those whose indices are in `text_columns`."""
    print_row(*titles)
    rules = ["---" if column in text_columns else "---:" for column in range(len(titles))]
    print(f"|{'|'.join(rules)}|")


def print_row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)
