import copy
import pickle

import numpy as np
import pytest

import migx


@pytest.mark.parametrize(
    "arguments", [("complex64", (1,)), (None, ()), ("f4", (-1,)), ("f4", (1.5,)), ("f4", "NC"), ("f4", (1,) * 9)]
)
def test_invalid_shapes_raise(arguments):
    with pytest.raises(migx.Error):
        migx.Shape(*arguments)


class LabeledShape(migx.Shape):
    def __init__(self, label, *arguments):
        super().__init__(*arguments)
        self.label = label


def test_shape_is_an_immutable_value():
    shape = migx.Shape(">f4", iter([np.int64(2), "N", None]))
    assert shape == migx.Shape("float32", [2, "N", None]) == pickle.loads(pickle.dumps(shape))
    assert len({shape, copy.deepcopy(shape), migx.Shape("float64", shape.lens), migx.Shape("float32", (2,))}) == 3
    with pytest.raises(AttributeError):
        shape.lens = ()


def test_subclass_is_pickled_with_its_attributes():
    shape = pickle.loads(pickle.dumps(LabeledShape("image", "uint8", (2, 3))))
    assert (type(shape), shape.label, shape.lens) == (LabeledShape, "image", (2, 3))
    assert shape != migx.Shape("uint8", (2, 3))
