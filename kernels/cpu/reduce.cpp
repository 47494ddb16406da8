// Reductions, as a tree. A pass folds one axis in blocks and leaves float32 partial results for
// the next, so rounding error grows with the logarithm of the count. The tree's shape depends on
// the array alone, never on the threads.
#include "cpu/layout.h"
#include "cpu/loops.h"
#include "cpu/memory.h"

namespace amp {
namespace {

// The longest chain of dependent additions in one pass.
constexpr int64_t kChain = 64;
static_assert(kChain * kFoldLanes == kTile);

// These are the input's and the output's positions in an Axis's strides.
constexpr int kIn = 0, kOut = 1;

struct Buffer {
  char* data;
  Format format;
};

// For each iteration of `results`, folds `count` inputs that lie `stride` apart.
struct Pass {
  const Loops& loops;
  Buffer in, out;
  Nest results;
  int64_t count, stride;
  bool along;       // whether vectors run along the folded axis, or across many results
  int64_t divisor;  // of each result
};

void fold_along(const Pass& pass, const View& first, Extent extent, float* results) {
  alignas(64) float staged[kTile], lanes[kTile], halved[kTile / 2];
  const int count = int(pass.count);
  const int64_t batch = kTile / count;
  for (int64_t row = 0; row < extent.rows; ++row) {
    const View runs = {first.at(row, 0).data, first.format, first.column_stride, pass.stride};
    for (int64_t column = 0; column < extent.columns; column += batch) {
      const int64_t size = min(batch, extent.columns - column);
      pass.loops.fold(gather(runs.at(column, 0), {size, count}, staged), int(size), count,
                      lanes + (row * extent.columns + column) * kFoldLanes);
    }
  }
  const int size = int(extent.size());
  pass.loops.halve(lanes, halved, size * 8);
  pass.loops.halve(halved, lanes, size * 4);
  pass.loops.halve(lanes, halved, size * 2);
  pass.loops.halve(halved, results, size);
}

void fold_across(const Pass& pass, const View& first, Extent extent, float* results) {
  alignas(64) float staged[kTile];
  transfer(first, view_of(results, extent.columns), extent);
  for (int64_t i = 1; i < pass.count; ++i) {
    const float* in[] = {results, gather(first.shifted(i * pass.stride), extent, staged)};
    pass.loops.map(in, results, int(extent.size()));
  }
}

void run(const Pass& pass) {
  const int64_t capacity = pass.along ? min(kTile / kFoldLanes, kTaskElements / pass.count) : kTile;
  const Tiling tiles(pass.results, capacity);
  const int64_t grain = tiles.tiles_for(ceil_div(2 * kTaskElements, pass.count));
  parallel_ranges(tiles.count(), grain, [&](int64_t begin, int64_t end, int) {
    alignas(64) float results[kTile];
    for (int64_t index = begin; index < end; ++index) {
      const Tile tile = tiles[index];
      const View first = tile.view(kIn, pass.in.data, pass.in.format);
      (pass.along ? fold_along : fold_across)(pass, first, tile.extent, results);
      if (pass.divisor != 1) {
        const double divisor = double(pass.divisor);  // float32 cannot count beyond 2^24
        for (int64_t i = 0; i < tile.extent.size(); ++i) results[i] = float(results[i] / divisor);
      }
      transfer(view_of(results, tile.extent.columns),
               tile.view(kOut, pass.out.data, pass.out.format), tile.extent);
    }
  });
}

// Describes the reduction that remains. An axis is reduced if the output's stride along it is 0.
struct Reduction {
  const Loops& loops;
  Buffer in, out;
  Nest axes;
  int64_t divisor;
};

bool is_reduced(const Axis& axis) { return axis.strides.of[kOut] == 0; }

// Returns the longest reduced axis, which leaves the fewest partial results, or -1 if none is.
int axis_to_fold(const Nest& axes) {
  int chosen = -1;
  for (int i = 0; i < axes.rank(); ++i) {
    if (is_reduced(axes[i]) && (chosen < 0 || axes[i].length > axes[chosen].length)) chosen = i;
  }
  return chosen;
}

// Returns false if memory runs out.
bool fold_all(const Reduction& whole) {
  const int folded = axis_to_fold(whole.axes);
  const int64_t length = folded < 0 ? 1 : whole.axes[folded].length;
  const int64_t stride = folded < 0 ? 0 : whole.axes[folded].strides.of[kIn];
  const int64_t others = whole.axes.size() / length;
  const bool along = length >= kFoldLanes && (folded == 0 || others < 4);
  const int64_t count = min(length, along ? kTile : kChain);

  Pass pass = {whole.loops, whole.in, whole.out, {}, count, stride, along, whole.divisor};
  bool is_last = count == length;
  for (int i = 0; i < whole.axes.rank(); ++i) {
    if (i == folded) continue;
    is_last &= !is_reduced(whole.axes[i]);
    pass.results.wrap(whole.axes[i]);
  }
  if (is_last) {
    run(pass);
    return true;
  }

  // The partial results are contiguous, with the block as their outermost axis.
  const int64_t blocks = length / count, left_over = length % count;
  const memory::Scratch<float> partial((blocks + 1) * others);
  if (!partial.data()) return false;
  pass.out = {reinterpret_cast<char*>(partial.data()), Format::float32};
  pass.divisor = 1;
  pass.results = {};
  Reduction rest = {whole.loops, pass.out, whole.out, {}, whole.divisor};
  for (int i = 0; i < whole.axes.rank(); ++i) {
    if (i == folded) continue;
    const Axis& axis = whole.axes[i];
    const int64_t packed = pass.results.size();
    pass.results.wrap({axis.length, {axis.strides.of[kIn], packed}});
    rest.axes.wrap({axis.length, {packed, axis.strides.of[kOut]}});
  }
  rest.axes.wrap({blocks + (left_over > 0), {others, 0}});

  if (left_over > 0) {
    Pass tail = pass;
    tail.in.data += blocks * count * stride * size_of(pass.in.format);
    tail.out.data += blocks * others * sizeof(float);
    tail.count = left_over;
    run(tail);
  }
  // Across, a block takes every `blocks`th row, so that narrow rows line up into long vectors.
  pass.results.wrap({blocks, {along ? stride * count : stride, others}});
  pass.stride = along ? stride : stride * blocks;
  run(pass);
  return fold_all(rest);
}

}  // namespace

// `axes` is a tuple. With `average`, the fold is divided by the count before it is rounded.
PyObject* reduce(const Loops* loops, PyObject* x, PyObject* axes, bool keepdims, bool average,
                 PyObject* dtype) {
  Array arrays[2], out;
  Array &in = arrays[kIn], &spread = arrays[kOut];
  if (!parse_array(x, in) || in.format == Format::boolean || !parse_format(dtype, out.format) ||
      axes->type != &PyTuple_Type) {
    return decline();
  }
  bool reduced[kMaxRank] = {};
  for (intptr_t i = 0; i < PyTuple_Size(axes); ++i) {
    PyObject* item = PyTuple_GetItem(axes, i);
    int overflow;
    const int64_t axis =
        item->type == &PyLong_Type ? PyLong_AsLongLongAndOverflow(item, &overflow) : -1;
    if (axis < 0 || axis >= in.rank || reduced[axis]) return decline();
    reduced[axis] = true;
  }

  int position[kMaxRank];  // of each input axis in the result
  out.rank = 0;
  for (int axis = 0; axis < in.rank; ++axis) {
    position[axis] = out.rank;
    if (keepdims || !reduced[axis]) out.shape[out.rank++] = reduced[axis] ? 1 : in.shape[axis];
  }
  const AxisOrder order = ufunc_order(&in, 1, in.rank);
  AxisOrder out_order(out.rank);
  for (int i = 0, kept = 0; i < in.rank; ++i) {
    if (keepdims || !reduced[order.axes[i]]) out_order.axes[kept++] = position[order.axes[i]];
  }
  PyObject* result = new_array(out, out_order);
  if (!result) return nullptr;
  for (int axis = 0; axis < in.rank; ++axis) {
    spread.strides[axis] = reduced[axis] ? 0 : out.strides[position[axis]];
  }

  bool done;
  {
    const WithoutGil unlocked(in.size());
    done = fold_all({*loops, {in.data, in.format}, {out.data, out.format},
                     nest_over(arrays, 2, order, in.rank), average ? in.size() / out.size() : 1});
  }
  return done ? scalar_if_rank_0(result) : out_of_memory(result);
}

AMP_BUILTIN(reduce)

}  // namespace amp
