"""The exception for user errors."""


class InputError(Exception):
    """An invalid path, file or config value. The message is one line, and includes a hint."""


def format_one_line(error: object) -> str:
    """Shorten another library's message, or a value from a file, to one line for quoting in an error."""
    return " ".join(str(error).split())[:200]
