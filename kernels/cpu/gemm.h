// The blocking of a batch of matrix products. A task owns a rectangle of one result and packs
// what it needs by itself, so threads never wait for each other. Each element is summed in the
// same order however the rectangles are cut.
#pragma once

#include "cpu/gemm_gather.h"
#include "cpu/memory.h"
#include "cpu/span.h"
#include "cpu/task.h"

#if defined(__AMX_BF16__) && defined(__AVX512BF16__) && defined(AMP_MAY_USE_AMX)
#include "cpu/gemm_amx.h"
#define AMP_BFLOAT16_PRODUCT gemm::TileProduct
#elif defined(__AVX512BF16__)
#define AMP_BFLOAT16_PRODUCT gemm::PairProduct
#endif

namespace amp::gemm {

// out = left @ right, for (m, k) by (k, n).
struct Problem {
  View out, left, right;
  int64_t m, n, k;
  bool rounds_right = false;  // whether `right` is float32, and is first rounded to left's format
  Gather gather = {};         // if it is set, it stands in for the strides of `left`, which are 0
  Scales scales = {};         // only for a product that `kIsScaled`

  Problem part(int64_t row, int64_t column, Extent size) const {
    return {out.at(row, column), left.at(row, 0), right.at(0, column),
            min(size.rows, m - row), min(size.columns, n - column), k, rounds_right, gather.at(row, 0),
            scales.at(row, column)};
  }

  // The same product, as out.T = right.T @ left.T. It must not round, gather or scale.
  Problem transposed() const {
    return {out.transposed(), right.transposed(), left.transposed(), n, m, k};
  }
};

// The same product for each iteration of `batch`, whose strides are in the order of those views.
struct Batch {
  Problem first;
  Nest batch;

  Problem operator[](int64_t index) const {
    const Offsets offsets = batch.locate(index);
    Problem p = first;
    p.out = p.out.shifted(offsets.of[0]);
    p.left = p.left.shifted(offsets.of[1]);
    p.right = p.right.shifted(offsets.of[2]);
    return p;
  }
  Batch transposed() const {
    Batch result = {first.transposed(), {}};
    for (int i = 0; i < batch.rank(); ++i) {
      const Offsets& strides = batch[i].strides;
      result.batch.wrap({batch[i].length, {strides.of[0], strides.of[2], strides.of[1]}});
    }
    return result;
  }
  double multiplications() const { return double(batch.size()) * first.m * first.n * first.k; }
};

// A thread keeps a packed left operand of up to this many words for its next task. The AMX kernel
// does better to pack each strip again, while the next one is prefetched.
constexpr int64_t kMaxKeptWords = 1 << 20;
// A task has at least this much work, since less takes about as long to hand to another thread.
constexpr int64_t kTaskMultiplications = 1 << 19;

// Is called on each finished part of a result, by the thread that has it in its cache.
struct Epilogue {
  static constexpr int kMaxStreams = 3;

  void (*run)(const void* context, const Problem& part);
  const void* context;
  // It also touches these arrays, which are laid out like the result that starts at `origin`.
  // They are prefetched while the product is computed.
  const char* origin;
  int streams;
  View stream[kMaxStreams];

  // Returns the part of a stream that matches `out`.
  View at(int i, const View& out) const {
    return stream[i].shifted((out.data - origin) / size_of(out.format));
  }
};

// A rectangle's width is a multiple of this, which is whole blocks and whole fused tiles.
constexpr int64_t kColumnStep = max(kColumns, kEpilogueTile);

struct Workspace {
  float *left, *right, *sums, *staged;
  bool keeps_left;  // whether `left` has room for all of a task's rows and slabs
  bool has_left;    // whether the thread's last task has packed them there
};

// The processor does not foresee rows that are far apart, and stores wait for their lines.
AMP_INLINE void prefetch_rows(const View& x, int64_t rows) {
  const int64_t size = size_of(x.format);
  for (int64_t row = 0; row < rows; ++row) {
    const char* const first = x.data + row * x.row_stride * size;
    for (int64_t i = 0; i < kColumns * size; i += 64) __builtin_prefetch(first + i);
  }
}

// Returns what the strip at `top` and the next one will touch, paced for the AMX kernel.
inline Lookahead lookahead_from(const Problem& p, int64_t top, int64_t rows, Span slab,
                                const Epilogue& epilogue) {
  static_assert(2 + Epilogue::kMaxStreams <= Lookahead::kCapacity);
  const Problem strip = p.part(top, 0, {rows, p.n}), next = p.part(top + rows, 0, {rows, p.n});
  Lookahead ahead;
  ahead.add(next.left.at(0, slab.first), {next.m, slab.size()});
  if (slab.end == p.k) {
    ahead.add(next.out, {next.m, p.n});
    for (int i = 0; i < epilogue.streams; ++i) ahead.add(epilogue.at(i, strip.out), {strip.m, p.n});
  }
  // The kernel advances once for 32 columns by 32 terms. The last lines need time to arrive.
  ahead.spread_over(max(1, slab.size() / 32 * (p.n / 32) * 3 / 4));
  return ahead;
}

// Writes a panel of a scaled product's sums to `out`, whose rows are contiguous. It scales them,
// except those of a `Blockwise` product, which the kernel has scaled.
template <class Product, class T>
void store_scaled(const float* sums, const Scales& scales, const View& out, Extent extent) {
  for (int64_t row = 0; row < extent.rows; ++row, sums += kColumns) {
    T* const to = reinterpret_cast<T*>(out.data) + row * out.row_stride;
    for (int64_t column = 0; column < extent.columns; column += kLanes) {
      const auto given = simd::read<typename Product::Sums>(sums + column);
      const Floats x = kIsBlockwise<Product> ? Floats(given) : scales.apply(given, row, column);
      if (column + kLanes <= extent.columns) simd::store(to + column, x);
      else for (int64_t i = column; i < extent.columns; ++i) to[i] = narrow<T>(x[i - column]);
    }
  }
}

// Multiplies a strip by a slab of the right operand. `sums` carries it from one slab to the next.
template <class Product>
void multiply_strip(const Problem& p, const Strip& left, const Panels<kColumns>& right, float* sums,
                    Span slab, const Epilogue& epilogue, Lookahead& ahead) {
  const bool is_first = slab.first == 0, is_last = slab.end == p.k;
  // Unless the kernel applies the scales, they take a pass over each panel of finished sums.
  constexpr bool kScalesLater = kIsScaled<Product> && !kIsInteger<Product> && !kIsBlockwise<Product>;
  const Scales scales = kIsBlockwise<Product> ? p.scales.of_term(slab.first) : p.scales;
  Block block;
  block.left_row_bytes = left.row_bytes;
  block.left_word_bytes = left.word_bytes;
  block.words = right.words;
  block.earlier_stride = kColumns;
  block.ahead = &ahead;
  for (int64_t column = 0; column < p.n; column += kColumns, sums += p.m * kColumns) {
    const int64_t columns = min(kColumns, p.n - column);
    const bool writes_out = !kScalesLater && is_last && columns % kLanes == 0;
    const View out = p.out.at(0, column), partial = view_of(sums, kColumns);
    block.right = right.at(column, 0);
    for (int64_t row = 0, rows; row < p.m; row += rows) {
      rows = Product::block_height(p.m - row);
      block.left = left.at(row);
      block.earlier = is_first ? nullptr : sums + row * kColumns;
      block.out = (writes_out ? out : partial).at(row, 0);
      if constexpr (kIsInteger<Product>) block.scales = writes_out ? scales.at(row, column) : Scales{};
      if constexpr (kIsBlockwise<Product>) block.scales = scales.at(row, column);
      if constexpr (!Product::kUsesTiles) {
        prefetch_rows(block.out, rows);
        if (writes_out && !is_first) prefetch_rows(partial.at(row, 0), rows);
        if (kScalesLater && is_last) prefetch_rows(out.at(row, 0), rows);
        for (int i = 0; is_last && i < epilogue.streams; ++i) {
          prefetch_rows(epilogue.at(i, out.at(row, 0)), rows);
        }
      }
      Product::multiply(block, int(rows), int(ceil_div(columns, kLanes)));
    }
    if (!is_last || writes_out) continue;
    if constexpr (kIsScaled<Product>) {
      AMP_DISPATCH_FLOAT(out.format, store_scaled<Product, T>(sums, scales.at(0, column), out, {p.m, columns}));
    } else {
      transfer(partial, out, {p.m, columns});
    }
  }
}

// Adds the part of the product that `slab` covers along the summed axis.
template <class Product>
void multiply_slab(const Problem& p, Span slab, const Workspace& space, const Epilogue& epilogue) {
  const int64_t start = slab.first, depth = slab.size(), words = words_in<Product>(depth);
  const Panels<kColumns> right = {space.right, words};
  const View columns = p.right.at(start, 0).transposed();
  if constexpr (kIsInteger<Product>) {
    pack_as<Product::kPerWord, typename Product::RightReader>(columns, {p.n, depth}, right);
  } else if (!kIsScaled<Product> && p.rounds_right) {
    pack_rounded<Product>(columns, p.left.format, {p.n, depth}, right);
  } else {
    pack<Product>(columns, {p.n, depth}, right);
  }

  const int64_t before = space.keeps_left ? start / Product::kPerWord : 0;
  float* const kept = space.left + round_up(p.m, kLeftPanel) * before;
  if (space.keeps_left && !space.has_left) {
    pack_strip<Product>(p.left.at(0, start), {p.m, depth}, kept);
  }

  constexpr int64_t kRows = Product::kStripRows;
  for (int64_t top = 0; top < p.m; top += kRows) {
    const Problem strip = p.part(top, 0, {kRows, p.n});
    const Extent extent = {strip.m, depth};
    const Strip left =
        space.keeps_left ? packed_strip<Product>(kept + top * words, words)
        : !kIsScaled<Product> && p.gather
            ? gather_strip<Product>(p.left, strip.gather.at(0, start), extent, space.staged, space.left)
            : prepare_strip<Product>(strip.left.at(0, start), extent, space.left);
    float* const sums = space.sums + top * round_up(p.n, kColumns);
    Lookahead ahead;
    if constexpr (Product::kUsesTiles) ahead = lookahead_from(p, top, kRows, slab, epilogue);
    multiply_strip<Product>(strip, left, right, sums, slab, epilogue, ahead);
    if (slab.end == p.k && epilogue.run) epilogue.run(epilogue.context, strip);
  }
}

// Chooses the rectangle that fits the caches and leaves the busiest thread with the least work.
inline Extent rectangle_for(const Batch& all, Extent most) {
  const Problem& p = all.first;
  // Reading an element of an operand takes about as long as this many multiplications.
  const int64_t right_cost = 32, left_cost = p.left.column_stride == 1 ? 6 : 16;
  const double worth = all.multiplications() / kTaskMultiplications;
  const int64_t threads = worth < pool.threads ? max(int64_t(worth), 1) : pool.threads;
  const int64_t widest = min(round_up(p.n, kColumnStep), most.columns);
  const int64_t fewest = ceil_div(p.m, most.rows);
  Extent best = {};
  double least = INFINITY;
  for (int64_t columns = widest; columns > 0; columns -= kColumnStep) {
    for (int64_t parts = fewest; parts < fewest + threads; ++parts) {
      const Extent size = {round_up(ceil_div(p.m, parts), kLanes), columns};
      const int64_t tasks = all.batch.size() * ceil_div(p.m, size.rows) * ceil_div(p.n, columns);
      const double work = double(ceil_div(tasks, threads)) *
                          (size.size() + size.rows * left_cost + columns * right_cost);
      if (work < least) least = work, best = size;
    }
  }
  return best;
}

// Returns false if memory runs out.
template <class Product>
bool multiply(const Batch& all, const Epilogue& epilogue) {
  const Problem& first = all.first;
  const Extent size = rectangle_for(all, Product::kMaxRectangle);
  const Extent grid = {ceil_div(first.m, size.rows), ceil_div(first.n, size.columns)};
  const int64_t all_words = words_in<Product>(first.k);
  const int64_t even_share = ceil_div(all_words, ceil_div(all_words, Product::kMaxWords));
  const int64_t words = round_up(kIsBlockwise<Product> ? words_in<Product>(first.scales.terms) : even_share, kLanes);
  const int64_t depth = words * Product::kPerWord;

  const int64_t tasks = all.batch.size() * grid.size();
  const int64_t grain = ceil_div(kTaskMultiplications, size.size() * first.k);
  const int64_t padded_rows = round_up(size.rows, kLeftPanel);
  const bool keeps_left = !Product::kUsesTiles && !first.gather && first.left.column_stride != 1 &&
                          grid.columns > 1 && padded_rows * all_words <= kMaxKeptWords;
  const int64_t left_size = keeps_left ? padded_rows * all_words
                                       : min(padded_rows, Product::kStripRows) * words;
  const int64_t right_size = size.columns * words;
  const int64_t staged_size = first.gather ? Product::kStripRows * words : 0;
  const int64_t space_size = left_size + right_size + size.size() + staged_size;
  const int64_t threads = min(pool.threads, ceil_div(tasks, grain));
  const memory::Scratch<float> scratch(space_size * threads);
  if (!scratch.data()) return false;

  int64_t last_band[kMaxThreads];  // a band is the tasks that share their rows of `left`
  for (int thread = 0; thread < threads; ++thread) last_band[thread] = -1;
  parallel_ranges(tasks, grain, [&](int64_t begin, int64_t end, int thread) {
    [[maybe_unused]] const typename Product::Registers registers;
    float* const own = scratch.data() + thread * space_size;
    for (int64_t task = begin; task < end; ++task) {
      const int64_t band = task / grid.columns;
      const Workspace space = {own, own + left_size, own + left_size + right_size,
                               own + space_size - staged_size, keeps_left, last_band[thread] == band};
      const int64_t row = band % grid.rows * size.rows, column = task % grid.columns * size.columns;
      const Problem part = all[band / grid.rows].part(row, column, size);
      for_parts({0, part.k}, depth,
                [&](Span slab) { multiply_slab<Product>(part, slab, space, epilogue); });
      last_band[thread] = band;
    }
  });
  return true;
}

}  // namespace amp::gemm
