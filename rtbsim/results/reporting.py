"""`Reportable`: the one path from a result to the report package, which is a higher layer.

The top-level package imports `rtbsim.report` on first access, so the reference is bound late, and
importing a result loads no plotting library.
"""

from pathlib import Path

import rtbsim


class Reportable:
    """A result for which `rtbsim.report.page` builds a page."""

    def report(self, path: str | Path, overwrite: bool = False) -> Path:
        """Write one self-contained HTML file, and return its path.

        path: a name that ends in .html, or a directory for `report.html`.
        overwrite: if that file is not an unedited report, rename it instead of refusing.
        """
        return rtbsim.report.write_html(rtbsim.report.page(self), path, overwrite)

    def _repr_html_(self) -> str:
        return rtbsim.report.notebook_html(rtbsim.report.page(self))
