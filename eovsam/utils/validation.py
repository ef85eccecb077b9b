"""Messages for the errors of pydantic schemas."""

from pydantic import ValidationError

MAX_VALUE_LENGTH = 60


def format_validation_error(error: ValidationError, root: str = "", uppercase: bool = False) -> str:
    """Describe the first failure of a pydantic schema in one line.

    Args:
        error: The error that the schema raised.
        root: The path of the validated object, such as `MODEL.NETWORK`.
        uppercase: Print the path in upper case, as config keys are.

    Returns:
        The path of the invalid value, the requirement, and the value, as in
        `shapes[0].label: Input should be a valid string, got 7`.
    """
    details = error.errors()[0]
    suffix = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in details["loc"])
    path, message = (root + suffix).removeprefix("."), details["msg"]
    # For a missing field or a rule on several fields, the input is the entire object.
    if details["type"] != "missing" and (details["loc"] or details["type"] != "value_error"):
        message += f", got {details['input']!r:.{MAX_VALUE_LENGTH}}"
    return f"{path.upper() if uppercase else path}: {message}" if path else message
