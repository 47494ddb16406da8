// The few parts of Python's stable ABI that the kernels use, declared here because many
// installations have no Python.h. The interpreter supplies the symbols when the library loads.
#pragma once

#include <stddef.h>
#include <stdint.h>

#include <type_traits>
#include <utility>

#include "cpu/pool.h"

struct PyObject {
  intptr_t references;
  PyObject* type;
};

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject* self, PyObject* const* arguments, intptr_t count);
  int flags;
  const char* doc;
};

#pragma GCC visibility push(default)
extern "C" {
extern PyObject _Py_NoneStruct, PyBool_Type, PyFloat_Type, PyLong_Type, PyTuple_Type;
extern PyObject* PyExc_TypeError;

void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* PyCapsule_New(void* pointer, const char* name, void (*destructor)(PyObject*));
void* PyCapsule_GetPointer(PyObject*, const char* name);
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
PyObject* PyErr_Format(PyObject* type, const char* format, ...);
PyObject* PyErr_NoMemory();
PyObject* PyErr_Occurred();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
double PyFloat_AsDouble(PyObject*);
long long PyLong_AsLongLong(PyObject*);
long long PyLong_AsLongLongAndOverflow(PyObject*, int* overflow);
int PyObject_IsTrue(PyObject*);
PyObject* PyTuple_GetItem(PyObject*, intptr_t);
intptr_t PyTuple_Size(PyObject*);
}
#pragma GCC visibility pop

namespace amp {

// What a kernel returns for operands that it does not take. The reference then computes the op,
// or raises NumPy's own error.
inline PyObject* decline() {
  Py_IncRef(&_Py_NoneStruct);
  return &_Py_NoneStruct;
}

// Gives up an unfinished result, and raises MemoryError.
inline PyObject* out_of_memory(PyObject* result) {
  Py_DecRef(result);
  return PyErr_NoMemory();
}

// Lets other Python threads run during a scope, if its work outweighs getting the lock back.
class WithoutGil {
 public:
  explicit WithoutGil(double operations)
      : state_(operations >= 1 << 16 ? PyEval_SaveThread() : nullptr) {}
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    if (state_) PyEval_RestoreThread(state_);
  }

 private:
  void* state_;
};

// Objects pass as they are. A pointer to anything else is passed as its address.
template <class T>
T parse_argument(PyObject* object) {
  if constexpr (std::is_same_v<T, PyObject*>) return object;
  else if constexpr (std::is_same_v<T, bool>) return PyObject_IsTrue(object);
  else return T(PyLong_AsLongLong(object));
}

template <class... Parameters, size_t... I>
PyObject* call(PyObject* (*function)(Parameters...), PyObject* const* arguments, intptr_t count,
               std::index_sequence<I...>) {
  if (count != sizeof...(I)) return PyErr_Format(PyExc_TypeError, "wrong number of arguments");
  const auto checked = [function](Parameters... parsed) {
    return PyErr_Occurred() ? nullptr : function(parsed...);
  };
  return checked(parse_argument<Parameters>(arguments[I])...);
}

template <class... Parameters>
constexpr auto positions_of(PyObject* (*)(Parameters...)) {
  return std::index_sequence_for<Parameters...>();
}

template <auto Function>
PyObject* make_builtin(const char* name) {
  constexpr int kFastCall = 0x80;
  const auto entry = [](PyObject*, PyObject* const* arguments, intptr_t count) {
    return call(Function, arguments, count, positions_of(Function));
  };
  static PyMethodDef definition = {name, entry, kFastCall, nullptr};
  return PyCFunction_NewEx(&definition, nullptr, nullptr);
}

}  // namespace amp

// Exports amp_<name>(), which returns the function as a Python built-in. Calling that saves the
// microsecond that ctypes takes, which is as long as a kernel needs for ten thousand elements.
#define AMP_BUILTIN(name) \
  AMP_EXPORT PyObject* amp_##name() { return amp::make_builtin<name>(#name); }
