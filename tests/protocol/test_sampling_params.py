import copy
import pickle

import numpy as np
import pytest

from jaxserve import SamplingParams
from jaxserve.protocol import InvalidRequest, Request


def test_checked_settings_cannot_be_changed_but_can_be_hashed_and_sent():
    sampling = SamplingParams(logit_bias={7: 1})
    with pytest.raises(TypeError, match="logit_bias cannot be changed"):
        sampling.logit_bias[7] = "ban"
    assert {pickle.loads(pickle.dumps(sampling)), copy.deepcopy(sampling)} == {SamplingParams(logit_bias={7: 1.0})}


def test_numpy_values_become_plain_ones():
    assert SamplingParams(stop=np.array(["a", "b"]), top_k=np.int8(3)) == SamplingParams(stop=["a", "b"], top_k=3)


@pytest.mark.parametrize("name", SamplingParams.__dataclass_fields__)
@pytest.mark.parametrize(
    "value", [float("nan"), -(10**400), np.zeros((2, 2)), object()], ids=lambda v: type(v).__name__
)
def test_nonsense_in_any_field_is_refused(name, value):
    with pytest.raises(InvalidRequest, match=name):
        SamplingParams(**{name: value})


def test_a_timeout_that_no_float_holds_is_refused():
    with pytest.raises(InvalidRequest, match=r"timeout .* a huge integer"):
        Request([1], timeout=10**400)
