"""Source locations. A node's `source` is one string: "file:line in name", or either part alone.

The name identifies one of the user's ops within its graph, as "encoder.fc1/linear" or "Gemm 'scores'" does.
"""

import linecache
import re

BACKWARD = ".backward"  # ends the name of an op's gradient
UPDATE = "/update"  # follows a parameter's name, for the optimizer's work on it
_WITH_LINE = re.compile(r"(.*?:\d+)(?: in (.*))?", re.DOTALL)
_SCRIPT_PATH = re.compile(r"(?<![\w/:.])/\S[^\n\"':;,]{0,1024}?\.(?:py|ipynb)\b")
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/(.*)", re.DOTALL)
_captured_lines: set[str] = set()


def source_at(line: str | None, name: str) -> str:
    return f"{line} in {name}" if line else name


def line_of(source: str | None) -> str | None:
    found = _WITH_LINE.fullmatch(source or "")
    return found[1] if found else None


def name_of(source: str | None) -> str | None:
    found = _WITH_LINE.fullmatch(source or "")
    return found[2] if found else source


def op_of(name: str) -> str:
    """The kind of op, such as "linear.backward" or "Gemm"."""
    return re.sub(r"#\d+", "", name.partition(" '")[0].rpartition("/")[2])


def place_of(source: str | None) -> str | None:
    """The line, or for a node that has none, the name."""
    return line_of(source) or source


def portable(source: str) -> str:
    """The source for a file that may be handed on: it names no folder of the machine that it was written on."""
    line = line_of(source) or ""
    is_private = line.startswith(("/", "../")) or line in _captured_lines
    return without_folders(_short_path(line) + source[len(line) :] if is_private else source)


def without_folders(text: str) -> str:
    """Shortens the absolute paths of Python files in any text, such as a message or a stack trace."""
    return _SCRIPT_PATH.sub(lambda found: _short_path(found[0]), text)


def _short_path(path: str) -> str:
    """The path from an installed package, or else the file's name."""
    installed = _INSTALLED.fullmatch(path)
    return installed[1] if installed else path.rpartition("/")[2]


def captured(line: str) -> str:
    """Marks a line as one that this process has run."""
    _captured_lines.add(line)
    return line


def quoted(line: str | None) -> str:
    """The text of a captured line. Any other may come from a model's file, which must not get local files read."""
    if line not in _captured_lines:
        return ""
    file, _, number = str(line).rpartition(":")
    return linecache.getline(file, int(number)).strip()
