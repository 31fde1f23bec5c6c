// A single-threaded matrix product for kernels that work on tiles in cache.
#pragma once

#include "simd.h"

namespace luciola {

// A matrix with any strides, so that a transpose costs nothing.
template <class R> struct Matrix {
  const R* data;
  int64_t row_stride, column_stride;

  Matrix from(int64_t row, int64_t column) const {
    return {data + row * row_stride + column * column_stride, row_stride, column_stride};
  }
};

namespace detail {

// The tile's accumulators, one row of b and one element of a fill the vector registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kVectorBytes == 64 ? 4 : 2;
// A panel of b this deep stays in the first-level cache while the rows of a pass over it.
constexpr int64_t kPanelDepth = kVectorBytes == 64 ? 96 : 256;

struct Nothing {
  void operator()() const {}
};

template <class R> struct Tile {
  Matrix<R> a;
  const R* b;
  R* c;
  int64_t b_stride, c_stride, depth;
  bool accumulate;
};

template <int Rows, int Vectors, class R> void multiply_tile(const Tile<R>& tile, int64_t rows, int64_t vectors) {
  if constexpr (Rows > 1) if (rows < Rows) return multiply_tile<Rows - 1, Vectors>(tile, rows, vectors);
  if constexpr (Vectors > 1) if (vectors < Vectors) return multiply_tile<Rows, Vectors - 1>(tile, rows, vectors);
  Vec<R> sums[Rows][Vectors];
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) sums[i / Vectors][i % Vectors] = Vec<R>{};
  const R *a = tile.a.data, *b = tile.b;
  const int64_t a_row = tile.a.row_stride, a_column = tile.a.column_stride, b_stride = tile.b_stride;
  for (int64_t k = tile.depth; k > 0; --k, a += a_column, b += b_stride) {
    Vec<R> b_row[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) b_row[v] = load(b + v * kLanes<R>);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Vec<R> element = splat<R>(a[i * a_row]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[i][v] = multiply_add(element, b_row[v], sums[i][v]);
    }
  }
  R* const c = tile.c;
  const int64_t c_stride = tile.c_stride;
  const bool accumulate = tile.accumulate;
#pragma GCC unroll 32
  for (int i = 0; i < Rows * Vectors; ++i) {
    R* target = c + i / Vectors * c_stride + i % Vectors * kLanes<R>;
    const Vec<R> product = sums[i / Vectors][i % Vectors];
    store(target, accumulate ? product + load(target) : product);
  }
}

}  // namespace detail

// c[rows, columns] = a[rows, depth] b[depth, columns], added to c if `accumulate`.
// `columns` is a whole number of vectors and `depth` is positive; b and c have contiguous rows.
template <class R, class Hook = detail::Nothing>
void multiply(int64_t rows, int64_t columns, int64_t depth, Matrix<R> a, const R* b, int64_t b_stride, R* c,
              int64_t c_stride, bool accumulate, Hook&& before_tile = {}) {
  using namespace detail;
  const int64_t panel_depth = ceil_div(depth, ceil_div(depth, kPanelDepth));
  for (int64_t j = 0; j < columns; j += kTileVectors * kLanes<R>)
    for (int64_t k = 0; k < depth; k += panel_depth)
      for (int64_t i = 0; i < rows; i += kTileRows) {
        const Tile<R> tile{a.from(i, k), b + k * b_stride + j, c + i * c_stride + j, b_stride, c_stride,
                           std::min(panel_depth, depth - k), accumulate || k > 0};
        before_tile();
        multiply_tile<kTileRows, kTileVectors>(tile, rows - i, (columns - j) / kLanes<R>);
      }
}

// Copies a matrix whose rows or columns are contiguous into rows that zeros pad to whole vectors.
template <class R> void pack(Matrix<R> source, int64_t rows, int64_t columns, R* target, int64_t stride) {
  constexpr int lanes = kLanes<R>;
  if (source.column_stride == 1) {
    for (int64_t i = 0; i < rows; ++i)
      for (int64_t j = 0; j < columns; j += lanes)
        store(target + i * stride + j, load(source.data + i * source.row_stride + j, columns - j));
    return;
  }
  for (int64_t j = 0; j < columns; j += lanes)
    for (int64_t i = 0; i < rows; i += lanes) {
      Vec<R> square[lanes];
#pragma GCC unroll 16
      for (int n = 0; n < lanes; ++n)
        square[n] = j + n < columns ? load(source.data + (j + n) * source.column_stride + i, rows - i) : Vec<R>{};
      transpose(square);
#pragma GCC unroll 16
      for (int n = 0; n < lanes; ++n)
        if (i + n < rows) store(target + (i + n) * stride + j, square[n]);
    }
}

// A row length of whole vectors that is no multiple of 128 bytes, so that a column spreads over all cache sets.
template <class R> constexpr int64_t padded_stride(int64_t columns) {
  constexpr int64_t line = 64 / sizeof(R);
  return (ceil_div(columns, line) | 1) * line;
}

}  // namespace luciola
