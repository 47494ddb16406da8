// The arithmetic of a bfloat16 matrix product on Intel's AMX. A tile register holds 16 rows of 16
// words, and one instruction adds the product of two tiles to a third. The right operand is packed
// as for `PairProduct`, the left one has contiguous rows, and zeros pad both to whole tiles.
#pragma once

#include "cpu/gemm_kernel.h"

namespace amp::gemm {

namespace amx {

constexpr int kSide = 16;

// GCC's intrinsics do not tell the compiler that they touch memory.
template <int Tile>
AMP_INLINE void load(const void* from, int64_t row_bytes) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(Tile) : "memory");
}

// Loads what is not worth keeping in L1.
template <int Tile>
AMP_INLINE void stream(const void* from, int64_t row_bytes) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(row_bytes), "i"(Tile) : "memory");
}

template <int Tile>
AMP_INLINE void store(void* to, int64_t row_bytes) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(row_bytes), "i"(Tile) : "memory");
}

template <int Tile>
AMP_INLINE void clear() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Sums, int Left, int Right>
AMP_INLINE void add_product() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(Left), "i"(Right));
}

// Tiles 0 to 3 hold sums, and 4 and 5 the left operand. They get `rows` rows each.
inline void configure(uint8_t rows) {
  const struct alignas(64) {
    uint8_t palette, unused[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  } shapes = {1, {}, {64, 64, 64, 64, 64, 64, 64, 64},
              {rows, rows, rows, rows, rows, rows, kSide, kSide}};
  asm volatile("ldtilecfg %0" ::"m"(shapes));
}

// Calls body(tile, row, column) for each tile of sums. `tile` converts to a constant.
template <int Down, int Across, class Body>
AMP_INLINE void for_sums(const Body& body) {
  body(std::integral_constant<int, 0>(), 0, 0);
  if constexpr (Across == 2) body(std::integral_constant<int, 1>(), 0, kSide);
  if constexpr (Down == 2) body(std::integral_constant<int, 2>(), kSide, 0);
  if constexpr (Down == 2 && Across == 2) body(std::integral_constant<int, 3>(), kSide, kSide);
}

template <int Across, class T>
AMP_INLINE void round_row(const float* sums, T* out) {
  if constexpr (Across == 2 && std::is_same_v<T, BFloat16>) {
    // This conversion flushes subnormals to zero, but the sums have none.
    simd::write(out, _mm512_cvtne2ps_pbh(simd::load(sums + kSide), simd::load(sums)));
  } else {
    for (int i = 0; i < Across; ++i) simd::store(out + i * kSide, simd::load(sums + i * kSide));
  }
}

// Computes `Down` by `Across` tiles of the block, from `column` on.
template <int Down, int Across>
__attribute__((noinline)) void multiply_tiles(const Block& block, int rows, int column) {
  if (const int64_t stride = block.earlier_stride; block.earlier) {
    for_sums<Down, Across>([&](auto tile, int i, int j) {
      load<tile()>(block.earlier + i * stride + column + j, stride * sizeof(float));
    });
  } else {
    for_sums<Down, Across>([](auto tile, int, int) { clear<tile()>(); });
  }

  constexpr int64_t kRightBytes = kColumns * sizeof(float);
  const int64_t left_bytes = block.left_row_bytes;
  const char* left = block.left;
  const float* right = block.right + column;
  for (int64_t words = block.words; words > 0; words -= kSide) {
    load<4>(left, left_bytes);
    stream<6>(right, kRightBytes);
    add_product<0, 4, 6>();
    if constexpr (Across == 2) stream<7>(right + kSide, kRightBytes), add_product<1, 4, 7>();
    if constexpr (Down == 2) load<5>(left + kSide * left_bytes, left_bytes), add_product<2, 5, 6>();
    if constexpr (Down == 2 && Across == 2) add_product<3, 5, 7>();
    left += kSide * sizeof(float);
    right += kSide * kColumns;
    if (block.ahead) block.ahead->advance();
  }

  alignas(64) float sums[Down * kSide][Across * kSide];
  const View out = block.out.at(0, column);
  const bool rounds = out.format != Format::float32;
  float* const to = rounds ? sums[0] : reinterpret_cast<float*>(out.data);
  const int64_t stride = rounds ? Across * kSide : out.row_stride;
  for_sums<Down, Across>([&](auto tile, int i, int j) {
    store<tile()>(to + i * stride + j, stride * sizeof(float));
  });
  if (!rounds) return;
  AMP_DISPATCH_NARROW(out.format, for (int i = 0; i < rows; ++i) {
    round_row<Across>(sums[i], reinterpret_cast<T*>(out.data) + i * out.row_stride);
  });
}

}  // namespace amx

// Like `PairProduct`, it treats subnormal inputs as zero, and flushes subnormal sums.
struct TileProduct {
  using Sums = Floats;
  static constexpr bool kUsesTiles = true;
  static constexpr int kPerWord = 2, kWordStep = amx::kSide;
  // The packed right operand and the sums share an L2 of 2 MiB.
  static constexpr int64_t kMaxWords = 384;
  static constexpr Extent kMaxRectangle = {512, 512};
  static constexpr int64_t kStripRows = 2 * amx::kSide;

  // A thread holds one while it multiplies. Other libraries shape the tiles differently.
  struct Registers {
    Registers() { amx::configure(amx::kSide); }
    ~Registers() { asm volatile("tilerelease"); }
  };

  static constexpr int block_height(int64_t rows_left) {
    return int(rows_left >= 2 * amx::kSide ? 2 * amx::kSide : min(rows_left, amx::kSide));
  }

  static void multiply(const Block& block, int rows, int vectors) {
    using namespace amx;
    if (rows < kSide) configure(uint8_t(rows));
    for (int done = 0; done < vectors; done += 2) {
      const bool is_tall = rows > kSide, is_wide = vectors - done > 1;
      const auto kernel = is_tall ? (is_wide ? multiply_tiles<2, 2> : multiply_tiles<2, 1>)
                                  : (is_wide ? multiply_tiles<1, 2> : multiply_tiles<1, 1>);
      kernel(block, rows, done * kSide);
    }
    if (rows < kSide) configure(kSide);
  }
};

}  // namespace amp::gemm
