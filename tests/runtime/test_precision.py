"""Tests of precision selection and the TF32 context."""

import pytest
import torch

from eovsam import Segmenter
from eovsam.errors import InputError
from eovsam.runtime.precision import configure_tf32


def test_configure_tf32_restores_previous_setting():
    matmul = torch.backends.cuda.matmul
    original, matmul.fp32_precision = matmul.fp32_precision, "tf32"
    with configure_tf32(torch.device("cuda"), torch.float32):
        inside = matmul.fp32_precision
    after, matmul.fp32_precision = matmul.fp32_precision, original
    assert (inside, after) == ("ieee", "tf32")


def test_unsupported_precision_raises_input_error():
    with pytest.raises(
        InputError, match="Unknown precision 'fp8': choose auto, fp32, bf16, fp16, int8"
    ):
        Segmenter.from_pretrained("lite", device="cpu", precision="fp8")
