// Batches of matrix products, for the gradients of linear layers and convolutions.
#include <array>
#include <numeric>

#include "gemm.h"
#include "rows.h"

namespace luciola {
namespace {

// A block of the result, and the rows of the left factor that go with it, stay in the second-level cache.
constexpr int64_t kBlockRows = 240, kBlockColumns = 256;
constexpr int64_t kPanelColumns = detail::kTileVectors * kLanes<float>, kDepth = detail::kPanelDepth;
constexpr int64_t kTasksPerThread = 4, kStepsPerShare = 8;
constexpr double kWorkPerThread = 1 << 19;  // multiply-adds

// A length cut into nearly equal pieces of whole units.
struct Cut {
  int64_t length, size, count;

  Cut(int64_t length, int64_t most, int64_t unit)
      : length(length), size(round_up(ceil_div(length, ceil_div(length, most)), unit)), count(ceil_div(length, size)) {}

  int64_t start(int64_t piece) const { return piece * size; }
  int64_t extent(int64_t piece) const { return std::min(size, length - piece * size); }
};

struct Factor {
  Strided<const float> view;

  Factor(const Input& tensor, int64_t batch, int64_t rows, int64_t columns) : view(tensor.strided<float>({batch, rows, columns})) {
    if (rows == 1) view.strides[1] = 1;
    if (columns == 1) view.strides[2] = 1;
    require(view.strides[1] == 1 || view.strides[2] == 1, "neither the rows nor the columns of a factor are contiguous");
  }

  Matrix<float> operator[](int64_t index) const { return {view.data + index * view.strides[0], view.strides[1], view.strides[2]}; }
};

// Asks for the blocks that come next a few cache lines at a time, so that memory works while the tiles are multiplied.
// Their rows are too short and too far apart for the processor to see them coming.
class Prefetcher {
 public:
  void add(Matrix<float> block, int64_t rows, int64_t columns) {
    if (block.column_stride != 1) std::swap(rows, columns), std::swap(block.row_stride, block.column_stride);
    const int64_t lines = ceil_div(columns, kLine) + (reinterpret_cast<uintptr_t>(block.data) / sizeof(float) % kLine || block.row_stride % kLine);
    blocks_[count_++] = {block.data, block.row_stride, rows, lines};
    total_ += rows * lines;
  }

  void spread_over(int64_t calls) { per_call_ = ceil_div(total_, calls); }

  void operator()() {
    for (int64_t left = per_call_; left > 0 && current_ < count_;) {
      Block& block = blocks_[current_];
      for (; left > 0 && line_ < block.lines; --left, ++line_) __builtin_prefetch(block.row + line_ * kLine, 0, 2);
      if (line_ < block.lines) break;
      line_ = 0, block.row += block.stride;
      current_ += !--block.rows;
    }
  }

 private:
  static constexpr int64_t kLine = 64 / sizeof(float);
  struct Block {
    const float* row;
    int64_t stride, rows, lines;
  } blocks_[3];
  int64_t count_ = 0, current_ = 0, line_ = 0, total_ = 0, per_call_ = 0;
};

// out[i] = left[i] right[i]; or, if `out` has one matrix, the sum of those. With `adds`, on top of what `out` holds.
void product(const Input& left, const Input& right, const Output& out, bool adds) {
  require(left.numel > 0 && right.numel > 0, "a factor is empty");
  const int64_t batch = left.size(0), results = out.size(0);
  require(results == batch || results == 1, "the result has another batch than the factors");
  const Cut rows(left.size(1), kBlockRows, detail::kTileRows), columns(right.size(2), kBlockColumns, kPanelColumns);
  const Cut depth(left.size(2), kDepth, kLanes<float>);
  const Factor a(left, batch, rows.length, depth.length), b(right, batch, depth.length, columns.length);
  const Strided<float> c = out.rows<float>({results, rows.length, columns.length});

  const double work = double(left.numel) * columns.length;
  const int threads = std::clamp<double>(work / kWorkPerThread, 1, available_threads());
  const int64_t blocks = results * rows.count * columns.count, steps = batch / results * depth.count;
  // Where the blocks are too few to go round, threads take shares of each one's sum, which are then added in order.
  // Long sums are cut finer still, so that a thread that is ahead takes more of them.
  const int64_t even = threads / std::gcd<int64_t>(blocks, threads), enough = ceil_div(kTasksPerThread * threads, blocks * even);
  const int64_t finer = std::clamp<int64_t>(steps / even / kStepsPerShare, 1, enough);
  const int64_t shares = threads > 1 && blocks < kTasksPerThread * threads ? std::min(steps, even * finer) : 1;
  const int64_t pitch = padded_stride<float>(columns.size), room = rows.size * pitch;
  Scratch<float> partial(shares > 1 ? blocks * shares * room : 0);

  auto place = [&](int64_t block) {
    return std::array{block / columns.count / rows.count, block / columns.count % rows.count, block % columns.count};
  };
  auto corner = [&](int64_t block) {
    const auto [result, down, across] = place(block);
    return c.data + result * c.strides[0] + rows.start(down) * c.strides[1] + columns.start(across);
  };
  auto write = [&](int64_t block, const float* sums) {
    const auto [result, down, across] = place(block);
    float* target = corner(block);
    for (int64_t i = 0; i < rows.extent(down); ++i, target += c.strides[1]) {
      write_row(target, columns.extent(across), [&](int64_t j, int64_t remaining) {
        Vec<float> total = load(sums + i * pitch + j);
        for (int64_t share = 1; share < shares; ++share) total += load(sums + share * room + i * pitch + j);
        return adds ? total + load(target + j, remaining) : total;
      });
    }
  };

  // A task is one share of one block's sum, and each of its steps multiplies a slice of either factor.
  struct Slices {
    Matrix<float> left, right;
    int64_t height, deep, width;
  };
  auto first_step = [&](int64_t task, int64_t further = 0) { return steps * (task % shares + further) / shares; };
  auto slices_of = [&](int64_t task, int64_t step) {
    const auto [result, down, across] = place(task / shares);
    const int64_t index = result + step / depth.count, k = depth.start(step % depth.count);
    return Slices{a[index].from(rows.start(down), k), b[index].from(k, columns.start(across)), rows.extent(down),
                  depth.extent(step % depth.count), columns.extent(across)};
  };

  const int64_t tasks = blocks * shares;
  std::atomic<int64_t> next = 0;
  parallel_parts(threads, [&](int) {
    const int64_t left_pitch = padded_stride<float>(depth.size);
    Scratch<float> own(shares > 1 ? 0 : room), left_block(rows.size * left_pitch), panel(depth.size * kPanelColumns);
    for (int64_t task = next++, following = 0; task < tasks; task = following) {
      float* const sums = shares > 1 ? partial + task * room : own.get();
      for (int64_t first = first_step(task), last = first_step(task, 1) - 1, step = first; step <= last; ++step) {
        const Slices now = slices_of(task, step);
        Prefetcher prefetcher;
        if (step == last) following = next++;
        if (step < last || following < tasks) {
          const Slices then = step < last ? slices_of(task, step + 1) : slices_of(following, first_step(following));
          if (then.left.data != now.left.data) prefetcher.add(then.left, then.height, then.deep);
          prefetcher.add(then.right, then.deep, then.width);
        }
        if (step == last && shares == 1) prefetcher.add({corner(task), c.strides[1], 1}, now.height, now.width);
        prefetcher.spread_over(ceil_div(now.height, detail::kTileRows) * ceil_div(now.width, kPanelColumns));

        pack(now.left, now.height, now.deep, left_block.get(), left_pitch);
        for (int64_t j = 0; j < now.width; j += kPanelColumns) {
          const int64_t wide = std::min(kPanelColumns, now.width - j);
          pack(now.right.from(0, j), now.deep, wide, panel.get(), kPanelColumns);
          multiply<float>(now.height, round_up(wide, kLanes<float>), now.deep, {left_block, left_pitch, 1}, panel,
                          kPanelColumns, sums + j, pitch, step > first, prefetcher);
        }
      }
      if (shares == 1) write(task, sums);
    }
  });
  if (shares > 1)
    parallel_for(blocks, 1, [&](int64_t begin, int64_t end) {
      for (int64_t block = begin; block < end; ++block) write(block, partial + block * shares * room);
    });
}

const Bindings bindings([](nb::module_& module) { module.def("product", product); });

}  // namespace
}  // namespace luciola
