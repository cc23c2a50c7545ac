"""Time every feature and rewrite the tables in docs/speed.md.

    pip install --no-deps rlbidder==0.1.0
    python benchmarks/run.py [SECTION ...]

A section is a module in this directory whose `measure_all()` yields (workload, result) rows. The
page marks the position of its table with `<!-- SECTION -->`.
"""

import re
import sys

from timing import DIRECTORY, THREAD_VARIABLES, run_python

PAGE_PATH = DIRECTORY.parent / "docs/speed.md"
PROGRAM = "import {0}\nfor row in {0}.measure_all(): print('|', ' | '.join(row), '|')"


def update_section(section):
    rows = run_python("-c", PROGRAM.format(section), **dict.fromkeys(THREAD_VARIABLES, "1"))
    print(rows, flush=True)
    page = PAGE_PATH.read_text(encoding="utf-8")
    table = f"<!-- {section} -->\n| Workload | Measured |\n|---|---|\n{rows}"
    page = re.sub(rf"<!-- {section} -->\n(\|.*\n)*", lambda _: table, page)
    PAGE_PATH.write_text(page, encoding="utf-8")


if __name__ == "__main__":
    marked_sections = re.findall(r"<!-- (\w+) -->", PAGE_PATH.read_text(encoding="utf-8"))
    for section in sys.argv[1:] or marked_sections:
        update_section(section)
