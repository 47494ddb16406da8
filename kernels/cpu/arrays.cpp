#include "cpu/arrays.h"

#include "cpu/memory.h"
#include "cpu/pool.h"

namespace amp {
namespace {

// The leading fields of PyArray_Descr and PyArrayObject. Every compiled extension depends on
// them, so NumPy 2 cannot move them; `amp_start_numpy` checks them all the same.
struct NumpyDtype {
  PyObject head;
  PyObject* scalar_type;
  char kind, code, byte_order;
};

struct NumpyArray {
  PyObject head;
  char* data;
  int rank;
  intptr_t* shape;
  intptr_t* strides;
  PyObject* base;
  PyObject* dtype;
};

// PyDataMem_Handler. An array remembers its handler, and frees its data through it.
struct NumpyAllocator {
  char name[127];
  uint8_t version;
  void* context;
  void* (*malloc)(void*, size_t);
  void* (*calloc)(void*, size_t, size_t);
  void* (*realloc)(void*, void*, size_t);
  void (*free)(void*, void*, size_t);
};

NumpyAllocator allocator = {
    "amp",
    1,
    nullptr,
    [](void*, size_t bytes) { return memory::acquire(bytes); },
    [](void*, size_t count, size_t size) {
      void* block = memory::acquire(count * size);
      return block ? memset(block, 0, count * size) : nullptr;
    },
    [](void*, void* block, size_t bytes) { return memory::resize(block, bytes); },
    [](void*, void* block, size_t) { memory::release(block); },
};

constexpr int kFormats = int(Format::boolean) + 1;

struct {
  PyObject* array_type;
  PyObject* (*array_return)(PyObject*);
  PyObject* (*new_from_descr)(PyObject* type, PyObject* dtype, int rank, const intptr_t* shape,
                              const intptr_t* strides, void* data, int flags, PyObject* parent);
  PyObject* (*set_handler)(PyObject*);
  PyObject* handler;
  PyObject* dtypes[kFormats];
} numpy;

const NumpyDtype& fields_of(PyObject* dtype) { return *reinterpret_cast<NumpyDtype*>(dtype); }

bool parse_scalar_type(PyObject* type, Format& format) {
  for (int i = 0; i < kFormats; ++i) {
    format = Format(i);
    if (type == fields_of(numpy.dtypes[i]).scalar_type) return true;
  }
  return false;
}

// Our allocator is installed for this one call, in this context alone.
PyObject* allocate_array(PyObject* dtype, int rank, const intptr_t* shape, const intptr_t* strides,
                         bool large) {
  PyObject* usual = large ? numpy.set_handler(numpy.handler) : nullptr;
  if (large && !usual) return nullptr;
  Py_IncRef(dtype);
  PyObject* array =
      numpy.new_from_descr(numpy.array_type, dtype, rank, shape, strides, nullptr, 0, nullptr);
  if (large) {
    Py_DecRef(numpy.set_handler(usual));
    Py_DecRef(usual);
  }
  return array;
}

}  // namespace

bool parse_format(PyObject* dtype, Format& format) {
  // The class of a dtype's class tells it from None, from a scalar type and from a name.
  if (dtype->type->type != numpy.dtypes[0]->type->type) return false;
  const char order = fields_of(dtype).byte_order;
  return order != (__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? '>' : '<') &&
         parse_scalar_type(fields_of(dtype).scalar_type, format);
}

char* data_of(PyObject* object) {
  return object->type == numpy.array_type ? reinterpret_cast<NumpyArray*>(object)->data : nullptr;
}

bool parse_array(PyObject* object, Array& array) {
  if (object->type != numpy.array_type) return false;
  const NumpyArray& fields = *reinterpret_cast<NumpyArray*>(object);
  if (fields.rank > kMaxRank || !parse_format(fields.dtype, array.format)) return false;
  const int size = size_of(array.format);
  intptr_t address_bits = reinterpret_cast<intptr_t>(fields.data);
  array.data = fields.data;
  array.rank = fields.rank;
  for (int axis = 0; axis < fields.rank; ++axis) {
    if (fields.shape[axis] == 0) return false;
    const intptr_t stride = fields.shape[axis] == 1 ? 0 : fields.strides[axis];
    array.shape[axis] = fields.shape[axis];
    array.strides[axis] = stride / size;
    address_bits |= stride;
  }
  return address_bits % size == 0;
}

bool is_python_number(PyObject* object) {
  const PyObject* type = object->type;
  return type == &PyFloat_Type || type == &PyLong_Type || type == &PyBool_Type;
}

bool parse_operand(PyObject* object, Array& array) {
  if (object->type == numpy.array_type) return parse_array(object, array);
  array.rank = 0;
  if (!is_python_number(object)) {
    array.data = reinterpret_cast<char*>(object + 1);  // a NumPy scalar's value follows its head
    return parse_scalar_type(object->type, array.format);
  }
  int overflow = 0;
  array.number = float(object->type == &PyFloat_Type
                           ? PyFloat_AsDouble(object)
                           : double(PyLong_AsLongLongAndOverflow(object, &overflow)));
  array.data = reinterpret_cast<char*>(&array.number);
  array.format = Format::float32;
  return !overflow;
}

PyObject* new_array(Array& array, const AxisOrder& order) {
  const int size = size_of(array.format);
  intptr_t shape[kMaxRank], strides[kMaxRank], bytes = size;
  for (int i = array.rank - 1; i >= 0; --i) {
    const int axis = order.axes[i];
    shape[axis] = array.shape[axis];
    strides[axis] = bytes;
    array.strides[axis] = shape[axis] == 1 ? 0 : bytes / size;
    if (__builtin_mul_overflow(bytes, shape[axis], &bytes)) return PyErr_NoMemory();
  }
  PyObject* dtype = numpy.dtypes[int(array.format)];
  PyObject* object =
      allocate_array(dtype, array.rank, shape, strides, size_t(bytes) >= memory::kLarge);
  if (object) array.data = reinterpret_cast<NumpyArray*>(object)->data;
  return object;
}

PyObject* scalar_if_rank_0(PyObject* array) { return numpy.array_return(array); }

AMP_EXPORT PyObject* amp_empty(PyObject* dtype, int rank, const intptr_t* shape) {
  return allocate_array(dtype, rank, shape, nullptr, true);
}

// `probe` is a float32 array of shape (2, 3) that holds 0 to 5. Returns whether it reads so.
AMP_EXPORT bool amp_start_numpy(PyObject* api, PyObject* dtypes, PyObject* probe) {
  void** table = static_cast<void**>(PyCapsule_GetPointer(api, nullptr));
  if (!table) return false;
  // Positions in NumPy's C API are fixed for good.
  numpy.array_type = static_cast<PyObject*>(table[2]);
  numpy.array_return = reinterpret_cast<decltype(numpy.array_return)>(table[76]);
  numpy.new_from_descr = reinterpret_cast<decltype(numpy.new_from_descr)>(table[94]);
  numpy.set_handler = reinterpret_cast<decltype(numpy.set_handler)>(table[304]);
  numpy.handler = PyCapsule_New(&allocator, "mem_handler", nullptr);
  for (int i = 0; i < kFormats; ++i) Py_IncRef(numpy.dtypes[i] = PyTuple_GetItem(dtypes, i));

  const NumpyArray& fields = *reinterpret_cast<NumpyArray*>(probe);
  return numpy.handler && probe->type == numpy.array_type && fields.dtype == numpy.dtypes[0] &&
         fields_of(fields.dtype).code == 'f' && fields.rank == 2 && fields.shape[1] == 3 &&
         fields.strides[0] == 12 && reinterpret_cast<float*>(fields.data)[5] == 5;
}

}  // namespace amp
