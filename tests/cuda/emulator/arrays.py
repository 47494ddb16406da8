"""A stand-in for CuPy's arrays and functions, computed by NumPy in the emulated GPU's memory.

It has only what the installed CuPy has, holds each call to the real signature, and refuses what
CuPy refuses: implicit conversion to NumPy, host arrays as operands, and another device's arrays.
"""

import contextlib
import functools
import inspect
import math
import operator
import re
import types
import weakref

import cupy as real
import cupyx.scipy.special
import numpy as np

from tests.cuda.emulator import streams
from tests.cuda.emulator.machine import machine
from tests.cuda.emulator.streams import STATE, Device, MemoryPointer

_WAITING = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "compress", "trim_zeros"}
_IN_PLACE = {"fill", "sort", "partition", "put", "copyto", "put_along_axis", "at", "setitem"}
_TAKE_HOST_ARRAYS = {"getitem", "setitem", "take", "at", "result_type", "shape", "ndim", "size"}


class ndarray:
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, shape, dtype=float, memptr=None, strides=None, order="C"):
        shape, dtype = np.broadcast_shapes(shape), np.dtype(dtype)
        self.data = memptr or streams.alloc(math.prod(shape) * dtype.itemsize)
        if strides is None and order == "F":
            strides = [math.prod(shape[:i]) * dtype.itemsize for i in range(len(shape))]
        self._host, self.base = machine().view(self.data.ptr, shape, dtype, strides), None

    device = property(lambda self: Device(self.data.device_id))

    @property
    def flags(self):
        host = self._host.flags
        return type(real.ndarray.flags.__get__(_REAL_ARRAY))(
            host.c_contiguous, host.f_contiguous, self.base is None
        )

    def get(self, stream=None, order="C", out=None, blocking=True):
        value = self._host.copy(order)
        out = np.empty_like(value) if out is None else out
        target = weakref.ref(out)

        def arrive():
            assert target() is not None, "host memory was freed while a download was writing to it"
            np.copyto(target(), value, "no")

        streams.when_done(arrive)
        if blocking:
            streams.synchronise()
        return out

    def set(self, arr, stream=None):
        if (type(arr), arr.dtype, arr.shape) != (np.ndarray, self.dtype, self.shape):
            raise TypeError("only a NumPy array of the same dtype and shape can be set")
        _note_upload()
        streams.before_upload(arr)
        self._host[...] = arr

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __array_ufunc__(self, function, method, *inputs, **kwargs):
        known = (ndarray, np.ndarray, np.generic, int, float, complex)
        for x in (*inputs, *kwargs.get("out", ())):
            if not isinstance(x, known) and not hasattr(x, "__cupy_get_ndarray__"):
                return NotImplemented
        if "out" in kwargs:
            (kwargs["out"],) = kwargs["out"]
        ours = getattr(cupy, function.__name__, None) or getattr(special, function.__name__, None)
        if ours is None:
            return NotImplemented
        return (ours if method == "__call__" else getattr(ours, method))(*inputs, **kwargs)

    def __array_function__(self, function, kinds, args, kwargs):
        try:
            path = (*function.__module__.split(".")[1:], function.__name__)
            ours = functools.reduce(getattr, path, cupy)
        except AttributeError:
            return NotImplemented
        if not all(issubclass(kind, ndarray | np.ndarray) for kind in kinds):
            return NotImplemented
        return ours(*args, **kwargs)

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index):
        index = index if isinstance(index, tuple) else (index,)
        whole = index if any(item is ... for item in index) else (*index, ...)  # never a scalar
        return _call("getitem", _wrapping(operator.getitem), (self, whole), {})

    def __setitem__(self, index, value):
        if type(value) is np.ndarray and value.ndim:
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        _call("setitem", _wrapping(operator.setitem), (self, index, value), {})

    def __matmul__(self, other):
        if not isinstance(other, ndarray):
            return np.matmul(self, other)
        if type(other) is not ndarray:  # Cython checks the true type
            raise TypeError(f"Argument 'b' has incorrect type (got {type(other).__name__})")
        return cupy.matmul(self, other)

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        return self.copy()


_REAL_ARRAY = real.ndarray.__new__(real.ndarray, _no_init=True)


def _wrapping(access):
    """An integer array's indices wrap around in CuPy, and are never out of bounds."""

    def wrapped(x, index, *value):
        items = list(index if isinstance(index, tuple) else (index,))
        ranks = [getattr(i, "ndim", 1) if _is_mask(i) else i is not None for i in items]
        axis = 0
        for position, item in enumerate(items):
            if isinstance(item, np.ndarray) and item.dtype.kind in "iu" and x.shape[axis]:
                items[position] = np.asarray(item.astype(np.int64) % x.shape[axis])
            axis += x.ndim - sum(ranks) + 1 if item is ... else ranks[position]
        return access(x, tuple(items), *value)

    return wrapped


def _is_mask(x):
    return isinstance(x, ndarray | np.ndarray) and x.dtype == bool


def _note_upload():
    streams.refuse_in_capture("host memory was uploaded")
    STATE.uploads += 1


def _call(name, function, args, kwargs):
    """Run NumPy's `function` on the host's views of the arrays, and bring its results over."""
    arrays = []

    def unwrap(x):
        if type(x) in (list, tuple):
            return type(x)(map(unwrap, x))
        if type(x) is not ndarray and hasattr(x, "__cupy_get_ndarray__"):
            x = x.__cupy_get_ndarray__()
        if type(x) is ndarray:
            arrays.append(x)
            return x._host
        if type(x) is np.ndarray and name in _TAKE_HOST_ARRAYS:
            _note_upload()
        elif hasattr(x, "__array_ufunc__") and not isinstance(x, type):
            raise TypeError(f"Unsupported type {type(x)}")
        return x

    host_args, host_kwargs = unwrap(args), {key: unwrap(x) for key, x in kwargs.items()}
    index = args[1] if name in ("getitem", "setitem", "at") else ()
    if name in _WAITING or any(map(_is_mask, index if type(index) is tuple else (index,))):
        streams.synchronise()  # the size of the result depends on the data

    def compute():
        with np.errstate(all="ignore"):
            return function(*host_args, **host_kwargs)

    def on_the_current_device():
        if any(x.data.device_id != streams.get_device() for x in arrays):
            raise ValueError("The device where the array resides differs from the current device")

    if name in _IN_PLACE or kwargs.get("out") is not None:
        on_the_current_device()
        arrays.clear()
        streams.enqueue(f"cupy_{name}", compute)
        return kwargs.get("out")

    def wrap(result, pick):
        if isinstance(result, list | tuple) and name != "shape":
            parts = [wrap(x, lambda r, i=i: pick(r)[i]) for i, x in enumerate(result)]
            return result._make(parts) if hasattr(result, "_make") else type(result)(parts)
        if not isinstance(result, np.ndarray | np.generic):
            return result
        if view := _as_view(result, arrays):
            return view[0]
        on_the_current_device()
        out = _empty_like(np.asarray(result))
        target, capturing = out._host, streams.get_current_stream().is_capturing()
        if not name.startswith("empty"):
            fresh = (lambda: pick(compute())) if capturing else (lambda: result)
            streams.enqueue(f"cupy_{name}", lambda: np.copyto(target, fresh()))
        return out

    try:
        return wrap(compute(), lambda result: result)
    finally:
        arrays.clear()  # the closures form a cycle, which must not keep memory from being freed


def _as_view(result, arrays):
    address = machine().address_of(result) if isinstance(result, np.ndarray) else None
    for x in arrays if address else ():
        if result is x._host:
            return [x]
        block = x.data.mem
        if block.ptr <= address <= block.ptr + block.size or not result.size:
            pointer = MemoryPointer(block, address - block.ptr if result.size else 0)
            view = ndarray(result.shape, result.dtype, pointer, result.strides)
            view.base = x if x.base is None else x.base
            return [view]
    return None


def _empty_like(model):
    strides = np.empty_like(model).strides if model.size else None
    return ndarray(model.shape, model.dtype, None, strides)


def signature_of(function):
    """Cython's functions have theirs in the first line of the docstring, with C types."""
    with contextlib.suppress(TypeError, ValueError):
        return inspect.signature(function)
    if found := re.match(r"[\w.]+\((.*)\)", function.__doc__ or ""):
        parameters = re.sub(r"(^|, )\w+ (?=\w)", r"\1", found[1])
        with contextlib.suppress(SyntaxError, NameError):
            return inspect.signature(eval(f"lambda {parameters}: None"))
    return None


def _mirrored(name, theirs, numpys):
    signature = signature_of(theirs)

    def function(*args, **kwargs):
        if signature is not None:
            signature.bind(*args, **kwargs)
        if kwargs.get("kind") not in (None, "stable"):
            raise ValueError("kind can only be None or 'stable'")
        if name == "may_share_memory":  # it compares addresses, on any device
            return numpys(*(x._host for x in args))
        return _call(name, numpys, args, kwargs)

    function.__name__ = name
    return function


class ufunc:
    def __init__(self, theirs, numpys):
        self.name, self.__name__, self._numpys = theirs.name, theirs.name, numpys
        self.nin, self.nout = theirs.nin, theirs.nout

    def __call__(self, *args, **kwargs):
        for x in args:
            if hasattr(x, "__cupy_override_elementwise_kernel__"):
                return x.__cupy_override_elementwise_kernel__(self, *args, **kwargs)
        if unknown := kwargs.keys() - {"out", "dtype", "casting"}:
            raise TypeError(f"Wrong arguments {unknown}")
        return _call(self._numpys.__name__, self._numpys, args, kwargs)

    def at(self, a, indices, b=None):
        if self._numpys.__name__ not in ("add", "subtract", "maximum", "minimum"):
            raise NotImplementedError(f"`{self.name}.at` is not supported yet")
        _call("at", _wrapping(self._numpys.at), (a, indices, b), {})


def array(obj, dtype=None, copy=True, order="K", *, ndmin=0):
    if type(obj) is not ndarray and hasattr(obj, "__cupy_get_ndarray__"):
        obj = obj.__cupy_get_ndarray__()
    if type(obj) is ndarray and obj.device == Device():
        return obj.astype(dtype or obj.dtype, order, copy=bool(copy))
    if isinstance(obj, list | tuple) and obj and all(type(x) is ndarray for x in obj):
        return cupy.stack(obj).astype(dtype or obj[0].dtype)
    if getattr(obj, "ndim", 1):  # CuPy reads a scalar at once, and passes it to a kernel
        streams.before_upload(obj)
    host = np.array(obj._host if type(obj) is ndarray else obj, dtype, ndmin=ndmin)
    order = "F" if order == "F" or (order in "KA" and host.flags.fnc) else "C"
    out = ndarray(host.shape, host.dtype.newbyteorder("="), order=order)
    if host.ndim:
        _note_upload()
        out._host[...] = host
    else:
        out.fill(host[()])
    return out


class _Namespace(types.ModuleType):
    """A module with the names of a real CuPy module, and the functions of its NumPy twin."""

    def __init__(self, theirs, numpys, **own):
        super().__init__(theirs.__name__)
        vars(self).update(own, _theirs=theirs, _numpys=numpys)

    def __dir__(self):
        return [x for x in dir(self._theirs) if x in vars(self._numpys) or x in vars(self)]

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)
        theirs, numpys = getattr(self._theirs, name), getattr(self._numpys, name)
        if isinstance(theirs, types.ModuleType):
            value = _Namespace(theirs, numpys)
        elif isinstance(theirs, real.ufunc):
            value = ufunc(theirs, numpys)
        elif callable(theirs) and not isinstance(theirs, type):
            value = _mirrored(name, theirs, numpys)
        else:
            value = theirs
        return vars(self).setdefault(name, value)


def _define_methods():
    def reading(name):
        return lambda self, *args: getattr(self.get(), name)(*args)

    def operation(name, reflected=False, in_place=False):
        def apply(self, *other):
            if other and not isinstance(other[0], ndarray) and not in_place:
                return getattr(np, name)(*((*other, self) if reflected else (self, *other)))
            return getattr(cupy, name)(self, *other, **({"out": self} if in_place else {}))

        return apply

    for name in ("shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes"):
        setattr(ndarray, name, property(operator.attrgetter(f"_host.{name}")))
    for name in ("T", "mT", "real", "imag"):
        getter = functools.partial(_call, name, operator.attrgetter(name), kwargs={})
        setattr(ndarray, name, property(lambda self, getter=getter: getter((self,))))
    for name in ("item", "tolist", "tobytes"):
        setattr(ndarray, name, reading(name))
    for name in ("bool", "int", "float", "complex", "repr", "str", "format"):
        setattr(ndarray, f"__{name}__", reading(f"__{name}__"))
    for name in set(dir(real.ndarray)) & set(dir(np.ndarray)) - set(dir(ndarray)):
        if not name.startswith("_") and callable(theirs := getattr(real.ndarray, name)):
            setattr(ndarray, name, _mirrored(name, theirs, getattr(np.ndarray, name)))
    arithmetic = """add=add sub=subtract mul=multiply truediv=divide floordiv=floor_divide
        mod=remainder pow=power and=bitwise_and or=bitwise_or xor=bitwise_xor lshift=left_shift
        rshift=right_shift"""
    for short, name in (pair.split("=") for pair in arithmetic.split()):
        setattr(ndarray, f"__{short}__", operation(name))
        setattr(ndarray, f"__r{short}__", operation(name, reflected=True))
        setattr(ndarray, f"__i{short}__", operation(name, in_place=True))
    others = """lt=less le=less_equal gt=greater ge=greater_equal eq=equal ne=not_equal
        neg=negative pos=positive abs=absolute invert=invert"""
    for short, name in (pair.split("=") for pair in others.split()):
        setattr(ndarray, f"__{short}__", operation(name))


def _special():
    import scipy.special

    return _Namespace(cupyx.scipy.special, scipy.special)


_define_methods()
special = _special()
cupy = _Namespace(
    real,
    np,
    __version__=real.__version__,
    ndarray=ndarray,
    ufunc=ufunc,
    array=array,
    asarray=lambda a, dtype=None, order=None: array(a, dtype, False, order or "K"),
    asanyarray=lambda a, dtype=None, order=None: array(a, dtype, False, order or "K"),
    asnumpy=lambda a: a.get() if type(a) is ndarray else np.asarray(a),
    empty=lambda shape, dtype=float, order="C": ndarray(shape, dtype, order=order),
    get_array_module=lambda *args: cupy if any(isinstance(x, ndarray) for x in args) else np,
    cuda=types.SimpleNamespace(
        **{
            name: getattr(streams, name)
            for name in """Device Event Graph MemoryPointer MemoryPool Module Stream alloc
                alloc_pinned_memory get_current_stream using_allocator""".split()  # noqa: SIM905
        },
        runtime=types.SimpleNamespace(
            getDevice=streams.get_device,
            getDeviceCount=lambda: 2,
            CUDARuntimeError=real.cuda.runtime.CUDARuntimeError,
        ),
    ),
)
