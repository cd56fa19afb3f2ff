"""Following a page of the manual as a reader would."""

import re
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
# The lines of a result that do not depend on the machine's rounding.
STABLE = re.compile(r"(PASSED|FALSIFIED|  (proved|where|input|equation|assumes)) ")


def blocks(page):
    """The language and the text of each fenced block."""
    return re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / page).read_text(), re.S | re.M)


def files(page):
    """A block whose first line is `# NAME` is that file."""
    return {found[1]: text for _, text in blocks(page) if (found := re.match(r"# (\w+\.\w+)\n", text))}


def follow(page, run, most=None):
    """Write the page's files, run its `sh` blocks, and expect the `text` blocks that follow them.

    `run` takes a command's words and returns its status and output. This returns how many commands ran.
    """
    for name, text in files(page).items():
        Path(name).write_text(text)
    count, listed = 0, blocks(page)
    for (language, text), (next_language, shown) in zip(listed, [*listed[1:], ("", "")], strict=True):
        commands = (
            [shlex.split(line, comments=True) for line in text.splitlines()] if language == "sh" else []
        )
        runs = [run(command) for command in commands if command[0] in ("compnets", "pytest")]
        shown = shown if runs and next_language == "text" else ""
        printed = "".join(output for _, output in runs)
        assert max((status for status, _ in runs), default=0) == int("FALSIFIED" in shown), printed
        for line in filter(STABLE.match, shown.splitlines()):
            assert line in printed, printed
        count += len(runs)
        if count == most:
            break
    return count
