// Runs a chain: for each block of rows, the products that fill its local matrices, a fused kernel,
// and the products that read what the kernel stored. amp/ir/blocks.py has the terms.
//
//   chain   = launch, an item's rows, list of local, list of product, list of draw, proof,
//             list of range
//   local   = its place among the launch's operands, format, row stride
//   product = role, local, depth, stack by row, stack by column
//   draw    = local, address of the key, threshold
//   range   = 0 | 1, product | 2, local | 3, address of a survey's table, tiles, items * matrix
//
// A thread takes whole items while there are enough of them, and all threads share each of the
// rest. Blocks are added to a sum in the order of their rows in both cases, so the bits are equal.
#pragma once

#include "cpu/chain_products.h"
#include "cpu/dropout.h"
#include "cpu/survey.h"

namespace amp::chain {

constexpr int kMaxParts = 16, kMaxRanges = 64;

template <class T, int Capacity>
struct List {
  T entries[Capacity];
  int64_t count;

  template <class Read>
  void read(Words& words, const Read& read_one) {
    count = words.number();
    for (int64_t i = 0; i < count; ++i) entries[i] = read_one();
  }
  const T& operator[](int64_t i) const { return entries[i]; }
  const T* begin() const { return entries; }
  const T* end() const { return entries + count; }
};

// Hands out offsets, in floats, into a workspace that is allocated once they are all known.
struct Budget {
  int64_t size = 0;

  int64_t take(int64_t floats) {
    const int64_t start = size;
    size += round_up(floats, 16);
    return start;
  }
};

enum class Role { fill, across, down };
enum class Source { unknown, product, fold, survey };

struct Local {
  int64_t operand;
  Format format;
  int64_t row_stride, in_block;
};

struct Product {
  Role role;
  int64_t local, depth;
  Stack by_row, by_column;
  bool is_paired;  // whether both operands are bfloat16, and so are multiplied in pairs
  int64_t in_item, in_block, norms_in_item;

  // Calls `body` with the `Products` that suit the formats.
  template <class Body>
  void with(const Body& body) const {
#ifdef AMP_BFLOAT16_PRODUCT
    if (is_paired) return body(Products<AMP_BFLOAT16_PRODUCT>());
#endif
    body(Products<gemm::FloatProduct>());
  }
};

struct Draw {
  int64_t local;
  uint64_t key, threshold;
};

// Where the proof gets the range of one load or fold from.
struct Range {
  Source source;
  int64_t index;
  const Interval* table;
  int64_t tiles;
  const int64_t* matrices;
};

// One block of an item's rows, and the workspaces of that item and that block.
struct Block {
  int64_t item, top, rows;
  float *item_space, *space;
  Span span;
  Strip strips[kMaxParts];  // for the products that sum down the rows
};

class Chain {
 public:
  explicit Chain(Words& words);

  // Returns false if memory runs out.
  bool run() const {
    const int64_t items = launch_.matrix.rows / height_, threads = pool.threads;
    const int64_t apart = items >= 8 * threads ? items : items - items % threads;
    const int64_t teams = apart ? threads : 1, workers = max(teams, min(threads, blocks_));
    const memory::Scratch<float> space(teams * item_.size + workers * block_.size);
    const memory::Scratch<Block> blocks(workers);
    if (!space.data() || !blocks.data()) return false;
    float* const item_spaces = space.data() + workers * block_.size;
    for (int64_t i = 0; i < workers; ++i) blocks.data()[i].space = space.data() + i * block_.size;

    parallel_for(apart, [&](int64_t item, int thread) {
      run_item(item, item_spaces + thread * item_.size, blocks.data() + thread, 1);
    });
    for (int64_t item = apart; item < items; ++item) {
      run_item(item, item_spaces, blocks.data(), workers);
    }
    return true;
  }

 private:
  // Runs one item on `workers` threads, each of which has an entry of `blocks`.
  void run_item(int64_t item, float* space, Block* blocks, int64_t workers) const {
    const auto each = [workers](int64_t count, const auto& body) {
      if (workers == 1) {
        for (int64_t i = 0; i < count; ++i) body(i, 0);
      } else {
        parallel_for(count, body);
      }
    };
    const auto each_span = [&](int64_t width, const auto& body) {
      each(ceil_div(columns_, width), [&](int64_t i, int) {
        body(Span{i * width, min((i + 1) * width, columns_)});
      });
    };
    const auto run_in = [&](Block& block, int64_t number) {
      block.item = item;
      block.item_space = space;
      block.top = number * launch_.task.rows;
      block.rows = min(launch_.task.rows, height_ - block.top);
      run_block(block);
    };

    each_span(kSlab, [&](Span slab) { begin_slab(item, slab, space); });
    if (!sums_down_) return each(blocks_, [&](int64_t i, int thread) { run_in(blocks[thread], i); });
    for (int64_t first = 0; first < blocks_; first += workers) {
      const int64_t count = min(workers, blocks_ - first);
      each(count, [&](int64_t i, int) { run_in(blocks[i], first + i); });
      each_span(workers == 1 ? columns_ : 2 * kColumns, [&](Span span) {
        for (int64_t i = 0; i < count; ++i) sum_down(blocks[i], span.within(blocks[i].span));
      });
    }
    each_span(kSlab, [&](Span slab) { end_slab(item, slab, space); });
  }

  // Packs the operands that every block of the item reads, and clears the sums over blocks.
  void begin_slab(int64_t item, Span slab, float* space) const {
    for (const Product& p : products_) {
      const View by_column = p.by_column[item];
      float* const own = space + p.in_item;
      p.with([&](auto products) {
        if (p.role == Role::fill) products.pack_for_fill(by_column, slab, p.depth, own);
        if (p.role == Role::across) products.pack_for_across(by_column, slab, p.depth, own);
      });
      if (p.role == Role::down) {
        memset(own + slab.first * p.depth, 0, round_up(slab.size(), kColumns) * p.depth * 4);
      } else if (p.role == Role::fill && proof_) {
        space[p.norms_in_item + slab.first / kSlab] =
            longest_row(by_column.at(slab.first, 0), {slab.size(), p.depth});
      }
    }
  }

  void end_slab(int64_t item, Span slab, float* space) const {
    for (const Product& p : products_) {
      if (p.role != Role::down) continue;
      Sums{space + p.in_item, p.depth}.write(slab, p.by_column[item].transposed());
    }
  }

  void run_block(Block& block) const {
    const Span whole = block.span = {0, columns_};
    Interval ranges[kMaxRanges];
    if (proof_) {
      // The folds are not known yet, so the span is a guess, which is checked afterwards.
      bound_products(block, ranges);
      block.span = unmasked(block, ranges);
    }
    run_kernel(block);
    if (block.span.size() < columns_) {
      const Span needed = bound_folds(block, ranges) ? unmasked(block, ranges) : whole;
      if (needed.first < block.span.first || needed.end > block.span.end) {
        block.span = whole;
        run_kernel(block);
      }
    }
    for (int64_t i = 0; i < products_.count; ++i) {
      const Product& p = products_[i];
      const View by_row = p.by_row[block.item].at(block.top, 0);
      float* const own = block.space + p.in_block;
      p.with([&](auto products) {
        if (p.role == Role::down) {
          block.strips[i] = products.prepare_for_down(by_row, {block.rows, p.depth}, own);
        } else if (p.role == Role::across) {
          const Sums sums = {own, block.rows};
          products.across(local(block, p.local), sums, block.item_space + p.in_item, p.depth,
                          columns_, block.span, block.space + strip_);
          sums.write({0, p.depth}, by_row);
        }
      });
    }
  }

  // Fills the block's local operands, and runs the kernel on them.
  void run_kernel(const Block& block) const {
    const int64_t first_row = block.item * height_ + block.top;
    for (const Product& p : products_) {
      if (p.role != Role::fill) continue;
      p.with([&](auto products) {
        products.fill(local(block, p.local), p.by_row[block.item].at(block.top, 0),
                      block.item_space + p.in_item, {block.rows, p.depth}, block.span,
                      block.space + strip_);
      });
    }
    for (const Draw& draw : draws_) {
      for (int64_t row = 0; row < block.rows; ++row) {
        draw_mask(draw.key, draw.threshold, (first_row + row) * columns_ + block.span.first,
                  block.span.size(), local(block, draw.local).at(row, block.span.first).data);
      }
    }
    char* operands[Launch::kMaxOperands];
    memcpy(operands, launch_.operands, launch_.count * sizeof(char*));
    for (int64_t i = 0; i < locals_.count; ++i) {
      operands[locals_[i].operand] = local(block, i).at(-first_row, 0).data;
    }
    launch_.kernel(operands, {first_row, first_row + block.rows, block.span.first, block.span.end,
                              0, block.space + carried_});
  }

  void sum_down(const Block& block, Span span) const {
    alignas(64) float packed[kMaxDownRows * kColumns];
    for (int64_t i = 0; i < products_.count; ++i) {
      const Product& p = products_[i];
      if (p.role != Role::down) continue;
      p.with([&](auto products) {
        products.down(local(block, p.local), {block.item_space + p.in_item, p.depth},
                      block.strips[i], block.rows, span, packed);
      });
    }
  }

  // Bounds each product by the Cauchy-Schwarz inequality, and takes 1 for each fold.
  void bound_products(const Block& block, Interval* ranges) const {
    for (int64_t i = 0; i < ranges_.count; ++i) {
      const Range& range = ranges_[i];
      ranges[i] = range.source == Source::fold ? Interval::of(1) : Interval::anything();
      if (range.source != Source::product) continue;
      const Product& p = products_[range.index];
      const float row = longest_row(p.by_row[block.item].at(block.top, 0), {block.rows, p.depth});
      ranges[i] = {};
      for (int64_t slab = 0; slab * kSlab < columns_; ++slab) {
        const float bound = row * block.item_space[p.norms_in_item + slab];
        ranges[i] = ranges[i].with(bound).with(-bound);
      }
      if (locals_[p.local].format == Format::float16) ranges[i] = interval::rounded<Float16>(ranges[i]);
    }
  }

  // Takes the range of each fold from its results, and returns whether they are all finite.
  bool bound_folds(const Block& block, Interval* ranges) const {
    for (int64_t i = 0; i < ranges_.count; ++i) {
      if (ranges_[i].source != Source::fold) continue;
      ranges[i] = range_of_column(local(block, ranges_[i].index), block.rows);
      if (!ranges[i].is_finite()) return false;
    }
    return true;
  }

  // Returns the columns that are left when the masked tiles at each end are taken off.
  Span unmasked(const Block& block, Interval* ranges) const {
    bool is_known = false, answer = false;  // most tiles have the ranges of their neighbour
    const auto is_masked = [&](int64_t tile) {
      for (int64_t i = 0; i < ranges_.count; ++i) {
        if (const Range& range = ranges_[i]; range.source == Source::survey) {
          const int64_t row = range.matrices[block.item] * blocks_ + block.top / launch_.task.rows;
          const Interval found = range.table[row * range.tiles + min(tile, range.tiles - 1)];
          is_known &= memcmp(&found, &ranges[i], sizeof found) == 0;
          ranges[i] = found;
        }
        if (ranges[i].has_nan && ranges_[i].source != Source::unknown) return false;
      }
      if (!is_known) answer = proof_(ranges);
      is_known = true;
      return answer;
    };
    int64_t first = 0, end = ceil_div(columns_, kTileColumns);
    while (end > 1 && is_masked(end - 1)) --end;
    while (first < end - 1 && is_masked(first)) ++first;
    return {first * kTileColumns, min(end * kTileColumns, columns_)};
  }

  View local(const Block& block, int64_t index) const {
    const Local& x = locals_[index];
    return {reinterpret_cast<char*>(block.space + x.in_block), x.format, x.row_stride, 1};
  }

  static constexpr int64_t kMaxDownRows = 192;  // _TALLEST_BLOCK in amp/passes/chains.py

  const Launch launch_;
  const int64_t height_, columns_, blocks_;
  List<Local, kMaxParts + kMaxRanges> locals_;
  List<Product, kMaxParts> products_;
  List<Draw, kMaxParts> draws_;
  Proof proof_;
  List<Range, kMaxRanges> ranges_;
  bool sums_down_ = false;
  Budget item_, block_;
  int64_t carried_, strip_;  // in a block's workspace: the kernel's scratch, and a left operand
};

inline Chain::Chain(Words& words)
    : launch_(words),
      height_(words.number()),
      columns_(launch_.matrix.columns),
      blocks_(ceil_div(height_, launch_.task.rows)) {
  const int64_t rows = launch_.task.rows, padded_columns = round_up(columns_, kColumns);
  int64_t longest_strip = kSlab;
  locals_.read(words, [&] {
    Local x = {words.number(), Format(words.number()), words.number(), 0};
    x.in_block = block_.take(ceil_div(rows * x.row_stride * size_of(x.format), 4));
    return x;
  });
  products_.read(words, [&] {
    Product p = {Role(words.number()), words.number(), words.number(), Stack::read(words),
                 Stack::read(words)};
    const Format local = locals_[p.local].format;
    p.is_paired = (p.role == Role::across ? local : p.by_row.base.format) == Format::bfloat16 &&
                  (p.role == Role::down ? local : p.by_column.base.format) == Format::bfloat16;
    p.with([&](auto products) {
      if (p.role == Role::fill) {
        p.in_item = item_.take(padded_columns * products.words_in(p.depth));
        p.norms_in_item = item_.take(ceil_div(columns_, kSlab));
        longest_strip = max(longest_strip, p.depth);
      } else if (p.role == Role::across) {
        p.in_item = item_.take(products.words_in(columns_) * round_up(p.depth, kColumns));
        p.in_block = block_.take(rows * round_up(p.depth, kColumns));
      } else {
        p.in_item = item_.take(padded_columns * p.depth);
        p.in_block = block_.take(round_up(rows, kLanes) * round_up(p.depth, gemm::kLeftPanel));
        sums_down_ = true;
      }
    });
    return p;
  });
  draws_.read(words, [&] {
    return Draw{words.number(), simd::read<uint64_t>(words.address()), uint64_t(words.number())};
  });
  proof_ = reinterpret_cast<Proof>(words.number());
  ranges_.read(words, [&] {
    Range range = {Source(words.number())};
    if (range.source == Source::product || range.source == Source::fold) range.index = words.number();
    if (range.source == Source::survey) {
      range.table = reinterpret_cast<const Interval*>(words.address());
      range.tiles = words.number();
      range.matrices = words.numbers(launch_.matrix.rows / height_);
    }
    return range;
  });
  carried_ = block_.take(launch_.scratch);
  strip_ = block_.take(round_up(rows, gemm::kLeftPanel) * longest_strip);
}

}  // namespace amp::chain
