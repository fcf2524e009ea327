"""Writing Markdown."""


def table(header, rows):
    lines = ["| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in row) + " |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else ""


def link(text, heading, page=""):
    anchor = "".join(each for each in heading.lower() if each.isalnum() or each in " -_").replace(" ", "-")
    return f"[{text}]({page}#{anchor})"
