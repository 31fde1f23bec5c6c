// Groups of 128 elements as codes of 8, 4 or 2 bits. kernels/quantize.py gives the format.
#include <cmath>

#include "parallel.h"

namespace luciola {
namespace {

constexpr int kGroup = 128;

template <class Body> void for_bits(int bits, Body body) {
  require(bits == 8 || bits == 4 || bits == 2, "codes have 8, 4 or 2 bits");
  if (bits == 8) body(std::integral_constant<int, 8>{});
  else if (bits == 4) body(std::integral_constant<int, 4>{});
  else body(std::integral_constant<int, 2>{});
}

// Uniform in (0, 1). Rounding needs only weakly independent noise, so an integer hash serves at a tenth of Philox's cost.
template <class T> LUCIOLA_INLINE Vec<T> rounding_noise(uint32_t seed, int64_t first) {
  using Hash = typename VectorOf<uint32_t, kLanes<T>>::type;
  Hash hash = __builtin_convertvector(lane_numbers<T>(), Hash) + uint32_t(first);
  hash = (hash * 0x9E3779B1) ^ seed;
  hash = (hash ^ hash >> 16) * 0x85EBCA6B;
  hash = (hash ^ hash >> 13) * 0xC2B2AE35;
  using Signed = typename VectorOf<int32_t, kLanes<T>>::type;
  return (__builtin_convertvector((Signed)(hash >> 17), Vec<T>) + Real<T>(0.5)) * Real<T>(0x1p-15);
}

// The shift and scale of each element.
template <class R> class Frame {
 public:
  struct Group {
    R shift[kGroup + kLanes<R>], scale[kGroup + kLanes<R>];
  };

  Frame(const Input& rows, int64_t inner) : inner_(inner) {
    if (!rows.given) return;
    columns_ = rows.size(1);
    require(columns_ > 0 && inner > 0, "a frame is empty");
    shifts_ = rows.contiguous<R>(2 * columns_);
  }

  explicit operator bool() const { return shifts_; }

  void spread(int64_t first, Group& group) const {
    const R* scales = shifts_ + columns_;
    int64_t column = first / inner_ % columns_, left = inner_ - first % inner_;
    for (int64_t i = 0, run; i < kGroup; i += run) {
      run = std::min(kGroup - i, inner_ == 1 ? columns_ - column : left);
      for (int64_t j = 0; j < run; j += kLanes<R>) {
        store(group.shift + i + j, inner_ == 1 ? load(shifts_ + column + j, run - j) : splat<R>(shifts_[column]));
        store(group.scale + i + j, inner_ == 1 ? load(scales + column + j, run - j) : splat<R>(scales[column]));
      }
      column = inner_ == 1 || column + 1 == columns_ ? 0 : column + 1;
      left = inner_;
    }
  }

 private:
  const R* shifts_ = nullptr;
  int64_t columns_ = 0, inner_;
};

// Turns a group's halved values into their levels, and writes its lowest value and step.
template <class T, int Top, bool Special> LUCIOLA_INLINE void find_levels(Vec<T>* values, Real<T>* range, uint32_t seed, int64_t first) {
  using R = Real<T>;
  using V = Vec<T>;
  constexpr int count = kGroup / kLanes<T>, levels = Special ? Top - 3 : Top;
  const V infinity = splat<T>(std::numeric_limits<R>::infinity());
  V low = infinity, high = -infinity;
#pragma GCC unroll 16
  for (int i = 0; i < count; ++i) {
    const V value = Special ? values[i] + values[i] * R(0) : values[i];  // the comparisons skip a NaN
    low = at_most(low, value), high = at_least(high, value);
  }
  R lowest = smallest(low), highest = largest(high);
  if (lowest > highest) lowest = highest = 0;
  const R step = levels ? std::abs(highest - lowest) / std::max(levels, 1) : 0;
  const R inverse = step >= std::numeric_limits<R>::min() ? 1 / step : 0;
  range[0] = levels ? lowest : lowest * R(0.5) + highest * R(0.5);
  range[1] = Special ? -step : step;
#pragma GCC unroll 16
  for (int i = 0; i < count; ++i) {
    const V value = values[i], noise = rounding_noise<T>(seed, first + i * kLanes<T>);
    values[i] = at_most((value - lowest) * inverse + noise, splat<T>(levels));
    if constexpr (Special) {
      const V code = value != value ? splat<T>(Top) : value > 0 ? splat<T>(Top - 1) : splat<T>(Top - 2);
      values[i] = magnitude(value) < infinity ? values[i] : code;
    }
  }
}

void quantize(const Input& input, const Output& codes, const Output& ranges, int bits, uint32_t seed, const Input& rows,
              int64_t inner) {
  for_dtype(input.dtype, [&](auto type) {
    for_bits(bits, [&](auto width) {
      using T = decltype(type);
      using R = Real<T>;
      using V = Vec<T>;
      constexpr int lanes = kLanes<T>, bytes = kGroup * width / 8, top = (1 << width) - 1;
      const int64_t total = input.numel, groups = ceil_div(total, kGroup);
      const T* inputs = input.contiguous<T>(total);
      uint8_t* packed = codes.contiguous<uint8_t>(groups * bytes);
      R* bounds = ranges.contiguous<R>(2 * groups);
      const Frame<R> frame(rows, inner);
      parallel_for(groups, kGrain / kGroup, [=](int64_t begin, int64_t end) {
        typename Frame<R>::Group local;
        for (int64_t group = begin; group < end; ++group) {
          const int64_t first = group * kGroup, count = total - first;
          if (frame) frame.spread(first, local);
          V values[kGroup / lanes], poison{};
#pragma GCC unroll 16
          for (int i = 0; i < kGroup; i += lanes) {
            V value = i < count ? load(inputs + first + i, count - i) : V{};
            if (frame) value = (value - load(local.shift + i)) * load(local.scale + i);
            values[i / lanes] = value * R(0.5), poison += value * R(0);
          }
          for (int64_t i = count; i < kGroup; ++i) values[i / lanes][i % lanes] = values[0][0];
          if (to_bits(poison != poison)) find_levels<T, top, true>(values, bounds + 2 * group, seed, first);
          else find_levels<T, top, false>(values, bounds + 2 * group, seed, first);
          using Signed = typename VectorOf<int32_t, lanes>::type;
#pragma GCC unroll 8
          for (int j = 0; j < bytes; j += lanes) {
            Signed merged{};
            constexpr int slots = 8 / width;
#pragma GCC unroll 4
            for (int slot = 0; slot < slots; ++slot)
              merged |= __builtin_convertvector(values[(slot * bytes + j) / lanes], Signed) << slot * width;
            using Halves = typename VectorOf<uint16_t, lanes>::type;
            const auto narrow = __builtin_convertvector(__builtin_convertvector(merged, Halves), typename VectorOf<uint8_t, lanes>::type);
            std::memcpy(packed + group * bytes + j, &narrow, lanes);
          }
        }
      });
    });
  });
}

template <class T> LUCIOLA_INLINE auto load_codes(const uint8_t* source) {
  using Signed = typename VectorOf<int32_t, kLanes<T>>::type;
#if defined(__AVX512F__)
  if constexpr (kLanes<T> == 16) return (Signed)_mm512_maskz_cvtepu8_epi32(0xFFFF, _mm_loadu_si128((const __m128i*)source));
#endif
#if defined(__AVX2__)
  if constexpr (kLanes<T> == 8) return (Signed)_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)source));
#endif
  Signed codes;
  for (int lane = 0; lane < kLanes<T>; ++lane) codes[lane] = source[lane];
  return codes;
}

void dequantize(const Input& codes, const Input& ranges, const Output& out, int bits, const Input& rows, int64_t inner) {
  for_dtype(out.dtype, [&](auto type) {
    for_bits(bits, [&](auto width) {
      using T = decltype(type);
      using R = Real<T>;
      using V = Vec<T>;
      using Limits = std::numeric_limits<R>;
      constexpr int bytes = kGroup * width / 8, top = (1 << width) - 1;
      const int64_t total = out.numel, groups = ceil_div(total, kGroup);
      const uint8_t* packed = codes.contiguous<uint8_t>(groups * bytes);
      const R* bounds = ranges.contiguous<R>(2 * groups);
      T* outputs = out.contiguous<T>(total);
      const Frame<R> frame(rows, inner);
      parallel_for(groups, kGrain / kGroup, [=](int64_t begin, int64_t end) {
        typename Frame<R>::Group local;
        for (int64_t group = begin; group < end; ++group) {
          const R lowest = bounds[2 * group], step = std::abs(bounds[2 * group + 1]);
          const bool is_special = std::signbit(bounds[2 * group + 1]);
          const int64_t first = group * kGroup, count = total - first;
          if (frame) frame.spread(first, local);
#pragma GCC unroll 16
          for (int i = 0; i < kGroup; i += kLanes<T>) {
            const V level = __builtin_convertvector(load_codes<T>(packed + group * bytes + i % bytes) >> (i / bytes * width) & top, V);
            V value = at_most((level * step + lowest) * R(2), splat<T>(Limits::max()));
            if (is_special) {
              value = level == R(top - 2) ? splat<T>(-Limits::infinity()) : value;
              value = level == R(top - 1) ? splat<T>(Limits::infinity()) : value;
              value = level == R(top) ? splat<T>(Limits::quiet_NaN()) : value;
            }
            if (frame) value = value / load(local.scale + i) + load(local.shift + i);
            if (i < count) store(outputs + first + i, value, count - i);
          }
        }
      });
    });
  });
}

const Bindings bindings([](nb::module_& module) {
  const auto given = nb::arg();
  const auto optional = nb::arg().none();
  module.def("quantize", quantize, given, given, given, given, given, optional, given);
  module.def("dequantize", dequantize, given, given, given, given, optional, given);
});

}  // namespace
}  // namespace luciola
