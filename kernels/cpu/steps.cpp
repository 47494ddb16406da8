// Runs a stretch of a compiled program with no return to Python. It must be included after
// matmul.cpp. The steps are 64-bit words, which amp/backends/cpu/encoding.py writes:
//
//   steps  = work, count, count * (0, launch | 1, matmul | 2, chain | 3, survey)
//   matmul = rank, 3 * (address, format, shape, strides), rounds_right,
//            (0 | the function of cpu/scaled.h, 2 * operand),
//            (0 | 1, launch of its epilogue, count, count * (address, format) to prefetch)
#include "cpu/layout.h"
#include "cpu/memory.h"
#include "cpu/scaled.h"
#include "cpu/words.h"

#ifdef AMP_SIMD
#include "cpu/chain.h"
#endif

namespace amp {
namespace {

bool run_kernel(Words& words) {
  const Launch launch(words);
  const Extent matrix = launch.matrix, size = launch.task;
  const Extent grid = {ceil_div(matrix.rows, size.rows), ceil_div(matrix.columns, size.columns)};
  const memory::Scratch<float> scratch(1 + launch.scratch * min(pool.threads, grid.size()));
  if (!scratch.data()) return false;
  parallel_for(grid.size(), [&](int64_t index, int thread) {
    const int64_t block = index / grid.columns;
    const int64_t row = block * size.rows, column = index % grid.columns * size.columns;
    launch.kernel(launch.operands, {row, min(row + size.rows, matrix.rows), column,
                                    min(column + size.columns, matrix.columns), block,
                                    scratch.data() + thread * launch.scratch});
  });
  return true;
}

#ifdef AMP_SIMD
bool run_matmul(Words& words) {
  Array arrays[3];
  const int rank = int(words.number());
  for (Array& x : arrays) {
    x.data = words.address();
    x.format = Format(words.number());
    x.rank = rank;
    for (int axis = 0; axis < rank; ++axis) x.shape[axis] = words.number();
    for (int axis = 0; axis < rank; ++axis) x.strides[axis] = words.number();
  }
  gemm::Batch all = batch_of(arrays, AxisOrder(rank));
  all.first.rounds_right = words.number();
  const auto scaled = reinterpret_cast<gemm::ScaledMultiply>(words.number());
  const Rounding left = scaled ? Rounding::read_operand(words) : Rounding{};
  const Rounding right = scaled ? Rounding::read_operand(words) : Rounding{};
  const auto run = [&](const gemm::Epilogue& epilogue) {
    return scaled ? scaled(all.first, left, right, epilogue) : multiply(all, epilogue);
  };
  if (!words.number()) return run({});

  const Launch launch(words);
  const auto finish = [&](const gemm::Problem& part) {
    const int64_t start = (part.out.data - arrays[0].data) / size_of(part.out.format);
    const int64_t row = start / launch.matrix.columns, column = start % launch.matrix.columns;
    launch.kernel(launch.operands, {row, row + part.m, column, column + part.n, 0, nullptr});
  };
  const auto erased = [](const void* context, const gemm::Problem& part) {
    (*static_cast<decltype(finish)*>(context))(part);
  };
  gemm::Epilogue epilogue = {erased, &finish, arrays[0].data};
  for (int64_t count = words.number(); count > 0; --count) {
    const View stream = {words.address(), Format(words.number()), launch.matrix.columns, 1};
    if (epilogue.streams < epilogue.kMaxStreams) epilogue.stream[epilogue.streams++] = stream;
  }
  return run(epilogue);
}
#endif

// Returns false if memory runs out.
bool run_step(Words& words) {
  switch (words.number()) {
#ifdef AMP_SIMD
    case 1: return run_matmul(words);
    case 2: return chain::Chain(words).run();
    case 3: return chain::run_survey(words), true;
#endif
    default: return run_kernel(words);
  }
}

}  // namespace

// `arrays` is a tuple that has the array, or None, for each slot that the words name.
PyObject* run_steps(const int64_t* steps, PyObject* arrays) {
  const int64_t count = PyTuple_Size(arrays);
  const memory::Scratch<char*> slots(1 + count);
  if (!slots.data()) return PyErr_NoMemory();
  for (int64_t i = 0; i < count; ++i) slots.data()[i] = data_of(PyTuple_GetItem(arrays, i));
  bool done = true;
  {
    Words words(steps, slots.data());
    const WithoutGil unlocked(double(words.number()));
    for (int64_t left = words.number(); done && left > 0; --left) done = run_step(words);
  }
  return done ? decline() : PyErr_NoMemory();
}

AMP_BUILTIN(run_steps)

AMP_EXPORT bool amp_has_matmul() {
#ifdef AMP_SIMD
  return true;
#else
  return false;
#endif
}

}  // namespace amp
