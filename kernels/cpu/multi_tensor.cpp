// The two passes of an optimizer step, each one launch over all the parameters.
#include "common/updates.h"
#include "cpu/pool.h"
#include "cpu/python.h"
#include "cpu/tile.h"

namespace amp {
namespace {

// The start of NumPy's array object.
struct ArrayObject {
  PyObject head;
  char* data;
};

// Contiguous arrays, laid end to end and cut into tasks. multi_tensor.py fills these two in.
struct Table {
  int64_t count;
  const int64_t* starts;  // count + 1 of them
  const int64_t* gradient_formats;
  const ArrayObject* const* gradients;
};

struct Weights {
  const int64_t* working_formats;
  const ArrayObject* const* working;
  const ArrayObject* const* masters;
  const ArrayObject* const* moments[2];
};

// Short tiles keep all of an update's streams moving together, as the prefetcher needs.
constexpr int64_t kRun = 256;

// Calls body(task, array, offset, count) for runs that cover every array once.
template <class Body>
void for_each_run(const Table& table, int64_t grain, const Body& body) {
  const int64_t* starts = table.starts;
  parallel_ranges(starts[table.count], grain, [&](int64_t at, int64_t end, int) {
    const int64_t task = at / grain;
    int64_t array = 0;
    for (int64_t step = table.count; step > 0; step /= 2) {
      while (array + step < table.count && starts[array + step] <= at) array += step;
    }
    while (at < end) {
      while (starts[array + 1] <= at) ++array;
      const int64_t count = min(kRun, min(end, starts[array + 1]) - at);
      body(task, array, at - starts[array], count);
      at += count;
    }
  });
}

const float* gradient_run(const Table& table, int64_t array, int64_t offset, float* tile,
                          int64_t count) {
  const auto format = Format(table.gradient_formats[array]);
  return widened(format, table.gradients[array]->data + offset * size_of(format), tile, count);
}

float* floats(const ArrayObject* array, int64_t offset) {
  return reinterpret_cast<float*>(array->data) + offset;
}

// In double precision no finite float's square overflows.
double sum_of_squares(const float* x, int64_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(32)
  for (int64_t i = 0; i < count; ++i) sum += double(x[i]) * x[i];
  return sum;
}

template <Method M>
void update(const Coefficients& shared, const Table& table, const Weights& weights, int64_t grain) {
  for_each_run(table, grain, [&](int64_t, int64_t array, int64_t offset, int64_t count) {
    const Coefficients c = shared;
    alignas(64) float tile[kRun], unused[2][kRun];
    const float* g = gradient_run(table, array, offset, tile, count);
    float* w = floats(weights.masters[array], offset);
    float* m = M != Method::sgd ? floats(weights.moments[0][array], offset) : unused[0];
    float* v = M == Method::adam ? floats(weights.moments[1][array], offset) : unused[1];
#pragma omp simd
    for (int64_t i = 0; i < count; ++i) w[i] = updated<M>(c, w[i], g[i], m[i], v[i]);
    if (const auto format = Format(weights.working_formats[array]); format != Format::float32) {
      store(format, w, weights.working[array]->data + offset * size_of(format), count);
    }
  });
}

}  // namespace
}  // namespace amp

// Adds the squares of the part of `array` that is in `task` to partial[array + task]. Both only
// grow along the table, so no two pairs share an entry, and threads need no atomics.
AMP_EXPORT void amp_squared_norms(const amp::Table* table, int64_t grain, double* partial) {
  using namespace amp;
  for_each_run(*table, grain, [&](int64_t task, int64_t array, int64_t offset, int64_t count) {
    alignas(64) float tile[kRun];
    partial[array + task] += sum_of_squares(gradient_run(*table, array, offset, tile, count), count);
  });
}

AMP_EXPORT void amp_update(amp::Method method, const amp::Coefficients* c, const amp::Table* table,
                           const amp::Weights* weights, int64_t grain) {
  using namespace amp;
  switch (method) {
    case Method::sgd: return update<Method::sgd>(*c, *table, *weights, grain);
    case Method::momentum: return update<Method::momentum>(*c, *table, *weights, grain);
    case Method::nesterov: return update<Method::nesterov>(*c, *table, *weights, grain);
    case Method::adam: return update<Method::adam>(*c, *table, *weights, grain);
  }
}
