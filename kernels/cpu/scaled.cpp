// Rounds matrices by a recipe, and multiplies them as hardware with narrow formats does: it sums
// the products of their codes, and applies the scales of whole rows and columns to each sum.
#include "cpu/groups.h"

#ifdef AMP_SIMD
#include "cpu/gemm_integer.h"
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

// Returns the narrowest format that holds a rounding's codes, times their inner scales, exactly.
Format format_of_codes(Scaling scaling, int64_t depth) {
  if (scaling == Scaling::integer && depth <= kMaxIntegerDepth) return Format::int8;
  return scaling == Scaling::per_block ? Format::float32 : Format::bfloat16;
}

// Replaces `x` with its codes, which go in `codes`, and writes the outer scales of its `lanes`.
bool encode(View& x, Extent extent, const Rounding& rounding, Format format, char* codes,
            float* scales, int64_t lanes) {
  if (x.format == Format::int8) {
    const float limit = rounding.element.largest;
    for (int64_t i = 0; i < lanes; ++i) scales[i] = rounding.given[i * rounding.given_stride] / limit;
    return true;
  }
  const Groups groups(x, extent, rounding);
  if (!groups) return false;
  groups.write_codes(x = groups.like(codes, format));
  for (int64_t i = 0; i < lanes; ++i) scales[i] = groups.outer(i);
  return true;
}

// Finds what the offset of the right operand adds to the sums of each row.
void find_offsets(const Problem& p, unsigned* offsets) {
  memset(offsets, 0, p.m * sizeof(unsigned));
  if constexpr (kRightOffset == 0) return;
  const auto* const codes = reinterpret_cast<const int8_t*>(p.left.data);
  const int64_t depth = p.k, down = p.left.row_stride, across = p.left.column_stride;
  parallel_ranges(p.m, max(256, kTaskElements / depth), [&](int64_t begin, int64_t end, int) {
    unsigned* __restrict const sums = offsets;
    if (across == 1) {
      for (int64_t row = begin; row < end; ++row) {
        int sum = 0;
        for (int64_t k = 0; k < depth; ++k) sum += codes[row * down + k];
        sums[row] = sum;
      }
    } else {
      for (int64_t k = 0; k < depth; ++k) {
        for (int64_t row = begin; row < end; ++row) sums[row] += codes[k * across + row];
      }
    }
    for (int64_t row = begin; row < end; ++row) sums[row] *= kRightOffset;
  });
}

bool multiply_scaled(const Problem& given, const Rounding& left, const Rounding& right,
                     const Epilogue& epilogue) {
  Problem p = given;
  const Format format = format_of_codes(left.scaling, p.k);
  const int64_t left_bytes = round_up(p.m * p.k * size_of(format), 64);
  const int64_t right_bytes = p.right.format == Format::int8 ? 0 : p.k * p.n * size_of(format);
  const memory::Scratch<char> codes(left_bytes + right_bytes);
  const memory::Scratch<float> scales(2 * p.m + p.n + kLanes);
  if (!codes.data() || !scales.data()) return false;
  float *const rows = scales.data() + p.m, *const columns = rows + p.m;
  unsigned* const offsets = reinterpret_cast<unsigned*>(scales.data());
  simd::store(columns + p.n, Floats{});
  if (!encode(p.left, {p.m, p.k}, left, format, codes.data(), rows, p.m) ||
      !encode(p.right, {p.k, p.n}, right, format, codes.data() + left_bytes, columns, p.n)) {
    return false;
  }
  p.scales = {rows, columns, offsets};
  if (format == Format::int8) {
    find_offsets(p, offsets);
    return has_few_rows(p) ? multiply_few_rows(p, epilogue) : multiply<IntegerProduct>({p, {}}, epilogue);
  }
#ifdef AMP_BFLOAT16_PRODUCT
  if (format == Format::bfloat16) return multiply<Scaled<AMP_BFLOAT16_PRODUCT>>({p, {}}, epilogue);
#endif
  return multiply<Scaled<FloatProduct>>({p, {}}, epilogue);
}

}  // namespace

AMP_EXPORT ScaledMultiply amp_scaled_multiply() { return multiply_scaled; }

}  // namespace gemm
#else
AMP_EXPORT void* amp_scaled_multiply() { return nullptr; }
#endif

}  // namespace amp
