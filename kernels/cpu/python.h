// The few parts of Python's stable ABI that the kernels use, declared here because many
// installations have no Python.h. The interpreter supplies the symbols when the library loads.
#pragma once

#include <stdint.h>

struct PyObject {
  intptr_t references;
  PyObject* type;
};

#pragma GCC visibility push(default)
extern "C" {
extern PyObject _Py_NoneStruct, PyBool_Type, PyFloat_Type, PyLong_Type, PyTuple_Type;

void Py_IncRef(PyObject*);
void Py_DecRef(PyObject*);
PyObject* PyCapsule_New(void* pointer, const char* name, void (*destructor)(PyObject*));
void* PyCapsule_GetPointer(PyObject*, const char* name);
PyObject* PyErr_NoMemory();
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
double PyFloat_AsDouble(PyObject*);
long long PyLong_AsLongLongAndOverflow(PyObject*, int* overflow);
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

}  // namespace amp
