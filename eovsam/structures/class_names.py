"""Class name normalization, in order from the strictest equivalence to the loosest."""

import re

from eovsam.errors import InputError

# (pattern, replacement) pairs that map a noun's singular and plural to the same stem.
PLURAL_SUFFIX_RULES = (
    (re.compile(r"^skies$"), "sky"),
    (re.compile(r"(?<=l)ves$|(?<=ea|oa)ves$"), "f"),
    (re.compile(r"(?<=...)(ies?|ys?)$"), "i"),
    (re.compile(r"(?<=.[sxh])es?$|(?<=..[^su])s$"), ""),
)
# Full-width, ideographic and Arabic commas; full-width and Arabic semicolons; the full-width bar.
SEPARATOR_TRANSLATION = str.maketrans("\uff0c\u3001\u060c\uff1b\u061b\uff5c", ",,,;;|")
# Signs that a piece of plain text is not one class name, with the likely cause of each.
NON_NAME_PATTERNS = {
    "a file name": re.compile(r"\.(jpe?g|png|bmp|tiff?|webp|txt|json|xml)$", re.I),
    "several names separated by periods": re.compile(
        r"\s\.\s*\w|\w\.\s*\w.*\w{2}\s?\.$|\b[a-z]{3,}\.\s*[a-z]{3,}"
    ),
    "code or markup": re.compile(r"[{}<>=]|^\[[^\]]*$|^[^\[]*\]$|^\[.*\]$|^\s*\w+:\s*['\"\[]"),
    "a name with a color or coordinates": re.compile(
        r"#[0-9a-fA-F]{6}\b|(^|[\s(\[:])([\d.]+[\s,]+){2}[\d.]+($|[\s)\]])"
    ),
}


def check_plain_text_name(text: str) -> None:
    """Reject an item of a plain-text class list that is probably not a class name.

    Args:
        text: One class, with any synonyms.

    Raises:
        InputError: If `text` matches one of `NON_NAME_PATTERNS`.
    """
    for cause, pattern in NON_NAME_PATTERNS.items():
        if pattern.search(text.strip()):
            raise InputError(
                f"{text.strip()!r:.80} looks like {cause}. Separate class names with commas or "
                "line breaks. To use it as a name, put it in a JSON or Python list."
            )


def normalize_separators(text: str) -> str:
    """Replace non-ASCII commas, semicolons and vertical bars with their ASCII equivalents.

    Args:
        text: A class list.

    Returns:
        The text with ASCII separators.
    """
    return text.translate(SEPARATOR_TRANSLATION)


def normalize_whitespace(name: str) -> str:
    """Collapse each run of whitespace to one space, and strip both ends.

    Args:
        name: A class name.

    Returns:
        The normalized name.
    """
    return " ".join(name.split())


def build_name_key(name: str) -> str:
    """Build a comparison key that ignores case, whitespace, `_`, `/` and `-`.

    Args:
        name: A class name.

    Returns:
        The key, which is equal for `Potted plant`, `potted-plant` and `pottedplant`.
    """
    return re.sub(r"[\s_/-]", "", name.lower())


def normalize_class_name(name: str) -> str:
    """Build a key like `build_name_key`'s that also ignores plurals and a leading article.

    Args:
        name: An English class name.

    Returns:
        A stem for comparisons, which is not necessarily a word.
    """
    key = build_name_key(re.sub(r"^(an?|the) ", "", name.lower()))
    for pattern, replacement in PLURAL_SUFFIX_RULES:
        key = pattern.sub(replacement, key)
    return key
