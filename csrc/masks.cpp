// Operators whose backward pass needs one or two bits per element.
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "bits.h"
#include "pointwise.h"

namespace luciola {
namespace {

// `out` may be `input`, or None for the mask alone. Returns whether the input holds a NaN.
bool activate(const Input& input, const Output& out, const Output& mask, std::string_view kind, double a, double b) {
  std::atomic<bool> has_nan = false;
  for_dtype(input.dtype, [&](auto type) {
    using T = decltype(type);
    const T* x = input.dense<T>(input.numel);
    T* y = out.given ? out.like<T>(input) : nullptr;
    uint8_t* bits = mask.contiguous<uint8_t>(mask_bytes(input.numel));
    for_activation<T>(kind, a, b, [&](auto activation) {
      for_each_word(input.numel, [=, &has_nan](int64_t first, auto count) {
        if (activate_word(x, y, bits, first, count, activation)) has_nan.store(true, std::memory_order_relaxed);
      });
    });
  });
  return has_nan;
}

template <class V> struct Comparison {
  V value;
  Flags<Lane<V>> low_bit, high_bit;
};

// abs (which passes its input twice), minimum and maximum. The low bit marks where the left operand, or for abs the
// positive branch, is chosen, and the high bit the other. A tie of operands sets both and a NaN neither.
void compare(const Input& left, const Input& right, const Output& out, const Output& mask, std::string_view kind) {
  for_dtype(left.dtype, [&](auto type) {
    using T = decltype(type);
    using V = Vec<T>;
    using C = Comparison<V>;
    const T *a = left.dense<T>(left.numel), *b = right.like<T>(left);
    T* y = out.like<T>(left);
    const int64_t plane = mask_bytes(left.numel);
    uint8_t* bits = mask.contiguous<uint8_t>(2 * plane);
    auto run = [&](auto rule) {
      for_each_word(left.numel, [=](int64_t first, auto count) {
        uint32_t low = 0, high = 0;
        for_each_vector<T>(count, [&](int offset, int64_t remaining) {
          const C result = rule(load(a + first + offset, remaining), load(b + first + offset, remaining));
          store(y + first + offset, result.value, remaining);
          low |= to_bits(result.low_bit) << offset;
          high |= to_bits(result.high_bit) << offset;
        });
        store_word(bits, first, count, low);
        store_word(bits + plane, first, count, high);
      });
    };
    if (kind == "abs") return run([](V x, V) { return C{magnitude(x), x > V{}, x < V{}}; });
    if (kind == "maximum") return run([](V p, V q) { return C{p != p ? p : at_least(q, p), p >= q, p <= q}; });
    if (kind == "minimum") return run([](V p, V q) { return C{p != p ? p : at_most(q, p), p <= q, p >= q}; });
    require(false, "unknown comparison");
  });
}

void pack(const Input& condition, const Output& mask) {
  const uint8_t* flags = condition.dense<uint8_t>(condition.numel);
  uint8_t* bits = mask.contiguous<uint8_t>(mask_bytes(condition.numel));
  for_each_word(condition.numel, [=](int64_t first, auto count) {
    store_word(bits, first, count, pack_word(flags + first, count));
  });
}

void unpack(const Input& mask, const Output& condition) {
  const uint8_t* bits = mask.contiguous<uint8_t>(mask_bytes(condition.numel));
  uint8_t* flags = condition.dense<uint8_t>(condition.numel);
  for_each_word(condition.numel, [=](int64_t first, auto count) {
    const uint32_t word = load_word(bits, first, count);
    uint64_t bytes[kWordBits / 8];
    for (int i = 0; i < kWordBits / 8; ++i) {
      const uint64_t spread = (word >> 8 * i & 0xFF) * 0x0101010101010101ull & 0x8040201008040201;
      bytes[i] = (spread + 0x7F7F7F7F7F7F7F7F) >> 7 & 0x0101010101010101;
    }
    std::memcpy(flags + first, bytes, count);
  });
}

// torch.where, which also packs its condition. A branch with one element is broadcast.
void select(const Input& condition, const Input& if_set, const Input& if_clear, const Output& out, const Output& mask) {
  for_dtype(out.dtype, [&](auto type) {
    using T = decltype(type);
    const uint8_t* flags = condition.like<uint8_t>(out);
    T* y = out.dense<T>(out.numel);
    uint8_t* bits = mask.contiguous<uint8_t>(mask_bytes(out.numel));
    auto reader = [&](const Input& branch) {
      const bool is_scalar = branch.numel == 1;
      const T* data = is_scalar ? branch.dense<T>(1) : branch.like<T>(out);
      const Vec<T> scalar = is_scalar ? splat<T>(load(data, 1)[0]) : Vec<T>{};
      return [=](int64_t i, int64_t remaining) { return is_scalar ? scalar : load(data + i, remaining); };
    };
    for_each_word(out.numel, [=, set = reader(if_set), clear = reader(if_clear)](int64_t first, auto count) {
      const uint32_t word = pack_word(flags + first, count);
      for_each_vector<T>(count, [&](int offset, int64_t remaining) {
        const int64_t i = first + offset;
        store(y + i, choose(word >> offset, set(i, remaining), clear(i, remaining)), remaining);
      });
      store_word(bits, first, count, word);
    });
  });
}

// out = input * factors[the element's bits]. If `zero_blocks`, a zero factor gives 0 even for NaN and infinity.
void scale_by_mask(const Input& input, const Input& mask, const Output& out, const std::vector<double>& factors,
                   bool zero_blocks) {
  require(factors.size() == 2 || factors.size() == 4, "a mask has two or four states");
  for_dtype(input.dtype, [&](auto type) {
    using T = decltype(type);
    using V = Vec<T>;
    const T* x = input.dense<T>(input.numel);
    T* y = out.like<T>(input);
    const int64_t plane = mask_bytes(input.numel), planes = factors.size() / 2;
    const uint8_t *low_bits = mask.contiguous<uint8_t>(planes * plane), *high_bits = low_bits + (planes - 1) * plane;
    const V f0 = splat<T>(factors[0]), f1 = splat<T>(factors[1]);
    const V f2 = splat<T>(factors[factors.size() - 2]), f3 = splat<T>(factors.back());
    const V blocking = splat<T>(zero_blocks ? 0 : std::numeric_limits<Real<T>>::quiet_NaN());
    for_each_word(input.numel, [=](int64_t first, auto count) {
      const uint32_t low = load_word(low_bits, first, count), high = load_word(high_bits, first, count);
      for_each_vector<T>(count, [&](int offset, int64_t remaining) {
        V factor = choose(low >> offset, f1, f0);
        if (planes == 2) factor = choose(high >> offset, choose(low >> offset, f3, f2), factor);
        store(y + first + offset, factor == blocking ? V{} : load(x + first + offset, remaining) * factor, remaining);
      });
    });
  });
}

const Bindings bindings([](nb::module_& module) {
  module.def("activate", activate, nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
  module.def("compare", compare);
  module.def("pack", pack);
  module.def("unpack", unpack);
  module.def("select", select);
  module.def("scale_by_mask", scale_by_mask);
});

}  // namespace
}  // namespace luciola
