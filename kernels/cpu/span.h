// A range of rows or columns, and its division into aligned parts.
#pragma once

#include "cpu/pool.h"

namespace amp {

struct Span {
  int64_t first, end;

  int64_t size() const { return end - first; }
  Span within(Span other) const { return {max(first, other.first), min(end, other.end)}; }
};

// Calls `body` on each part of `span` that lies between two multiples of `step`.
template <class Body>
void for_parts(Span span, int64_t step, const Body& body) {
  for (int64_t first = span.first, end; first < span.end; first = end) {
    end = min(span.end, first - first % step + step);
    body(Span{first, end});
  }
}

}  // namespace amp
