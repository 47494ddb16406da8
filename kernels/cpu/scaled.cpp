// Rounds matrices by a recipe, and multiplies them as hardware with narrow formats does: it sums
// the products of their codes, and applies the scales of rows and columns to each sum.
#include "cpu/groups.h"

#ifdef AMP_SIMD
#include "cpu/gemm_integer.h"
#include "cpu/integer_rows.h"
#endif

namespace amp {

// `words` has the matrix's shape and strides, and then its rounding. `out` is float32, and lies as
// `Groups::like` says. Returns the stride of its rows, or 0 if memory runs out.
AMP_EXPORT int64_t amp_round_to(char* x, Format format, const int64_t* words, float* out) {
  Words next(words, nullptr);
  const Extent extent = {next.number(), next.number()};
  const View from = {x, format, next.number(), next.number()};
  const Groups groups(from, extent, Rounding::read(next));
  if (!groups) return 0;
  const View to = groups.like(out, Format::float32);
  groups.write_values(to);
  return to.row_stride;
}

#ifdef AMP_SIMD
namespace gemm {
namespace {

// Returns what the offset of the right operand adds to the sums of a row of the left one.
unsigned offset_of(const int8_t* codes, int64_t depth) {
  int sum = 0;
  if constexpr (kRightOffset != 0) for (int64_t k = 0; k < depth; ++k) sum += codes[k];
  return unsigned(sum) * kRightOffset;
}

// The same for each row of a matrix, which is dense in either order.
void find_offsets(const View& x, Extent extent, unsigned* offsets) {
  memset(offsets, 0, extent.rows * sizeof(unsigned));
  if constexpr (kRightOffset == 0) return;
  const auto* const codes = reinterpret_cast<const int8_t*>(x.data);
  const int64_t depth = extent.columns, down = x.row_stride, across = x.column_stride;
  parallel_ranges(extent.rows, max(256, kTaskElements / depth), [&](int64_t begin, int64_t end, int) {
    unsigned* __restrict const sums = offsets;
    if (across == 1) {
      for (int64_t row = begin; row < end; ++row) sums[row] = offset_of(codes + row * down, depth);
      return;
    }
    for (int64_t k = 0; k < depth; ++k) {
      for (int64_t row = begin; row < end; ++row) sums[row] += codes[k * across + row];
    }
    for (int64_t row = begin; row < end; ++row) sums[row] *= kRightOffset;
  });
}

// Where an operand's codes go, with each row's scales, as `Scales` has them.
struct Encoded {
  Format format;
  char* codes;
  float* scales;
  int64_t pitch;
  unsigned* offsets = nullptr;  // only for a left operand in int8
};

// Replaces `x` with its codes. The product sums along its rows, so a right operand is transposed.
bool encode(View& x, Extent extent, const Rounding& rounding, const Encoded& to) {
  const int64_t rows = extent.rows, depth = extent.columns;
  if (x.format == Format::int8) {  // a packed weight, which is on the right and so needs no offsets
    const float limit = rounding.element.largest;
    const float* __restrict const given = rounding.given;
    float* __restrict const scales = to.scales;
    for (int64_t i = 0; i < rows; ++i) scales[i] = given[i * rounding.given_stride] / limit;
  } else if (to.format == Format::int8 && x.column_stride == 1) {
    parallel_ranges(rows, ceil_div(kTaskElements, depth), [&](int64_t begin, int64_t end, int) {
      for (int64_t i = begin; i < end; ++i) {
        int8_t* const codes = reinterpret_cast<int8_t*>(to.codes) + i * depth;
        AMP_DISPATCH_FLOAT(x.format, {
          const T* const row = reinterpret_cast<const T*>(x.at(i, 0).data);
          to.scales[i] = quantise_row(row, depth, rounding, i, codes);
        });
        if (to.offsets) to.offsets[i] = offset_of(codes, depth);
      }
    });
    x = {to.codes, Format::int8, depth, 1};
  } else {
    const Groups groups(x, extent, rounding);
    if (!groups) return false;
    groups.write_codes(x = groups.like(to.codes, to.format));
    groups.write_scales(to.scales, to.pitch);
    if (to.offsets) find_offsets(x, extent, to.offsets);
  }
  return true;
}

bool multiply_scaled(const Problem& given, const Rounding& left, const Rounding& right,
                     const Epilogue& epilogue) {
  Problem p = given;
  const bool is_integer = left.scaling == Scaling::integer && p.k <= kMaxIntegerDepth;
  const bool is_blockwise = left.scaling == Scaling::per_block;
  const Format format = is_integer ? Format::int8 : Format::bfloat16;
  const int64_t left_bytes = round_up(p.m * p.k * size_of(format), 64);
  const int64_t right_bytes = p.right.format == Format::int8 ? 0 : p.k * p.n * size_of(format);
  // `scales` holds m offsets. Then each `terms` of the summed axis have m scales for the rows,
  // n for the columns, and a vector of padding.
  const int64_t terms = is_blockwise ? left.group.columns : p.k, pitch = p.m + p.n + kLanes;
  const memory::Scratch<char> codes(left_bytes + right_bytes);
  const memory::Scratch<float> scales(p.m + ceil_div(p.k, terms) * pitch);
  if (!codes.data() || !scales.data()) return false;
  float *const rows = scales.data() + p.m, *const columns = rows + p.m;
  unsigned* const offsets = reinterpret_cast<unsigned*>(scales.data());
  for (int64_t i = 0; i * terms < p.k; ++i) simd::store(columns + i * pitch + p.n, Floats{});
  View turned = p.right.transposed();
  if (!encode(p.left, {p.m, p.k}, left, {format, codes.data(), rows, pitch, is_integer ? offsets : nullptr}) ||
      !encode(turned, {p.n, p.k}, right.transposed(), {format, codes.data() + left_bytes, columns, pitch})) {
    return false;
  }
  p.right = turned.transposed();
  p.scales = {rows, columns, offsets, terms, pitch};
  if (is_integer) {
    return has_few_rows(p) ? multiply_few_rows(p, epilogue) : multiply<IntegerProduct>({p, {}}, epilogue);
  }
#ifdef AMP_BFLOAT16_PRODUCT
  using Whole = Scaled<AMP_BFLOAT16_PRODUCT>;
  using Blocks = Blockwise<PairProduct>;
#else
  using Whole = Scaled<FloatProduct>;
  using Blocks = Blockwise<FloatProduct>;
#endif
  return is_blockwise ? multiply<Blocks>({p, {}}, epilogue) : multiply<Whole>({p, {}}, epilogue);
}

}  // namespace

AMP_EXPORT ScaledMultiply amp_scaled_multiply() { return multiply_scaled; }

}  // namespace gemm
#else
AMP_EXPORT void* amp_scaled_multiply() { return nullptr; }
#endif

}  // namespace amp
