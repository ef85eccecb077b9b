"""Tests of the messages for pydantic errors."""

import pytest
from pydantic import BaseModel, ValidationError, model_validator

from eovsam.utils.validation import format_validation_error


class Schema(BaseModel):
    sizes: list[int]

    @model_validator(mode="after")
    def check_sizes(self):
        if not self.sizes:
            raise ValueError("sizes is empty")
        return self


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        ({"sizes": [1, None]}, {}, "sizes[1]: Input should be a valid integer, got None"),
        ({}, {"root": "MODEL", "uppercase": True}, "MODEL.SIZES: Field required"),
        ({"sizes": []}, {"root": "MODEL"}, "MODEL: Value error, sizes is empty"),
        ({"sizes": "a" * 99}, {}, "sizes: Input should be a valid list, got '" + "a" * 59),
        (7, {}, "Input should be a valid dictionary or instance of Schema, got 7"),
    ],
)
def test_format_validation_error(value, options, expected):
    with pytest.raises(ValidationError) as caught:
        Schema.model_validate(value)
    assert format_validation_error(caught.value, **options) == expected
