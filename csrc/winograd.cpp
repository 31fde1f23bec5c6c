// The transforms of Winograd's F(2x2, 3x3) (Lavin and Gray, 2016), which needs 16 products where a direct sum has 36.
// Its constants are 1 and 1/2, so it rounds about as a direct sum does. Larger tiles would not.
//
// Images are [batch, channels, height, width]. A *band* is one row of tiles, and bands are numbered through the batch.
// Transformed tiles are [16, tiles, channels], for the bands from `first` on.
#include "gemm.h"
#include "parallel.h"

namespace luciola {
namespace {

constexpr int64_t kChannels = 16;  // a cache line
using Line = VectorOf<float, kChannels>::type;

// A run of bands over a batch of images.
struct Tiling {
  int64_t batch, channels, height, width;
  int64_t bands_per_image, across, first = 0, bands = 0;
  int64_t plane = 0;  // from one of the 16 matrices of tiles to the next
  bool is_serial = false;

  template <bool Writable> Tiling(const Argument<Writable>& images, int64_t down, int64_t across)
      : batch(images.size(0)), channels(images.size(1)), height(images.size(2)), width(images.size(3)),
        bands_per_image(down), across(across) {
    require(images.numel == batch * channels * height * width && channels % kChannels == 0, "the images do not fit");
    require(images.numel > 0 && down > 0 && across > 0, "there are no tiles");
  }

  // Makes this the run from `start` on that `tiles` holds, and returns their memory.
  template <bool Writable> auto* cover(const Argument<Writable>& tiles, int64_t start) {
    first = start, bands = tiles.size(1) / across;
    require(bands > 0 && first >= 0 && first + bands <= batch * bands_per_image, "the bands do not fit");
    const auto view = tiles.template rows<float>({16, bands * across, channels});
    require(view.strides[1] == channels, "the tiles have gaps");
    plane = view.strides[0];
    return view.data;
  }

  // The odd cache line keeps the 16 matrices from falling into the same sets.
  int64_t plane_for(int64_t count) const { return count * across * channels + kChannels; }

  // A run for the calling thread alone.
  Tiling part(int64_t start, int64_t count) const {
    Tiling run = *this;
    run.first = start, run.bands = count, run.plane = plane_for(count), run.is_serial = true;
    return run;
  }

  // Runs body(image, channel, first band in it, count, offset of the first tile, scratch) for pieces that stay in cache.
  template <class Body> void for_each_piece(Body body) const {
    const int64_t pitch = 2 * across + 2, most = std::clamp<int64_t>(512 / pitch, 1, bands), items = channels / kChannels * bands;
    auto run = [&](int64_t begin, int64_t end) {
      Scratch<Line> scratch((2 * most + 2) * pitch);
      for (int64_t item = begin, count; item < end; item += count) {
        const int64_t band = item % bands, channel = item / bands * kChannels, own = (first + band) % bands_per_image;
        count = std::min({most, end - item, bands - band, bands_per_image - own});
        body((first + band) / bands_per_image, channel, own, count, band * across * channels + channel, scratch.get());
      }
    };
    if (is_serial) run(0, items);
    else parallel_for(items, ceil_div(kGrain / 64, across), run);
  }
};

// Moves `count` pixels of 16 planes into lines, or back.
template <bool ToLines, class F> LUCIOLA_INLINE void move_row(F* planes, int64_t plane, Line* lines, int64_t count) {
  constexpr int n = kLanes<float>;
  for (int64_t x = 0; x < count; x += n)
    for (int64_t c = 0; c < kChannels; c += n) {
      const int64_t start = std::max<int64_t>(0, std::min(x, count - n)), left = count - start;  // the last square overlaps
      float* const pixels = reinterpret_cast<float*>(lines + start) + c;
      Vec<float> square[n];
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i)
        square[i] = ToLines ? load(planes + (c + i) * plane + start, left) : i < left ? load(pixels + i * kChannels) : Vec<float>{};
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < n; ++i)
        if constexpr (!ToLines) store(planes + (c + i) * plane + start, square[i], left);
        else if (i < left) store(pixels + i * kChannels, square[i]);
    }
}

// Windows of 4x4 that overlap, for what is convolved; or of 2x2, for the gradient that a filter's is summed against.
template <int Side> void spread(const Tiling& t, const float* images, float* tiles, int64_t padding) {
  const int64_t pitch = 2 * t.across + 2, plane = t.plane, used = std::min(t.width, pitch - padding);
  t.for_each_piece([&](int64_t image, int64_t channel, int64_t band, int64_t count, int64_t offset, Line* lines) {
    for (int64_t row = 0; row < 2 * count + Side - 2; ++row) {
      const int64_t y = 2 * band + row - padding;
      if (y < 0 || y >= t.height) std::memset(lines + row * pitch, 0, pitch * sizeof(Line));
      else move_row<true>(images + ((image * t.channels + channel) * t.height + y) * t.width, t.height * t.width, lines + row * pitch + padding, used);
    }
    auto along = [](const auto* in, int64_t stride, Vec<float>* out, int step) {
      const Vec<float> a = in[0], b = in[stride];
      if constexpr (Side == 2) out[0] = a, out[step] = a + b, out[2 * step] = a - b, out[3 * step] = -b;
      else out[0] = a - in[2 * stride], out[step] = b + in[2 * stride], out[2 * step] = in[2 * stride] - b, out[3 * step] = b - in[3 * stride];
    };
    constexpr int parts = kChannels / kLanes<float>;
    for (int64_t down = 0; down < count; ++down)
      for (int64_t x = 0; x < t.across; ++x, offset += t.channels) {
        Vec<float> half[parts][16];
        const Vec<float>* window = reinterpret_cast<const Vec<float>*>(lines + 2 * (down * pitch + x));
#pragma GCC unroll 16
        for (int i = 0; i < parts * Side; ++i) along(window + i, pitch * parts, half[i % parts] + i / parts, 4);
#pragma GCC unroll 4
        for (int row = 0; row < 4; ++row) {
          Vec<float> whole[4 * parts];
#pragma GCC unroll 4
          for (int part = 0; part < parts; ++part) along(half[part] + 4 * row, 1, whole + part, parts);
#pragma GCC unroll 16
          for (int i = 0; i < 4 * parts; ++i) store(tiles + (4 * row + i / parts) * plane + offset + i % parts * kLanes<float>, whole[i]);
        }
      }
  });
}

// From the 16 products to each tile's 2x2 results.
void gather(const Tiling& t, const float* products, float* results) {
  const int64_t pitch = 2 * t.across + 2, plane = t.plane;
  t.for_each_piece([&](int64_t image, int64_t channel, int64_t band, int64_t count, int64_t offset, Line* lines) {
    for (int64_t down = 0; down < count; ++down)
      for (int64_t x = 0; x < t.across; ++x, offset += t.channels)
        for (int64_t c = 0; c < kChannels; c += kLanes<float>) {
          Vec<float> half[2][4];
#pragma GCC unroll 4
          for (int i = 0; i < 4; ++i) {
            const float* column = products + i * plane + offset + c;
            const Vec<float> second = load(column + 4 * plane), third = load(column + 8 * plane);
            half[0][i] = load(column) + (second + third), half[1][i] = (second - third) - load(column + 12 * plane);
          }
#pragma GCC unroll 2
          for (int row = 0; row < 2; ++row) {
            float* pixels = reinterpret_cast<float*>(lines + (2 * down + row) * pitch + 2 * x) + c;
            store(pixels, half[row][0] + (half[row][1] + half[row][2]));
            store(pixels + kChannels, (half[row][1] - half[row][2]) - half[row][3]);
          }
        }
    for (int64_t row = 0, y = 2 * band; row < 2 * count && y < t.height; ++row, ++y)
      move_row<false>(results + ((image * t.channels + channel) * t.height + y) * t.width, t.height * t.width, lines + row * pitch, t.width);
  });
}

Tiling covering(const Output& images) { return {images, ceil_div(images.size(2), 2), ceil_div(images.size(3), 2)}; }

void winograd_spread(const Input& images, const Output& tiles, int64_t side, int64_t padding, int64_t down, int64_t across, int64_t first) {
  require((side == 2 || side == 4) && padding >= 0 && padding <= side - 2, "the window does not fit");
  Tiling t(images, down, across);
  float* const room = t.cover(tiles, first);
  (side == 2 ? spread<2> : spread<4>)(t, images.contiguous<float>(images.numel), room, padding);
}

void winograd_gather(const Input& tiles, const Output& images, int64_t first) {
  Tiling t = covering(images);
  const float* const products = t.cover(tiles, first);
  gather(t, products, images.contiguous<float>(images.numel));
}

// With few channels the transforms are half the work, and each thread keeps its own tiles in its own cache. A sample's
// groups come as images of their own. Runs body(thread, group, run of `a`, its tiles, run of `b`, its tiles) over all.
template <class Body> void for_each_cached_run(const Tiling& a, const Tiling& b, int64_t groups, int threads, Body body) {
  constexpr int64_t kCachedFloats = 96 << 10;
  require(a.batch == b.batch && groups > 0 && a.batch % groups == 0 && threads > 0, "the groups do not fit");
  const int64_t total = a.batch * a.bands_per_image, samples = a.batch / groups;
  const int64_t adjacent = groups == 1 ? total : a.bands_per_image;
  const int64_t most = std::max<int64_t>(2, kCachedFloats / (16 * a.across * (a.channels + b.channels)));
  parallel_parts(threads, [&](int thread) {
    Scratch<float> a_tiles(16 * a.plane_for(most)), b_tiles(16 * b.plane_for(most));
    // Group by group, so that a filter stays in cache.
    for (int64_t item = total * thread / threads, end = total * (thread + 1) / threads, count; item < end; item += count) {
      const int64_t group = item / a.bands_per_image / samples, sample = item / a.bands_per_image % samples;
      const int64_t first = (sample * groups + group) * a.bands_per_image + item % a.bands_per_image;
      const int64_t left = std::min(end - item, adjacent - item % adjacent);
      count = ceil_div(left, ceil_div(left, most));
      body(thread, group, a.part(first, count), a_tiles.get(), b.part(first, count), b_tiles.get());
    }
  });
}

// `factors` is the transformed filter, [16, groups, outputs, inputs].
void narrow_input_gradient(const Input& grad, const Input& factors, const Output& grad_input, int64_t padding) {
  require(padding >= 0 && padding <= 2, "the window does not fit");
  const Tiling inputs = covering(grad_input), outputs(grad, inputs.bands_per_image, inputs.across);
  const int64_t size = outputs.channels * inputs.channels, groups = factors.size(1);
  const float *g = grad.contiguous<float>(grad.numel), *w = factors.contiguous<float>(16 * groups * size);
  float* const dx = grad_input.contiguous<float>(grad_input.numel);
  auto run = [&](int, int64_t group, const Tiling& from, float* slopes, const Tiling& to, float* products) {
    spread<4>(from, g, slopes, 2 - padding);
    for (int i = 0; i < 16; ++i)
      multiply<float>(to.bands * to.across, to.channels, from.channels, {slopes + i * from.plane, from.channels, 1},
                      w + (i * groups + group) * size, to.channels, products + i * to.plane, to.channels, false);
    gather(to, products, dx);
  };
  for_each_cached_run(outputs, inputs, groups, threads_for(inputs.batch * inputs.bands_per_image, 2), run);
}

// Adds to `sums`, which is [threads, 16, groups, outputs, inputs].
void narrow_filter_gradient(const Input& grad, const Input& input, const Output& sums, int64_t padding) {
  require(padding >= 0 && padding <= 2, "the window does not fit");
  const Tiling outputs(grad, ceil_div(grad.size(2), 2), ceil_div(grad.size(3), 2)), inputs(input, outputs.bands_per_image, outputs.across);
  const int64_t size = outputs.channels * inputs.channels, threads = sums.size(0), groups = sums.size(2);
  const float *g = grad.contiguous<float>(grad.numel), *x = input.contiguous<float>(input.numel);
  float* const totals = sums.contiguous<float>(threads * 16 * groups * size);
  auto run = [&](int thread, int64_t group, const Tiling& from, float* slopes, const Tiling& to, float* windows) {
    spread<2>(from, g, slopes, 0);
    spread<4>(to, x, windows, padding);
    for (int i = 0; i < 16; ++i)
      multiply<float>(from.channels, to.channels, to.bands * to.across, {slopes + i * from.plane, 1, from.channels},
                      windows + i * to.plane, to.channels, totals + ((16 * thread + i) * groups + group) * size, to.channels, true);
  };
  for_each_cached_run(outputs, inputs, groups, threads, run);
}

const Bindings bindings([](nb::module_& module) {
  module.def("winograd_spread", winograd_spread);
  module.def("winograd_gather", winograd_gather);
  module.def("narrow_input_gradient", narrow_input_gradient);
  module.def("narrow_filter_gradient", narrow_filter_gradient);
});

}  // namespace
}  // namespace luciola
