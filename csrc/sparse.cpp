// SpMM and SDDMM on the layout that kernels/sparse.py describes.
// Each row is summed by one thread in the layout's order, so results do not depend on who took which panel.
#include "sparse.h"

#include <algorithm>

namespace luciola {
namespace {

// Vectors of a row that are summed at once. With AVX2 this is half of the registers.
constexpr int kSlab = 8;
// Multiply-adds below which a second thread costs more than it saves.
constexpr int64_t kLeastWork = 1 << 18;
// A dense operand larger than this is unlikely to stay in cache, and its rows are asked for some entries ahead.
constexpr int64_t kCachedBytes = 8 << 20, kAhead = 12;

class Pattern {
 public:
  Pattern(const Input& entry_columns, const Input& segment_starts, const Input& panel_tiles, const Input& row_chunks, int64_t width)
      : entries(entry_columns.numel), rows(row_chunks.numel - 1), panels(ceil_div(rows, kPanel)), width_(width) {
    columns = entry_columns.contiguous<int32_t>(entries);
    tiles = panel_tiles.contiguous<int32_t>(panels + 1);
    chunks = row_chunks.contiguous<int32_t>(rows + 1);
    require(rows >= 0 && !tiles[0] && !chunks[0] && std::is_sorted(tiles, tiles + panels + 1), "a plan is damaged");
    require(chunks[rows] >= 0 && (!chunks[rows] || std::is_sorted(chunks, chunks + rows + 1)), "a plan is damaged");
    chunk_count = chunks[rows];
    starts = segment_starts.contiguous<int32_t>(tiles[panels] * kPanel + chunk_count + 1);
  }

  // The starts of `count` segments from `first` on, once it is certain that they and their columns are in range.
  const int32_t* segments(int64_t first, int64_t count) const {
    const int32_t* own = starts + first;
    require(own[0] >= 0 && own[count] <= entries && std::is_sorted(own, own + count + 1), "a plan is damaged");
    require(all_below(columns + own[0], own[count] - own[0], width_), "a column index is out of range");
    return own;
  }

  const int32_t* chunk(int64_t index) const { return segments(tiles[panels] * kPanel + index, 1); }

  int64_t entries, rows, panels, chunk_count;
  const int32_t *columns, *tiles, *chunks, *starts;

 private:
  int64_t width_;
};

// Threads take tasks as they become free. No task is longer than a panel of rows that are not long.
template <class Body> void for_each_task(int64_t tasks, int64_t work, Body body) {
  if (!tasks) return;
  std::atomic<int64_t> next = 0;
  const int threads = std::min<int64_t>(tasks, threads_for(work, kLeastWork));
  const int64_t batch = std::clamp<int64_t>(tasks / (16 * threads), 1, 64);
  parallel_parts(threads, [&](int) {
    for (int64_t first; (first = next.fetch_add(batch, std::memory_order_relaxed)) < tasks;)
      for (int64_t task = first; task < std::min(tasks, first + batch); ++task) body(task);
  });
}

template <class T> struct Dense {
  const T* data;
  int64_t width;
  const int32_t* columns;
  int64_t prefetch_below;  // entries from here on have none that far ahead

  Dense(const Input& matrix, const Pattern& pattern) : data(matrix.contiguous<T>(matrix.numel)), width(matrix.size(1)) {
    columns = pattern.columns;
    prefetch_below = matrix.numel * int64_t(sizeof(T)) > kCachedBytes ? pattern.entries - kAhead : 0;
  }

  LUCIOLA_INLINE const T* row(int64_t entry) const { return data + columns[entry] * width; }

  LUCIOLA_INLINE void prefetch(int64_t entry, int64_t offset, int64_t count) const {
    if (entry >= prefetch_below) return;
    const uintptr_t first = uintptr_t(data) + (columns[entry + kAhead] * width + offset) * sizeof(T);
#pragma GCC unroll 8
    for (uintptr_t byte = 0; byte < count * sizeof(T); byte += 64) __builtin_prefetch((const void*)(first + byte));
  }
};

// Each of `count` rows of `out`, from column `offset` for `left` columns, becomes or gains its segment's sum.
template <class T, int Vectors, bool IsWhole>
void sum_slab(const Dense<T> dense, const Real<T>* values, const int32_t* starts, int64_t count, int64_t offset, Real<T>* out,
              bool adds) {
  constexpr int lanes = kLanes<T>, ways = Vectors <= 2 ? 2 : 1;  // independent sums, to hide an addition's latency
  const int64_t last = IsWhole ? lanes : dense.width - offset - (Vectors - 1) * lanes;
  auto left = [&](int vector) { return vector + 1 < Vectors ? lanes : last; };
  for (int64_t row = 0; row < count; ++row) {
    int64_t entry = starts[row];
    const int64_t end = starts[row + 1];
    if (adds && entry == end) continue;
    Real<T>* target = out + row * dense.width + offset;
    Vec<T> sums[ways][Vectors];
    auto take = [&](Vec<T>* own, int64_t which) __attribute__((always_inline)) {
      dense.prefetch(which, offset, Vectors * lanes);
      const T* source = dense.row(which) + offset;
      const Vec<T> value = splat<T>(values ? values[which] : 1);
#pragma GCC unroll 8
      for (int i = 0; i < Vectors; ++i) own[i] = multiply_add(value, load(source + i * lanes, left(i)), own[i]);
    };
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) sums[ways - 1][i] = Vec<T>{}, sums[0][i] = adds ? load(target + i * lanes, left(i)) : Vec<T>{};
    for (; entry + ways <= end; entry += ways) {
      take(sums[0], entry);
      if constexpr (ways == 2) take(sums[1], entry + 1);
    }
    if (ways == 2 && entry < end) take(sums[0], entry);
#pragma GCC unroll 8
    for (int i = 0; i < Vectors; ++i) store(target + i * lanes, ways == 2 ? sums[0][i] + sums[ways - 1][i] : sums[0][i], left(i));
  }
}

template <class T, int Vectors = kSlab>
void sum_segments(const Dense<T>& dense, const Real<T>* values, const int32_t* starts, int64_t count, Real<T>* out, bool adds,
                  int64_t offset = 0) {
  constexpr int64_t columns = Vectors * kLanes<T>;
  for (; offset + columns <= dense.width; offset += columns) sum_slab<T, Vectors, true>(dense, values, starts, count, offset, out, adds);
  if (dense.width - offset > columns - kLanes<T>) sum_slab<T, Vectors, false>(dense, values, starts, count, offset, out, adds);
  else if constexpr (Vectors > 1) sum_segments<T, Vectors / 2>(dense, values, starts, count, out, adds, offset);
}

void spmm(const Input& columns, const Input& starts, const Input& tiles, const Input& chunks, const Input& entry_values,
          const Input& matrix, const Output& result) {
  const Pattern pattern(columns, starts, tiles, chunks, matrix.size(0));
  for_dtype(matrix.dtype, [&](auto type) {
    using T = decltype(type);
    using R = Real<T>;
    const Dense<T> dense(matrix, pattern);
    const int64_t width = dense.width, work = (pattern.entries + pattern.rows) * width;
    const R* values = entry_values.optional_contiguous<R>(pattern.entries);
    R* out = result.contiguous<R>(pattern.rows * width);
    const Scratch<R> partial(pattern.chunk_count * width);
    for_each_task(pattern.chunk_count, work, [&](int64_t chunk) {
      sum_segments(dense, values, pattern.chunk(chunk), 1, partial + chunk * width, false);
    });
    for_each_task(pattern.panels, work, [&](int64_t panel) {
      const int64_t first_row = panel * kPanel, count = std::min(kPanel, pattern.rows - first_row);
      for (int64_t tile = pattern.tiles[panel]; tile < pattern.tiles[panel + 1]; ++tile)
        sum_segments(dense, values, pattern.segments(tile * kPanel, count), count, out + first_row * width, tile > pattern.tiles[panel]);
      for (int64_t row = first_row; pattern.chunk_count && row < first_row + count; ++row)
        for (int64_t chunk = pattern.chunks[row]; chunk < pattern.chunks[row + 1]; ++chunk)
          for (int64_t i = 0; i < width; i += kLanes<R>) {
            R* target = out + row * width + i;
            store(target, load(target, width - i) + load(partial + chunk * width + i, width - i), width - i);
          }
    });
  });
}

// Adds the lanes that lie `Apart`: those of `a` where that bit of the lane's number is clear, and of `b` where it is set.
template <int Apart, class V> LUCIOLA_INLINE V add_pairs(V a, V b) {
  const auto takes_b = (lane_numbers<Lane<V>>() & Apart) != 0;
  return (takes_b ? b : a) + swap_lanes(takes_b ? a : b, Apart);
}

// Lane j gets the sum of vector j, for a third of the work of summing each on its own.
template <int Count, class V> LUCIOLA_INLINE V sums_of(const V (&vectors)[Count]) {
  V total = add_pairs<1>(vectors[0], vectors[1]);
  if constexpr (Count == 4) total = add_pairs<2>(total, add_pairs<1>(vectors[2], vectors[3]));
  if constexpr (kLanes<Lane<V>> > 4) total = add_pairs<4>(total, total);
  if constexpr (kLanes<Lane<V>> > 8) total = add_pairs<8>(total, total);
  return total;
}

template <class T> constexpr int kGroup = std::min(4, kLanes<T>);

// The products of one row with the rows that a group of entries names. A group that would pass `last` repeats that entry.
template <class T, bool IsWhole>
LUCIOLA_INLINE void multiply_rows(const T* own, const Dense<T>& dense, int64_t entry, int64_t last, const int32_t* order, Real<T>* out) {
  constexpr int count = kGroup<T>;
  auto nth = [&](int j) { return IsWhole ? entry + j : std::min(entry + j, last); };
  const T* others[count];
  Vec<T> sums[count];
#pragma GCC unroll 4
  for (int j = 0; j < count; ++j) others[j] = dense.row(nth(j)), sums[j] = Vec<T>{};
  if (entry < dense.prefetch_below) {
#pragma GCC unroll 4
    for (int j = 0; j < count; ++j) dense.prefetch(nth(j), 0, std::min<int64_t>(dense.width, 128));
  }
  auto step = [&](int64_t i, int64_t left) __attribute__((always_inline)) {
    const Vec<T> value = load(own + i, left);
#pragma GCC unroll 4
    for (int j = 0; j < count; ++j) sums[j] = multiply_add(value, load(others[j] + i, left), sums[j]);
  };
  int64_t i = 0;
  for (; i + 2 * kLanes<T> <= dense.width; i += 2 * kLanes<T>) step(i, kLanes<T>), step(i + kLanes<T>, kLanes<T>);
  for (; i < dense.width; i += kLanes<T>) step(i, dense.width - i);
  const Vec<T> products = sums_of(sums);
  if (IsWhole && !order) {
    std::memcpy(out + entry, &products, count * sizeof *out);
    return;
  }
#pragma GCC unroll 4
  for (int j = 0; j < count; ++j) out[order ? order[nth(j)] : nth(j)] = products[j];
}

void sddmm(const Input& columns, const Input& starts, const Input& tiles, const Input& chunks, const Input& entry_order,
           const Input& left, const Input& right, const Output& result) {
  const Pattern pattern(columns, starts, tiles, chunks, right.size(0));
  for_dtype(right.dtype, [&](auto type) {
    using T = decltype(type);
    const Dense<T> shared(right, pattern);
    const T* rows = left.contiguous<T>(pattern.rows * shared.width);
    const int32_t* order = entry_order.optional_contiguous<int32_t>(pattern.entries);
    Real<T>* out = result.contiguous<Real<T>>(pattern.entries);
    auto multiply = [&](int64_t first_row, const int32_t* own, int64_t count) {
      require(!order || all_below(order + own[0], own[count] - own[0], pattern.entries), "a plan is damaged");
      const Dense<T> dense = shared;  // a copy on the stack cannot alias the result
      for (int64_t row = 0; row < count; ++row) {
        const T* mine = rows + (first_row + row) * dense.width;
        const int64_t end = own[row + 1];
        int64_t entry = own[row];
        for (; entry + kGroup<T> <= end; entry += kGroup<T>) multiply_rows<T, true>(mine, dense, entry, end - 1, order, out);
        if (entry < end) multiply_rows<T, false>(mine, dense, entry, end - 1, order, out);
      }
    };
    const int64_t work = pattern.entries * shared.width;
    for_each_task(pattern.chunk_count, work, [&](int64_t chunk) {
      multiply(std::upper_bound(pattern.chunks, pattern.chunks + pattern.rows, chunk) - pattern.chunks - 1, pattern.chunk(chunk), 1);
    });
    for_each_task(pattern.panels, work, [&](int64_t panel) {
      const int64_t count = std::min(kPanel, pattern.rows - panel * kPanel);
      for (int64_t tile = pattern.tiles[panel]; tile < pattern.tiles[panel + 1]; ++tile)
        multiply(panel * kPanel, pattern.segments(tile * kPanel, count), count);
    });
  });
}

const Bindings bindings([](nb::module_& module) {
  const auto given = nb::arg();
  const auto optional = nb::arg().none();
  module.def("spmm", spmm, given, given, given, given, optional, given, given);
  module.def("sddmm", sddmm, given, given, given, given, optional, given, given, given);
});

}  // namespace
}  // namespace luciola
