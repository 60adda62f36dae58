"""What a column's name says about it."""

import re

UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|\.\.\.1")

ID = re.compile(
    r"(?i:id|idx|index|row|rowid|rownames?|uid|barcode|#|level_0|.*[ _.-]id|id[ _.-].*|"
    r"(cell|sample|subject|patient|user|object|event)(id)?)|.*[a-z]I[dD]"
)

NUMBERING = re.compile(
    r"(?i:(.*[ _.-])?(idx|index|no\.?|nr\.?|num|number))|.*[a-z](No|Num|Number|Index)"
)
"""An id in "cell_number", but a measurement in "copy_number": the values must decide."""


TYPE = re.compile(
    r"(?i)(?!.*(name|patient|donor|subject|person|blood))"
    r".*(type|cluster|state|class|kind|fate|lineage|annot|label|leiden|louvain|phase|stage|ident).*"
)
"""A column that sorts rows into kinds. Other text may identify people, so is not kept unasked."""


def key(name: object) -> str:
    """A name as it is compared: letter case and spacing do not count."""
    return " ".join(str(name).split()).casefold()
