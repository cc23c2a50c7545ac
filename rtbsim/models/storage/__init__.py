"""Model files, which hold data and no code.

`archive` reads and writes the file, `codec` converts values to JSON, `schema` names the stored
classes and their state, and `format_1` migrates the files of rtbsim 0.1.0.
"""

from rtbsim.models.storage.archive import load, save

__all__ = ["load", "save"]
