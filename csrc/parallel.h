// Loops over PyTorch's OpenMP threads.
#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <new>

#include "tensor.h"

namespace luciola {

// Elements of a simple pointwise loop below which a second thread costs more than it saves.
constexpr int64_t kGrain = 32768;

// PyTorch's thread count, or 1 in a forked child, where the parent's OpenMP pool would hang. Needs the GIL.
int available_threads();

inline int threads_for(int64_t count, int64_t grain) {
  return count <= grain ? 1 : std::min<int64_t>(available_threads(), ceil_div(count, std::max<int64_t>(grain, 1)));
}

// Runs body(part) for each part in [0, parts), one thread each, without the GIL.
template <class Body> void parallel_parts(int parts, Body body) {
  nb::gil_scoped_release release;
  if (parts <= 1) return body(0);
  std::exception_ptr failure;
  std::atomic_flag failed = ATOMIC_FLAG_INIT;
  // The team keeps PyTorch's size, because libgomp ends and restarts threads when the size changes.
#pragma omp parallel for schedule(static, 1)
  for (int part = 0; part < parts; ++part) {
    try {
      body(part);
    } catch (...) {
      if (!failed.test_and_set()) failure = std::current_exception();
    }
  }
  if (failure) std::rethrow_exception(failure);
}

// Runs body(begin, end) over [0, count), giving a call about `grain` items or more. A thread starts on the share that
// PyTorch would give it, and then helps the others: page faults and shared cores make threads finish far apart.
template <class Body> void parallel_for(int64_t count, int64_t grain, Body body) {
  if (count <= 0) return;
  constexpr int64_t kMostPieces = 8;  // of a share
  const int parts = threads_for(count, grain);
  const int64_t pieces = parts == 1 ? 1 : std::clamp<int64_t>(count / parts / std::max<int64_t>(2 * grain, 1), 1, kMostPieces);
  std::vector<std::atomic<int>> taken(parts);
  parallel_parts(parts, [&](int own) {
    for (int turn = 0; turn < (pieces > 1 ? parts : 1); ++turn)
      for (int64_t part = (own + turn) % parts, piece; (piece = taken[part]++) < pieces;) {
        const int64_t index = part * pieces + piece, total = parts * pieces;
        body(count * index / total, count * (index + 1) / total);
      }
  });
}

// Zeroed working memory, aligned to a cache line.
template <class T> class Scratch {
 public:
  explicit Scratch(int64_t count) : data_(static_cast<T*>(::operator new(count * sizeof(T), kAlignment))) {
    std::memset(data_, 0, count * sizeof(T));
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data_, kAlignment); }
  operator T*() const { return data_; }
  T* get() const { return data_; }

 private:
  static constexpr std::align_val_t kAlignment{64};
  T* data_;
};

}  // namespace luciola
