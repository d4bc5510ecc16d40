"""What a table's cell says, whether it is read here or by exported SQL."""

import unicodedata

PADDING = " \t\n\0\xa0\u200b\u202f\u3000\ufeff"
# Among numbers, in lower case.
MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n", "-", "--", "—", "?", ".")
NUMBER_WORDS = dict.fromkeys((*MISSING, "-nan", "+nan"), float("nan")) | {"true": 1.0, "false": 0.0}


def tidy_text(cell: str) -> str:
    return unicodedata.normalize("NFC", cell.strip(PADDING))
