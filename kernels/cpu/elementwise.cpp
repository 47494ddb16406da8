// Runs an op's generated loop over operands of any formats and strides, a tile at a time.
#include "cpu/layout.h"
#include "cpu/loops.h"

namespace amp {
namespace {

// Holds one operand's tile. A scalar or a broadcast row is widened once and then found here.
class Stage {
 public:
  const float* fetch(const View& view, Extent extent) {
    if (view.data != source_ || extent.columns != extent_.columns || extent.rows > extent_.rows) {
      source_ = view.data;
      extent_ = extent;
      floats_ = gather(view, extent, buffer_);
    }
    return floats_;
  }

 private:
  alignas(64) float buffer_[kTile];
  const char* source_ = nullptr;
  Extent extent_ = {};
  const float* floats_;
};

// arrays[0] is the result. It is contiguous in the nest's order.
void map_tiles(const Loops& loops, const Array* arrays, int count, const Tiling& tiles,
               int64_t begin, int64_t end) {
  Stage stages[kMaxArrays - 1];
  alignas(64) float results[kTile];
  for (int64_t index = begin; index < end; ++index) {
    const Tile tile = tiles[index];
    const float* in[kMaxArrays - 1];
    for (int i = 1; i < count; ++i) {
      in[i - 1] = stages[i - 1].fetch(tile.view(i, arrays[i].data, arrays[i].format), tile.extent);
    }
    const View out = tile.view(0, arrays[0].data, arrays[0].format);
    if (out.is_packed_float32(tile.extent)) {
      loops.map(in, reinterpret_cast<float*>(out.data), int(tile.extent.size()));
    } else {
      loops.map(in, results, int(tile.extent.size()));
      transfer(view_of(results, tile.extent.columns), out, tile.extent);
    }
  }
}

}  // namespace

PyObject* elementwise(const Loops* loops, PyObject* operands, PyObject* dtype) {
  Array arrays[kMaxArrays];
  Array &out = arrays[0], *in = arrays + 1;
  const int count = int(PyTuple_Size(operands));
  if (count >= kMaxArrays || !parse_format(dtype, out.format)) return decline();

  // Without a float among them, NumPy computes in logic, in integers or in float64.
  bool has_float = false;
  for (int i = 0; i < count; ++i) {
    PyObject* operand = PyTuple_GetItem(operands, i);
    if (!parse_operand(operand, in[i])) return decline();
    has_float |= in[i].format != Format::boolean && !is_python_number(operand);
  }
  // Whether a result of rank 0 is a scalar or an array depends on the op.
  if (!has_float || !broadcast(in, count, out) || out.rank == 0) return decline();

  const AxisOrder order = ufunc_order(in, count, out.rank);
  PyObject* result = new_array(out, order);
  if (!result) return nullptr;
  const Nest nest = nest_over(arrays, count + 1, order, out.rank);
  const Tiling tiles(nest, kTile);
  const WithoutGil unlocked(nest.size());
  const int64_t grain = tiles.tiles_for(kTaskElements);
  parallel_ranges(tiles.count(), grain, [&](int64_t begin, int64_t end, int) {
    map_tiles(*loops, arrays, count + 1, tiles, begin, end);
  });
  return result;
}

AMP_BUILTIN(elementwise)

}  // namespace amp
