"""Slices are views, and follow NumPy's rules."""
import random

import bufferry
import ml_dtypes
import numpy as np
from support import Case, held, numbers


def draw_key(draw, shape):
    """A subscript with at most one list, which then has no integer beside it."""
    def bound(size):
        return draw.choice([None, draw.randint(-size - 1, size + 1)])

    key = [slice(bound(size), bound(size), draw.choice([None, 1, 2, 3, -1, -2])) if draw.random() < 0.6 else slice(None)
           for size in shape]
    filled = [axis for axis, size in enumerate(shape) if size]
    if filled and draw.random() < 0.3:
        axis = draw.choice(filled)
        key[axis] = draw.sample(range(shape[axis]), draw.randint(0, shape[axis]))
    else:
        for axis in filled:
            if draw.random() < 0.25:
                key[axis] = draw.randrange(-shape[axis], shape[axis])
    cut = draw.randint(0, len(key))
    return draw.choice([tuple(key), tuple(key[:cut]), (..., *key[cut:])])


class Slices(Case):
    def test_chains_of_random_subscripts_read_and_write_what_numpy_would(self):
        draw = random.Random(1)
        model = np.arange(4 * 5 * 6, dtype=np.int32).reshape(4, 5, 6)
        array = bufferry.to_device(model)
        for step in range(300):
            view, positions, keys = array, np.arange(model.size).reshape(model.shape), []
            for _ in range(draw.randint(1, 3)):
                keys.append(draw_key(draw, view.shape))
                view, positions = view[keys[-1]], np.asarray(positions[keys[-1]])
            with self.subTest(keys=keys):
                self.assertEqual((view.shape, view.ndim, view.size), (positions.shape, positions.ndim, positions.size))
                self.assertSame(view, model.ravel()[positions])
                self.assertSame(np.from_dlpack(view, device="cpu"), model.ravel()[positions])
                values = np.asarray(positions + step * 1000, np.int32)
                view[...] = values if step % 2 else bufferry.to_device(values)
                model.ravel()[positions] = values
                self.assertSame(array, model)

    def test_a_slice_shares_memory_and_outlives_its_array(self):
        array = bufferry.to_device(numbers((4, 6)))
        row, start = array[2], array.address
        del array
        self.assertEqual(row.address, start + 2 * 6 * 4)
        self.assertEqual([float(np.asarray(value)) for value in row], list(numbers((4, 6))[2]))
        self.assertEqual((len(row), row.nbytes), (6, 24))

    def test_values_are_broadcast_converted_and_cast(self):
        array, model = bufferry.zeros((3, 4), "bfloat16"), np.zeros((3, 4), ml_dtypes.bfloat16)
        for key, value in [(0, 1), ((..., 1), [2, 3, 4]), (slice(1, None), numbers(4) + 257), (2, numbers((1, 4)))]:
            array[key] = model[key] = value
            self.assertSame(array, model)
        self.assertRaisesRegex(TypeError, "int32 cannot be written to an array of bfloat16",
                               array.__setitem__, 0, numbers(4, np.int32))
        self.assertRaisesRegex(ValueError, r"shape \[3\] does not fit", array.__setitem__, 0, numbers(3))
        self.assertRaisesRegex(ValueError, "repeat|twice|more than once", array.__setitem__, [1, 1], 0)
        self.assertSame(array, model)

    def test_parts_of_one_array_are_copied_even_if_they_overlap(self):
        model = np.arange(16, dtype=np.int16).reshape(4, 4)
        array = bufferry.to_device(model)
        for to, source in [(0, 3), (slice(1, None), slice(3)), ((..., 0), 1), ([3, 0], [1, 1]), (..., slice(None, None, -1))]:
            array[to], model[to] = array[source], model[source].copy()
            self.assertSame(array, model)

    def test_an_arena_is_cut_into_typed_arrays(self):
        arena = bufferry.zeros(64, np.uint8)
        matrix = arena[16:40].view(np.float32).reshape(2, -1)
        matrix[...] = numbers((2, 3))
        self.assertEqual(matrix.address, arena.address + 16)
        self.assertSame(np.asarray(arena)[16:40].view(np.float32), numbers(6))
        self.assertSame(matrix.reshape((3, 2))[1], numbers(6)[2:4])
        for _ in range(5000):
            matrix = matrix.view("int16").reshape(4, 3).reshape(-1).view("float32")
        self.assertSame(matrix[1:], numbers(6)[1:])
        for refused in lambda: arena[::2].reshape(4, 8), lambda: arena.reshape(5, -1), lambda: arena[:7].view("int16"):
            self.assertRaises(bufferry.InvalidArgumentError, refused)

    def test_a_part_does_not_wait_for_its_neighbour(self):
        array = bufferry.to_device(numbers((2, 8)))
        with held(array[0]):
            array[1] = 9
            self.assertSame(array[1], np.full(8, 9, np.float32))
            self.assertFalse(array.is_ready())

    def test_what_numpy_would_do_differently_is_refused(self):
        array = bufferry.zeros((3, 3, 3), np.int8)
        for key in 3, -4, 1 << 70, [0, 3], (0, 0, 0, 0), (..., ...), ([0], [1]), (0, slice(None), [1]):
            self.assertRaises(IndexError, array.__getitem__, key)
        for key in None, True, 0.5, "a", [True, False, True], [[0]], "":
            self.assertRaises(TypeError, array.__getitem__, key)
        self.assertEqual(array[np.int64(1), np.array([2, 0])].shape, (2, 3))
        self.assertRaises(TypeError, array.__contains__, 0)
        self.assertRaisesRegex(TypeError, "not None", array.view, None)
        self.assertEqual(bufferry.zeros((0, 1 << 40), np.int8).size, 0)
        self.assertRaisesRegex(BufferError, "negative step", bufferry.zeros(1 << 21, np.int8).__getitem__, np.s_[::-1])
        self.assertRaises(TypeError, iter, array[0, 0, 0])
        self.assertRaises(TypeError, bool, array[0, 0, 0])
