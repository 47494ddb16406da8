// NumPy's arrays, read and made without a round trip through Python.
#pragma once

#include "cpu/python.h"
#include "cpu/tile.h"

namespace amp {

constexpr int kMaxRank = 16;

// Strides count elements, and an axis of length 1 has stride 0.
struct Array {
  char* data;
  Format format;
  int rank;
  int64_t shape[kMaxRank];
  int64_t strides[kMaxRank];
  float number;  // where `data` points, for a Python number

  int64_t size() const {
    int64_t product = 1;
    for (int axis = 0; axis < rank; ++axis) product *= shape[axis];
    return product;
  }
};

// The order of an array's axes in memory, outermost first.
struct AxisOrder {
  int axes[kMaxRank];

  explicit AxisOrder(int rank) {
    for (int i = 0; i < rank; ++i) axes[i] = i;
  }
};

// Each of these returns false for what no kernel takes: other dtypes, subclasses, and arrays
// that are empty, byte-swapped, misaligned or of a rank above kMaxRank.
bool parse_format(PyObject* dtype, Format& format);
bool parse_array(PyObject* object, Array& array);
// Also takes a NumPy scalar or a Python number, as an array of rank 0.
bool parse_operand(PyObject* object, Array& array);
bool is_python_number(PyObject* object);
// Returns an array's data pointer, or null for any other object.
char* data_of(PyObject* object);

// Makes an uninitialised array of `array`'s format and shape, and fills in its data and strides.
// Returns null, with MemoryError set, on failure.
PyObject* new_array(Array& array, const AxisOrder& order);

// Trades an array of rank 0 for a NumPy scalar, and returns any other as it is.
PyObject* scalar_if_rank_0(PyObject* array);

}  // namespace amp
